local core = require "moe.core"
local moe = require "moe"
local quantized = require "spec.support.quantized"
local support = require "spec.support"

local each = support.on_each_device(it)

local D_MODEL, EXPERTS = 40, 5

local function bytes_of_one(experts)
  local bytes = 0
  for _, key in ipairs { "w_gate", "w_up", "w_down" } do
    local rows = experts[key] and core.stored_rows(experts[key])
    bytes = bytes + (rows and rows:numel() / #rows * core.dtypes()[rows.dtype].size or 0)
  end
  return bytes
end

local function new_experts(options, encoding)
  options.d_model, options.d_ff, options.num_experts, options.bias = D_MODEL, 72, EXPERTS, true
  local experts = moe.Experts(options)
  return encoding and moe.quantize(experts, encoding) or experts
end

local function passes(experts, tokens)
  moe.seed(3)
  local plan, weights = quantized.plan(tokens, EXPERTS, 2)
  local function run(x) return experts(x, plan), weights end
  return quantized.both_passes(experts, { tokens, D_MODEL }, experts.w_up.dtype, run)
end

local function call(experts, ...)
  local chosen = moe.tensor({ ... }, { dtype = "int64" }):view(-1, 1)
  local plan = moe.route.plan { experts = chosen, weights = moe.ones(chosen:shape()), num_experts = EXPERTS }
  return moe.no_grad(experts, moe.ones { #chosen, D_MODEL }, plan)
end

describe("an expert cache", function()
  for _, case in ipairs {
    { "int4", { activation = "silu", gated = true, dtype = "bfloat16" } },
    { "int8", { activation = "swiglu", dropout = 0.2, output_dropout = 0.1 } },
    { "int4", { activation = function(gate, up) return gate:tanh() * up end, gated = true } },
    { false, { activation = "silu", gated = true, dtype = "bfloat16" } },
    { false, { activation = "gelu" } },
  } do
    local encoding, options = case[1], case[2]
    local name = ("%s, %s"):format(
      encoding or "unquantized",
      type(options.activation) == "string" and options.activation or "unfused"
    )
    each("changes no bit, even with room for one expert: " .. name, function(device)
      local plain = new_experts(options, encoding)
      for _, key in ipairs { "w_gate", "w_up", "w_down" } do
        if plain[key] then plain[key]:requires_grad_(false) end
      end
      for room, tokens in pairs { [1] = { 2, 21 }, [3] = { 21 } } do
        local cached = moe.cache_experts(plain:clone(), room * bytes_of_one(plain))
        for _, count in ipairs(tokens) do
          local wanted = passes(plain, count)
          local function check()
            local got = passes(cached, count)
            assert.equal(#wanted, #got)
            for i = 1, #wanted do
              assert.equal(core.encode(wanted[i]), (core.encode(got[i])))
            end
          end
          support[room > 1 and "in_every_order" or "on"](device, check)
        end
        local stats = assert(moe.expert_cache_stats(cached))
        assert.is_true(stats.evictions > 0 and stats.peak_bytes <= room * bytes_of_one(plain))
      end
    end)
  end

  each("counts hits and bytes, and evicts the least used", function()
    local experts = new_experts({ activation = "swiglu" }, "int8")
    local bytes = bytes_of_one(experts)
    assert.is_nil(moe.expert_cache_stats(experts))
    moe.cache_experts(experts, 2 * bytes)
    call(experts, 0, 0, 0, 0, 0)
    for id = 1, 4 do
      call(experts, id)
    end
    call(experts, 0)
    local stats = assert(moe.expert_cache_stats(experts))
    assert.same({ 2, 10, 5 * bytes }, { stats.hits, stats.misses, stats.loaded_bytes })
    assert.same({ 2 * bytes, EXPERTS * bytes }, { stats.capacity_bytes, stats.total_bytes })
    assert.matches("^expert cache: 16.7%% hits %(2 of 12%)", tostring(stats))
  end)

  it("keeps no more of its file resident than it may", function()
    local function resident()
      local total, is_ours = 0, false
      for line in io.lines("/proc/self/smaps") do
        if line:find("^%x+%-%x+ ") then is_ours = line:find(".moe-experts-", 1, true) ~= nil end
        total = total + (is_ours and 1024 * (line:match("^Rss:%s+(%d+)") or 0) or 0)
      end
      return total
    end
    support.memory_at_rest()
    local before, layer = resident(), moe.nn.MoE { d_model = 128, d_ff = 200, num_experts = 32 }
    local bytes = 4 * bytes_of_one(layer.experts)
    moe.cache_experts(layer, bytes)
    layer(moe.randn({ 256, 128 }):requires_grad_()):sum():backward()
    assert.is_true(assert(moe.expert_cache_stats(layer)).loaded_bytes > 10 * bytes)
    local used = resident() - before
    assert(used > bytes / 2 and used < 1.2 * bytes, used / bytes) -- Experts share their first and last pages.
  end)

  support.on_each_device(it, "cuda")("takes its experts off the GPU, and cannot be captured", function()
    local experts = new_experts { activation = "gelu" }
    local bytes, before = bytes_of_one(experts), support.memory_at_rest()
    moe.cache_experts(experts, bytes)
    call(experts, 0, 1, 2, 3, 4)
    assert.is_true(support.memory_at_rest() <= before - 3.8 * bytes)
    local layer = moe.cache_experts(moe.nn.MoE { d_model = 8, d_ff = 8, num_experts = 4 }, 1e6)
    local step = moe.graph(function(x) return (layer(x)) end)
    step(moe.ones { 2, 8 })
    support.raises("cached experts cannot be captured", step, moe.ones { 2, 8 })
  end)

  it("refuses what it cannot do, by name", function()
    local experts = new_experts({}, "int4")
    support.raises(
      { "too small", tostring(bytes_of_one(experts)) },
      moe.cache_experts,
      experts,
      bytes_of_one(experts) - 1
    )
    support.raises("no stacked experts", moe.cache_experts, moe.nn.Linear(4, 4), 1e6)
    local missing = support.scratch_folder(finally) .. "/missing"
    support.raises({ "offload_folder", missing }, moe.cache_experts, experts, 1e6, { offload_folder = missing })
    moe.cache_experts(experts, 1e6)
    support.raises("device of their cache", experts.to, experts, "reference")
    support.raises("in an expert cache", moe.sum, moe.cache_experts(new_experts {}, 1e6).w_up)
  end)
end)
