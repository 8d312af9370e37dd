-- The CUDA back end's own attention kernels. spec/ops/attention.lua and paths_spec.lua have more of their results.
local core = require "moe.core"
local emulator = require "spec.support.emulator"
local ffi = require "ffi"
local moe = require "moe"
local support = require "spec.support"

local function bfloat16(...) return moe.randn({ ... }, { dtype = "bfloat16" }) end

-- As a KV cache is read: each query sees keys `first` to `last` - 1, which only the device knows.
local function attend_to_cache(q, k, v, first, last)
  return core.ops.attention(q, k, v, nil, false, nil, 0, nil, first, last)
end

local function bound(position) return moe.full({ 1, 1 }, position, { dtype = "int32" }) end

local it_on_cuda = support.on_each_device(it, "^cuda")

-- `make` draws its inputs and returns tensors.
local function assert_as_reference(device, make, tolerance)
  local function results()
    moe.seed(2)
    return { make() }
  end
  local got = support.on(device, results)
  for i, want in ipairs(support.on("reference", results)) do
    support.close(got[i], want, tolerance, math.max(1, want:float():abs():max():item()))
  end
end

describe("attention", function()
  it_on_cuda("matches the reference for random shapes and options", function(device)
    math.randomseed(1)
    local function one_of(...) return (select(math.random(select("#", ...)), ...)) end
    for trial = 1, support.thorough and 400 or 24 do
      local dtype, batch, kv_heads = one_of("bfloat16", "bfloat16", "float32"), one_of(1, 2), one_of(1, 2)
      local heads, keys = kv_heads * one_of(1, 3), one_of(1, 63, 64, 65, 130, 300)
      local queries, head_dim, value_dim = math.min(keys, one_of(1, 5, 43, 130)), one_of(3, 8, 16), one_of(8, 8, 11)
      local causal, document, padding = one_of(true, true, false), one_of(nil, nil, 7, 90), one_of(nil, nil, 0.02, 0.97)
      local window, has_sinks = causal and one_of(nil, 1, 64, 100) or nil, one_of(true, false)
      local ok, problem = pcall(assert_as_reference, device, function()
        local function input(...) return moe.randn({ ... }, { dtype = dtype, requires_grad = true }) end
        local q, k = input(batch, heads, queries, head_dim), input(batch, kv_heads, keys, head_dim)
        local v, sinks = input(batch, kv_heads, keys, value_dim), has_sinks and input(heads) or nil
        local y = moe.attention(q, k, v, {
          causal = causal,
          sliding_window = window,
          document_ids = document and moe.arange(batch * keys):floor_divide(document):view(batch, keys),
          key_mask = padding and moe.rand({ batch, keys }):gt(padding),
          sinks = sinks,
        })
        y:backward(input(unpack(y:shape())):detach())
        return y:detach(), q.grad, k.grad, v.grad, sinks and sinks.grad
      end, dtype == "float32" and 1e-5 or 2e-2)
      assert(ok, ("trial %d: %s"):format(trial, type(problem) == "table" and problem.message or problem))
    end
  end)

  it_on_cuda("stays finite where an added mask hides a whole row with the lowest float", function()
    for _, dtype in ipairs { "float32", "bfloat16" } do
      local x = moe.randn({ 1, 1, 4, 8 }, { dtype = dtype, requires_grad = true })
      local y = moe.attention(x, x, x, { mask = moe.tensor { { 0 }, { -1e9 }, { -1e30 }, { -3.4e38 } } })
      y:backward(x:detach())
      support.close(y[1][1][4]:float(), x[1][1]:float():mean(1), 1e-2)
      assert.is_true(x.grad:isfinite():all():item())
    end
  end)

  it_on_cuda("refuses more keys than its kernels can count", function()
    local x = bfloat16(1, 1, 1, 8)
    local many = x:expand(1, 1, 2 ^ 30 + 1, 8)
    support.raises("at most 1073741824 keys", moe.attention, x, many, many)
  end)

  it_on_cuda("decodes with values that are a view of keys 576 wide", function(device)
    assert_as_reference(device, function()
      local latent = bfloat16(1, 1, 300, 576)
      return attend_to_cache(bfloat16(1, 34, 1, 576), latent, latent:narrow(4, 1, 512), bound(20), bound(85))
    end, 2e-2)
  end)
end)

describe("a graph of attention", function()
  it_on_cuda("captures launches that ask for much shared memory", function()
    local function attend(x) return moe.attention(x, x, x):sum() end
    local function both(wide) return attend(wide) + attend(wide:narrow(4, 1, 160)) end
    local x, graph = moe.randn { 1, 1, 2, 256 }, moe.graph(both)
    graph(x)
    support.equal(graph(x), both(x))
  end)

  it_on_cuda("divides the live keys of a cache anew in each replay", function()
    local q, cache = bfloat16(1, 4, 1, 8), bfloat16(1, 1, 1024, 8)
    local graph = moe.graph(function(first, last) return attend_to_cache(q, cache, cache, first, last) end)
    for _, live in ipairs { { 0, 1 }, { 0, 2 }, { 0, 700 }, { 500, 1024 }, { 130, 131 } } do
      local part = cache:narrow(3, live[1] + 1, live[2] - live[1]):to("reference")
      support.close(graph(bound(live[1]), bound(live[2])), moe.attention(q:to("reference"), part, part), 1e-2)
    end
  end)
end)

if not emulator then return end

describe("decoding one sequence with 4,096 keys", function()
  ffi.cdef "long cuda_emu_take_largest_grid(void);"

  it_on_cuda("launches at least 64 blocks", function()
    local q, cache =
      bfloat16(1, 32, 1, 128), moe.zeros({ 1, 1, 1, 128 }, { dtype = "bfloat16" }):expand(1, 4, 4096, 128)
    moe.synchronize()
    emulator.library.cuda_emu_take_largest_grid()
    assert.equal(2, emulator.count("launches", moe.attention, q, cache, cache, { causal = true }))
    moe.synchronize()
    assert.equal(128, tonumber(emulator.library.cuda_emu_take_largest_grid()))
  end)
end)

-- Only the plain build sees every access.
if support.sanitized then return pending "the work of attention #cuda" end

describe("the work of attention", function()
  -- In matmuls of 64 x 64 x 64.
  local function matmuls(traffic) return tonumber(traffic.tensor_core_matmuls) / (64 ^ 3 / (16 * 8 * 16)) end

  local function traffic_of_passes(x, options)
    local y
    x = x:detach():requires_grad_()
    local forward = emulator.traffic(function() y = moe.attention(x, x, x, options) end)
    return forward, emulator.traffic(function() y:backward(x:detach()) end)
  end

  -- A pair of a query tile and a key tile takes two matmuls forward and seven backward. The deltas take a quarter for
  -- each query tile.
  local function assert_tile_pairs(count, options)
    local forward, backward = traffic_of_passes(bfloat16(1, 1, 256, 64), options)
    assert.same({ 2 * count, 7 * count + 4 / 4 }, { matmuls(forward), matmuls(backward) })
  end

  it_on_cuda("is on the tensor cores for every pair of tiles", function() assert_tile_pairs(16, {}) end)

  it_on_cuda("skips the tiles past the diagonal", function() assert_tile_pairs(10, { causal = true }) end)

  it_on_cuda("skips those before a window", function() assert_tile_pairs(7, { causal = true, sliding_window = 65 }) end)

  it_on_cuda(
    "skips those of other documents",
    function() assert_tile_pairs(1 + 9, { document_ids = moe.arange(256):ge(64):long():unsqueeze(1) }) end
  )

  it_on_cuda(
    "skips those of padding, even between others",
    function() assert_tile_pairs(8, { key_mask = moe.arange(256):floor_divide(64):remainder(3):eq(0):unsqueeze(1) }) end
  )

  it_on_cuda("reads each live key once for a whole group of heads, and no other", function()
    local q, cache, first, last = bfloat16(1, 8, 1, 64), bfloat16(1, 1, 2048, 64), bound(512), bound(512 + 192)
    local function chunks_read(live_end)
      return tonumber(emulator.traffic(function() attend_to_cache(q, cache, cache, first, live_end) end).reads[16])
    end
    assert.equal(2 * 192 * 64 * 2 / 16, chunks_read(last) - chunks_read(first))
  end)

  -- Each warp reads a key mask once to find the next stage, and once more if it has to mask that stage.
  it_on_cuda("does not mask a tile that a key mask leaves whole", function()
    local x = bfloat16(1, 1, 128, 64)
    local function forward(mask)
      return emulator.traffic(function() moe.attention(x, x, x, { mask = mask }) end)
    end
    local keys = moe.arange(128)
    local whole, holed = forward(keys:ge(0)), forward(keys:ne(5))
    local WARPS = 4
    assert.same({ WARPS * 128, WARPS * (128 + 64) }, { tonumber(whole.reads[1]), tonumber(holed.reads[1]) })
  end)

  it_on_cuda("has no bank conflicts in bfloat16, and moves its rows 16 bytes at a time", function()
    for _, traffic in ipairs { traffic_of_passes(bfloat16(1, 1, 128, 128), { causal = true }) } do
      assert.is_true(traffic.shared_accesses > 1000)
      assert.same(
        { 0, 0, 0 },
        { tonumber(traffic.bank_conflicts), tonumber(traffic.reads[2]), tonumber(traffic.writes[2]) }
      )
    end
  end)
end)
