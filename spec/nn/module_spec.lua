local moe = require "moe"
local support = require "spec.support"

local it_if = support.it_if(it, pending)
local close, equal, raises = support.close, support.equal, support.raises
local each = support.on_each_device(it)
local nn = moe.nn

local Net = nn.Module:extend("Net")

function Net:init()
  self.scale = nn.Parameter({ 4 }, { constant = 2 })
  self.layers = { nn.Linear(4, 4), nn.MoE { d_model = 4, d_ff = 6, num_experts = 2, gated = true } }
  self.again = self.layers[1]
  self.dropout = nn.Dropout(0.5)
  self._private = nn.Linear(1, 1)
  self:register_buffer("calls", moe.zeros({}, { dtype = "int64" }))
end

function Net:forward(x) return self.dropout(self.layers[2](self.layers[1](x * self.scale))) end

local function names(module)
  local list = {}
  for name in module:named_parameters() do
    list[#list + 1] = name
  end
  return table.concat(list, " ")
end

describe("a module", function()
  it("names its parameters in order of creation, shared ones once", function()
    local experts = "layers.1.experts.w_gate layers.1.experts.w_up layers.1.experts.w_down"
    assert.equal("scale layers.0.weight layers.0.bias layers.1.gate.weight " .. experts, names(Net()))
    assert.truthy(Net():state_dict().calls)
    assert.is_nil(Net():state_dict()["layers.1.gate.load"])
  end)

  it("prints as a tree", function()
    local lines = {
      "Net",
      "  layers:",
      "    0: Linear(4 -> 4)",
      "    1: MoE",
      "      gate: Gate(4 -> 2)",
      "      experts: Experts(2 x 4 -> 6 -> 4, gated relu)",
      "  again: Linear(4 -> 4) (shared)",
      "  dropout: Dropout(0.5)",
    }
    assert.equal(table.concat(lines, "\n"), tostring(Net()))
  end)

  it("is built on userdata", function()
    local layer = nn.MoE { d_model = 4, d_ff = 4, num_experts = 2 }
    local y, plan = layer(moe.ones { 1, 4 })
    assert.same(
      { "userdata", "userdata", "userdata", "userdata" },
      { type(y), type(plan), type(layer.gate), type(layer.experts) }
    )
    raises("cannot be replaced", function() layer.gate.weight = y end)
  end)

  each("switches dropout off in evaluation", function()
    local net, x = Net(), moe.randn { 16, 4 }
    assert.is_false(net(x):equal(net(x)))
    net:eval()
    assert.is_false(net.layers[2].experts.training)
    equal(net(x), net(x))
  end)

  each("moves in place, and its gates stay float32", function(device)
    local net = support.on("reference", Net):eval()
    local weight, x = net.scale, moe.randn { 3, 4 }
    local want = net(x:to("reference"))
    close(net:to(device)(x), want)
    close(net:to("bfloat16")(x:to("bfloat16")), want, 0.02)
    assert.same({ "bfloat16", "float32", "int64" }, { weight.dtype, net.layers[2].gate.weight.dtype, net.calls.dtype })
    raises("float32 or bfloat16", net.to, net, "int32")
  end)

  each("loads a state only if all of it fits", function()
    local source, target = Net(), Net()
    local state, before = source:state_dict(), target.again.weight:detach():clone()
    state.scale = moe.ones { 5 }
    raises("scale has shape [5], but [4] is needed", target.load_state_dict, target, state)
    state.scale = nil
    raises("'scale' is missing", target.load_state_dict, target, state)
    equal(target.again.weight, before)
    target:load_state_dict(state, { strict = false })
    equal(target.again.weight, source.again.weight)
  end)

  each("drops whole samples with DropPath", function()
    local rows = nn.DropPath(0.5)(moe.ones { 64, 3, 2 }):flatten(2):sum(2)
    assert.is_true((rows:eq(0):any():logical_and(rows:eq(12):any())):item())
    equal(rows % 12, moe.zeros { 64 })
  end)
end)

describe("a parameter", function()
  each("that is a slice starts as that part of the whole, whenever it is first read", function()
    local whole = nn.Parameter({ 3, 5, 2 }, { uniform = 1 })
    moe.seed(1)
    local part = nn.Parameter(
      { 3, 5, 2 },
      { uniform = 1, slice = { dim = 2, first = 2, length = 3 }, replicas = "data" }
    )
    moe.seed(99)
    equal(part, whole:narrow(2, 2, 3))
    local placement = { whole = { 3, 5, 2 }, dim = 2, first = 2, length = 3, blocks = 1, replicas = "data" }
    placement.group = moe.parallel.mesh().data
    assert.same(placement, part:placement())
  end)

  each("keeps its other initial values when a part is overwritten", function()
    local weight = nn.Parameter({ 2, 2 }, { constant = 3 })
    weight:detach()[1] = 0
    equal(weight, { { 0, 0 }, { 3, 3 } })
  end)

  it_if(support.emulator, "is never drawn if it is filled first #cuda", function()
    local function launches(fill)
      local weight, values = nn.Parameter({ 8 }, { normal = 1, device = "cuda" }), moe.ones({ 8 }, { device = "cuda" })
      local before = support.emulator.cuda_emu_launches()
      fill(weight:detach(), values)
      return tonumber(support.emulator.cuda_emu_launches() - before)
    end
    assert.is_true(launches(moe.copy_) <= 1)
    assert.is_true(launches(moe.add_) > 1)
  end)
end)
