-- Gradient norms, resetting an expert and a report, for sharded experts against those that every rank has whole.
local harness = require "spec.distributed.ranks.harness"
local json = require "moe.formats.json"
local moe = require "moe"

local folder, assert_close = arg[1], moe.testing.assert_close

local function after_reset(parallel, mesh)
  moe.seed(1)
  local layer =
    moe.nn.MoE { d_model = 4, d_ff = 6, num_experts = 4, bias = true, activation = "swiglu", parallel = parallel }
  local optimizer, x = moe.optim.AdamW(layer, { lr = 0.1 }), moe.randn({ 2, 10, 4 }):at(mesh.rank)
  local function step()
    optimizer:zero_grad()
    layer(x):square():mean():backward()
    optimizer:step()
  end
  step()
  moe.parallel.rebalance(layer, nil, { tolerance = 0 })
  layer.experts:reset(2, optimizer)
  step()
  return layer, layer.experts:grad_norms()
end

for _, mode in ipairs { "expert", "tensor" } do
  harness.test(mode, function()
    local mesh = moe.parallel.init { [mode] = 2 }
    local whole, whole_norms = after_reset("none", mesh)
    local sharded, norms = after_reset(mode, mesh)
    assert_close(norms, whole_norms, 1e-4)
    assert(whole:num_parameters() == sharded:num_parameters())
    for name, parameter in sharded:named_parameters() do
      assert_close(parameter, harness.part_of(whole:state_dict()[name], parameter), 1e-3)
    end
  end)
end

harness.test("a report", function()
  local mesh = moe.parallel.init { expert = 2 }
  local function to_own_rank(logits, ctx)
    local experts = moe.full({ ctx.tokens, 1 }, mesh.rank, { dtype = "int64" })
    return moe.route.plan { experts = experts, weights = logits:gather(2, experts) }
  end
  local layer = moe.nn.MoE { d_model = 2, d_ff = 2, num_experts = 2, policy = to_own_rank }
  local report = moe.Report(("%s/%d"):format(folder, mesh.rank), { model = layer })
  layer(moe.ones { 1 + 2 * mesh.rank, 2 })
  report:log(1)
  report:survey(moe.ones { 2, 2 }, { 0, 1 })
  report:close()
  mesh.world:barrier()
  assert_close(json.decode(io.lines(folder .. "/0/metrics.jsonl")()).routing.MoE.load, { 0.25, 0.75 })
  assert(not io.open(folder .. "/1"))
end)

harness.test("a report of ranks that share a batch", function()
  local pages = {}
  for mp = 1, 2 do
    local mesh = moe.parallel.init { mp = mp }
    moe.seed(1)
    local layer = moe.nn.MoE { d_model = 2, d_ff = 2, num_experts = 4 }
    local report, x = moe.Report(folder .. "/shared", { model = layer }), moe.randn { 3, 5, 2 }
    layer(x, { mask = moe.arange(15):lt(11) })
    report:log(1)
    report:survey(x, { 0, 1, 2 })
    local path = report:close()
    pages[mp] = mesh.rank == 0 and assert(io.open(path)):read("*a")
  end
  assert(pages[1] == pages[2])
end)

harness.finish()
