local moe = require "moe"
local support = require "spec.support"

local raises = support.raises
local each = support.on_each_device(it)
local MB = 2 ^ 20

local function growth(fn)
  local before = support.memory_at_rest()
  moe.reset_peak_memory()
  fn()
  return moe.memory().peak - before
end

describe("memory", function()
  each("tells what is left on a GPU", function(device)
    local free = moe.memory().free
    assert.equal(device ~= "cpu", free ~= nil and free > 0)
  end)

  each("stays bounded in a loop that drops 64 MB tensors", function(device)
    -- Under test, every block that the pool hands out is filled. A leak would show by the fifth round.
    local rounds = support.thorough and not support.is_emulated(device) and 1000 or 20
    local peak = growth(function()
      for _ = 1, rounds do
        moe.empty({ 16 * MB })[1] = 1
      end
    end)
    assert.is_true(peak >= 64 * MB and peak <= 256 * MB)
    moe.empty_cache()
    assert.equal(0, moe.memory().cached)
  end)

  each("is collected before an allocation fails", function()
    moe.set_memory_limit(support.memory_at_rest() + 5 * MB)
    local ok, problem = pcall(function()
      for _ = 1, 20 do
        moe.empty { MB }
      end
      local kept = moe.empty { MB }
      raises({ "out of memory", "4194304 bytes" }, moe.empty, { MB })
      assert.equal(MB, kept:numel())
    end)
    moe.set_memory_limit(nil)
    assert(ok, problem)
  end)

  each("can be freed by hand, twice, after which use is an error", function()
    local before = support.memory_at_rest()
    local t = moe.ones { 1000 }
    local view = t:narrow(1, 1, 2)
    t:free()
    t:free()
    raises("has been freed", function() return t + 1 end)
    raises("has been freed", t.item, t)
    assert.equal("freed tensor", tostring(t))
    support.equal(view, { 1, 1 })
    view:free()
    assert.equal(before, support.memory_at_rest())
  end)

  it("refuses an impossible size at once", function()
    raises("out of memory", moe.empty, { 2 ^ 24, 2 ^ 23 }, { device = "cpu" })
    raises("too large", moe.zeros, { 2 ^ 30, 2 ^ 30 })
    raises("negative size", moe.zeros, { 2, -3 })
  end)

  it("refuses more than the machine has, which Linux would promise and then kill us for", function()
    local script = [[local moe = require "moe"
      local sizes = io.open("/proc/meminfo"):read("*a")
      local tenth = math.ceil((sizes:match("MemTotal: *(%d+)") + sizes:match("SwapTotal: *(%d+)")) / 10)
      local kept, ok, result = {}, true, nil -- Never written, so they take no pages.
      while ok and #kept < 11 do
        ok, result = pcall(moe.empty, { tenth, 1024 }, { dtype = "uint8" })
        kept[#kept + 1] = result
      end
      print(result)
      print(select(2, pcall(moe.nn.CachedEmbeddingBag, 2 * tenth, 256, { cache_rows = 1 })))]]
    local output = support.shell("MOE_POISON=0 MOE_DEVICE=cpu luajit -e " .. support.quote(script))
    assert.matches("out of memory on cpu.*\n.*out of host memory for a table", output)
  end)

  each("is released by backward, while the loss is still held", function()
    local x = moe.ones({ 4096 }, { requires_grad = true })
    local before = support.memory_at_rest()
    local loss = x:exp():exp():sin():sum()
    assert.is_true(support.memory_at_rest() - before >= 2 * 4096 * 4)
    loss:backward()
    x.grad = nil
    assert.is_true(support.memory_at_rest() - before <= 256)
  end)

  each("between the passes of the experts holds the pre-activation and little else", function()
    local tokens, k, d_ff = 128, 4, 64
    local layer =
      moe.nn.MoE { d_model = 64, d_ff = d_ff, num_experts = 8, gated = true, policy = moe.policy.topk { top_k = k } }
    local x = moe.randn({ tokens, 64 }, { requires_grad = true })
    local before = support.memory_at_rest()
    local loss = layer(x):sum()
    local held, preactivation = support.memory_at_rest() - before, tokens * k * 2 * d_ff * 4
    assert.is_true(held >= preactivation and held < 1.15 * preactivation)
    loss:backward()
  end)

  it("for attention grows with the sequence, not with its square", function()
    support.on("cpu", function()
      local x = moe.randn({ 1, 1, 2048, 8 }, { requires_grad = true })
      local scores = 2048 * 2048 * 4
      assert.is_true(growth(function() moe.attention(x, x, x, { causal = true }):sum():backward() end) < scores / 4)
    end)
  end)

  each("leaks nothing when operations fail", function()
    local a = moe.ones { 2, 3 }
    local before = support.memory_at_rest()
    for _ = 1, 10 do
      assert.is_false(pcall(moe.matmul, a:t():exp(), a:to("bfloat16")))
      assert.is_false(pcall(moe.cat, { a, a:t(), "text" }))
    end
    assert.equal(before, support.memory_at_rest())
  end)
end)
