-- help(x). manual_spec.lua checks that every public function has an example, and that the examples run.
local help = require "moe.cli.help"
local moe = require "moe"
local schemas = require "moe.util.schemas"
local support = require "spec.support"
local topics = require "moe.cli.help.topics"

topics.set_library(moe)

local function has(value, ...)
  local text = help.text(topics.of_value(value))
  for _, pattern in ipairs { ... } do
    assert.matches(pattern, text)
  end
end

describe("help", function()
  it("gives a signature from the annotations, options from the schema, and an example from the manual", function()
    has(
      moe.randn,
      "^moe.randn%(shape: integer%[%], options%?: table%) %-> Tensor\n",
      "\n  seed +an integer. Draw",
      "\n  moe.randn"
    )
    has(moe.topk, "^Tensor:topk%(k: integer, dim%?: integer", "largest values", "%):topk%(2%)")
    has(moe.nn.EmbeddingBagCollection.make_plan, "^moe.nn.EmbeddingBagCollection.make_plan%(options", "Example, from")
    has(moe.seed, "^moe.seed%(seed: integer%)\n", "Resets the streams")
  end)

  it("finds the options of classes, presets, optimizers and methods", function()
    has(moe.nn.Linear, "^moe.nn.Linear%(inputs: integer, outputs: integer", "\n  bias +true or false; default true")
    has(moe.nn.MoE, "\n  d_model +an integer of at least 1; required")
    has(moe.policy.gshard, "GShard", "\n  eval_capacity_factor +a number above 0; default 2.4")
    has(moe.optim.AdamW, "\n  betas +a table; default { 0.9, 0.999 }", "\n  max_grad_norm ")
    has(moe.nn.CachedEmbeddingBag, "\n  cache_ratio ")
    has(moe.nn.Module.load_state_dict, "\n  strict +true or false")
  end)

  it(
    "gives a subclass the options of the `init` that it inherits",
    function() has(moe.nn.Linear:extend("Projection"):extend("Head"), "\n  bias +true or false; default true") end
  )

  it("describes an object by its class", function()
    local layer = moe.nn.MoE { d_model = 2, d_ff = 2, num_experts = 2 }
    has(layer, "^moe.nn.MoE%(")
    has(layer.experts, "grad_norms, reset")
    has(select(2, layer(moe.ones { 1, 2 })), "^moe.Plan\n", "\n  demand ")
    has(moe.optim.SGD(layer), "^moe.Optimizer\n", "zero_grad")
  end)

  it("reads the comments on a user's own function", function()
    local path = support.scratch_folder(finally) .. "/mine.lua"
    support.write_file(
      path,
      "---Doubles it.\r\n---@param x number Any size.\r\nreturn function(x, more) return 2 * x end\r\n"
    )
    has(dofile(path), "%(x: number, more%)\n\n  Doubles it.\n\nArguments\n  x  Any size.$")
  end)

  it("takes a user's comments however they are written", function()
    local path = support.scratch_folder(finally) .. "/own.lua"
    local comments = "---@alias\n---@class\n---@class (exact) moe.OwnOptions: moe.OwnOptions\n\n"
    support.write_file(path, comments .. "---Runs.\n---@param options moe.OwnOptions\nreturn function(options) end")
    local fn = dofile(path)
    schemas.register({ rate = { "number" } }, topics.of_value(fn).name)
    has(fn, "Runs", "rate +a finite number")
  end)

  it("has a text for every public name", function()
    local count = 0
    for _, topic in pairs(topics.all()) do
      count = count + 1
      assert.equal(topic.name, help.text(topic):sub(1, #topic.name))
    end
    assert.is_true(count > 300)
  end)
end)
