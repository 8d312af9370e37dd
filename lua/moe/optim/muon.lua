-- Muon, by Jordan and others (2024), with the options and the results of torch.optim.Muon.
local Optimizer = require "moe.optim.optimizer"
local check = require "moe.util.check"
local classes = require "moe.optim.class"
local schemas = require "moe.util.schemas"

local Muon = classes.Base:extend("Muon")

Muon.defaults = {
  lr = 1e-3,
  weight_decay = 0.1,
  momentum = 0.95,
  nesterov = true,
  ns_coefficients = { 3.4445, -4.775, 2.0315 },
  eps = 1e-7,
  ns_steps = 5,
  adjust_lr_fn = "original",
}
Muon.state, Muon.batched = { momentum_buffer = 0 }, true

local LR_FACTORS = {
  original = function(rows, columns) return math.sqrt(math.max(1, rows / columns)) end,
  match_rms_adamw = function(rows, columns) return 0.2 * math.sqrt(math.max(rows, columns)) end,
  spectral_unclamped = function(rows, columns) return math.sqrt(rows / columns) end,
}

-- Newton-Schulz steps push the singular values of wide matrices towards 1. Products are bfloat16, and sums float32.
local function orthogonalized(matrices, o)
  local a, b, c = unpack(o.ns_coefficients)
  local x = matrices:to("bfloat16")
  x = x / x:norm(2, { -2, -1 }, true):maximum(o.eps)
  for _ = 1, o.ns_steps do
    local gram = x:matmul(x:t())
    local polynomial = (b * gram:float() + c * gram:matmul(gram):float()):to("bfloat16")
    x = (a * x:float() + polynomial:matmul(x):float()):to("bfloat16")
  end
  return x:float()
end

---@nodoc
function Muon.update(_, weight, grad, state, o)
  local rows, columns = weight:size(-2), weight:size(-1)
  local average = state.momentum_buffer:lerp_(grad, 1 - o.momentum)
  local direction = o.nesterov and grad:lerp(average, o.momentum) or average
  direction = rows > columns and orthogonalized(direction:t(), o):t() or orthogonalized(direction, o)
  weight:mul_(1 - o.lr * o.weight_decay):sub_(o.lr * LR_FACTORS[o.adjust_lr_fn](rows, columns) * direction)
end

---@nodoc
function Muon.accepts(parameter)
  local shape = parameter.shape
  return not parameter.is_table and (#shape == 2 or #shape == 3 and shape[1] > 1)
end

---@nodoc
function Muon.check_options(o)
  for name, kind in pairs {
    weight_decay = "nonnegative",
    momentum = "nonnegative",
    eps = "nonnegative",
    ns_steps = "natural",
  } do
    check.value("Muon", name, kind, o[name])
  end
  check.value("Muon", "adjust_lr_fn", check.sorted_keys(LR_FACTORS), o.adjust_lr_fn)
  if #o.ns_coefficients ~= 3 then check.fail("Muon: ns_coefficients must be 3 numbers") end
  if o.ns_steps >= 100 then check.fail("Muon: ns_steps must be below 100, not %d", o.ns_steps) end
end

schemas.register(check.merge(classes.schema_of(Muon), Optimizer.OPTIONS, Optimizer.FALLBACK), "moe.optim.Muon")

return Muon
