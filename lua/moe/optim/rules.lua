-- What sets the optimizers apart: their options, their moments, and how the options reach the runtime's kernel.
local check = require "moe.util.check"

---@class moe.Rule
---@field name string
---@field kernel? string The runtime's rule, if it has another name.
---@field rowwise? boolean Whether a matrix has a moment for each row, and not for each element.
---@field options moe.Schema
---@field moments fun(o: table): table<string, moe.Moment> By the field of a ParameterState that holds each.
---@field settings fun(o: table): table
---@field class? table For a rule that is written in Lua.

---A tensor of state: its saved name, and its first value or a function that makes that from a shape.
---@alias moe.Moment [string, number|function]

local rules = {}

---@type moe.Rule
rules.SGD = {
  name = "SGD",
  options = {
    lr = { "nonnegative", 1e-3 },
    momentum = { "rate", 0 },
    nesterov = { "boolean", false },
    weight_decay = { "nonnegative", 0 },
  },
  moments = function(o) return { exp_avg = o.momentum > 0 and { "momentum_buffer", 0 } or nil } end,
  settings = function(o)
    if o.nesterov and o.momentum == 0 then check.fail("SGD: nesterov needs a momentum above 0") end
    return { beta1 = o.momentum, beta2 = 0, eps = 0, nesterov = o.nesterov }
  end,
}

---@type moe.Rule
rules.AdamW = {
  name = "AdamW",
  options = {
    lr = { "nonnegative", 1e-3 },
    betas = { "table", { 0.9, 0.999 } },
    eps = { "positive", 1e-8 },
    weight_decay = { "nonnegative", 0.01 },
  },
  moments = function() return { exp_avg = { "exp_avg", 0 }, exp_avg_sq = { "exp_avg_sq", 0 } } end,
  settings = function(o)
    local beta1 = check.value("AdamW", "betas[1]", "rate", o.betas[1])
    return { beta1 = beta1, beta2 = check.value("AdamW", "betas[2]", "rate", o.betas[2]), eps = o.eps }
  end,
}

---@type moe.Rule
rules.Adagrad = {
  name = "Adagrad",
  options = {
    lr = { "nonnegative", 0.01 },
    eps = { "positive", 1e-10 },
    weight_decay = { "nonnegative", 0 },
    initial_accumulator_value = { "nonnegative", 0 },
  },
  moments = function(o) return { exp_avg_sq = { "sum", o.initial_accumulator_value } } end,
  settings = function(o) return { beta1 = 0, beta2 = 0, eps = o.eps } end,
}

---@type moe.Rule
rules.RowWiseAdagrad = check.merge(rules.Adagrad, { name = "RowWiseAdagrad", kernel = "Adagrad", rowwise = true })
rules.RowWiseAdagrad.options = check.merge(rules.Adagrad.options)
rules.RowWiseAdagrad.options.weight_decay = nil

return rules
