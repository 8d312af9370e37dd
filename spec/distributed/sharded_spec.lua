-- The sharded optimizer on real processes. spec/distributed/ranks/sharded.lua holds the checks that run on each rank.
local lfs = require "lfs"
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

-- A bundle has no MPI.
local on_ranks = lfs.attributes("BUNDLE") and pending or it
local on_emulated_ranks = support.emulator and on_ranks or pending

describe("a sharded optimizer", function()
  -- Only on eight ranks do experts that are cut both ways have replicas.
  for _, count in ipairs { 1, 2, 3, 4, support.thorough and 8 or nil } do
    on_ranks(("gives one rank's results on %d ranks"):format(count), function()
      local every = support.thorough and 1 or 3
      ranks.pass(count, "sharded", support.scratch_folder(finally) .. " " .. every)
    end)
  end

  on_emulated_ranks(
    "gives them on two emulated GPUs #cuda",
    function() ranks.pass(2, "sharded", support.scratch_folder(finally) .. " 12", { device = "cuda" }) end
  )
end)

describe("the estimate of memory and traffic", function()
  local estimate = moe.parallel.estimate

  on_ranks("agrees with real steps on four ranks", function() ranks.pass(4, "estimate") end)

  it("gives the manual's table", function()
    local page, rows = support.read_file("docs/sharding.md"), 0
    local source = page:match("(local function qwen3_30b_a3b.-\nend)\n") .. "\nreturn qwen3_30b_a3b"
    local build = assert(loadstring("local moe = ...\n" .. source))(moe)
    assert.equal(30532122624, estimate(build).parameters)
    for gpus, expert, sharded, dtype, figures in page:gmatch("\n| (%d+) | (%d+) | (%a+) | (%w+) | ([^\n]*) |") do
      local o = { ranks = tonumber(gpus), expert = tonumber(expert), tokens = 16384, top_k = 8 }
      o.shard_optimizer, o.reduce_dtype = sharded == "yes", dtype
      local got, cells = estimate(build, o), {}
      for name in ("state between_steps during_backward gradients_sent parameters_sent tokens_sent"):gmatch("%S+") do
        cells[#cells + 1] = ("%.1f"):format(got[name] / 1e9)
      end
      assert.equal(figures, table.concat(cells, " | "))
      rows = rows + 1
    end
    assert.equal(6, rows)
  end)

  local function of_modules()
    local experts = {}
    for i = 1, 4 do
      experts[i] = moe.nn.Linear(3, 3)
    end
    return moe.nn.MoE { d_model = 3, experts = experts }
  end

  it("shares out experts that are modules, and slices none of them", function()
    local got = estimate(of_modules, { ranks = 4, expert = 2, tensor = 2, shard_optimizer = true, moments = 1 })
    assert.same({ 12 + 2 * 12, 4 * (12 / 4 + 24 / 2) }, { got.parameters, got.state })
  end)

  it("refuses what it cannot work out", function()
    local function layer() return moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 6 } end
    support.raises("a function that builds the model", estimate, layer())
    support.raises("must return a module", estimate, function() end)
    support.raises("does not divide 4 ranks", estimate, layer, { ranks = 4, expert = 3 })
    support.raises("does not divide 6 experts", estimate, layer, { ranks = 4, expert = 4 })
    support.raises("give top_k", estimate, layer, { ranks = 2, expert = 2, tokens = 8 })
    support.raises("experts of your own", estimate, of_modules, { ranks = 2, expert = 2, tokens = 8, top_k = 2 })
  end)
end)
