-- What can be counted of the CUDA back end's speed without a GPU. The integration tests have what nvcc can count.
local emulator = require "spec.support.emulator"
local moe = require "moe"
local support = require "spec.support"

if not emulator then return end

local function on_cuda(fn) return support.on("cuda", fn) end

before_each(moe.synchronize)

describe("the gated delta rule #cuda", function()
  it("takes one launch to decode, three for chunks, and never waits", function()
    for positions, launches in pairs { [1] = 1, [130] = 3 } do
      local rule = on_cuda(function()
        local k, g = moe.randn({ 1, positions, 1, 4 }, { dtype = "bfloat16" }), -moe.rand { 1, positions, 1 }
        local beta = (-g):to("bfloat16")
        return function() moe.gated_delta_rule(k, k, k, g, beta, { normalize = true }) end
      end)
      assert.equal(launches, emulator.count("launches", rule))
      assert.equal(0, emulator.count("host_syncs", rule))
    end
  end)
end)

describe("one layer's two passes #cuda", function()
  local function launches(dtype, experts, tokens, policy)
    local options = { d_model = 8, d_ff = 8, num_experts = experts, gated = true, dtype = dtype, policy = policy }
    local passes = on_cuda(function()
      local layer, x = moe.nn.MoE(options), moe.randn({ tokens, 8 }, { dtype = dtype, requires_grad = true })
      local grad = moe.randn({ tokens, 8 }, { dtype = dtype })
      return function()
        layer:zero_grad()
        x.grad = nil
        layer(x):backward(grad)
      end
    end)
    on_cuda(passes) -- Draws the weights.
    return emulator.count("launches", passes)
  end

  it("take under 20 launches with a small router, for any number of experts", function()
    for dtype, count in pairs { float32 = 17, bfloat16 = 19 } do
      assert.equal(count, launches(dtype, 2, 3))
      assert.equal(count, launches(dtype, 12, 70, moe.policy.topk { top_k = 4 }))
    end
  end)

  it("take ten more by cuBLAS", function()
    moe.set_expert_gemm("cublas", "cuda")
    finally(function() moe.set_expert_gemm("auto", "cuda") end)
    assert.equal(29, launches("bfloat16", 2, 3))
  end)
end)

describe("an optimizer's step #cuda", function()
  it("is the norm's two launches, the decision and one update, for any number of parameters and groups", function()
    local optimizer = on_cuda(function()
      local groups = { { params = {}, weight_decay = 0 }, { params = {}, lr = 0.5 } }
      for i = 1, 100 do
        local parameter = moe.nn.Parameter({ i % 7 + 1 }, { constant = 1 })
        parameter.grad, groups[i % 2 + 1].params[math.ceil(i / 2)] = moe.ones_like(parameter), parameter
      end
      return moe.optim.AdamW(groups)
    end)
    optimizer:step()
    assert.equal(4, emulator.count("launches", optimizer.step, optimizer))
  end)
end)

describe("a steady training step #cuda", function()
  for _, gemm in ipairs { "grouped", "cublas" } do
    it(("neither waits nor allocates, with %s experts"):format(gemm), function()
      moe.set_expert_gemm(gemm, "cuda")
      finally(function() moe.set_expert_gemm("auto", "cuda") end)
      local step = on_cuda(function()
        local policy = moe.policy.topk { aux_loss_coef = 0.01 }
        local layer = moe.nn.MoE { d_model = 8, d_ff = 8, num_experts = 2, dropout = 0.1, policy = policy }
        local optimizer = moe.optim.AdamW(layer, { schedule = moe.optim.schedule.cosine { steps = 9 } })
        return function()
          local x = moe.randn { 6, 8 }
          local y, plan = layer(x)
          optimizer:zero_grad();
          (moe.mse_loss(y, x) + plan.loss):backward()
          optimizer:step()
        end
      end)
      -- Dead tensors return to the pool when Lua collects, which a long run does at a steady size.
      local function steps()
        for _ = 1, 2 do
          support.memory_at_rest()
          collectgarbage("stop")
          step()
          collectgarbage("restart")
        end
      end
      support.memory_at_rest()
      on_cuda(function() moe.empty_cache() end)
      assert.is_true(emulator.count("allocations", steps) > 0)
      assert.equal(0, emulator.count("allocations", steps))
      assert.equal(0, emulator.count("host_syncs", steps))
    end)
  end
end)

-- Only the plain build sees every access.
if support.sanitized then return pending "the grouped GEMM's accesses #cuda" end

describe("the grouped GEMM #cuda", function()
  local TOKENS, D_FF = 72, 72

  -- Both passes, deep enough in all three forms to go round the ring of stages.
  local function traffic(dtype, d_model)
    local experts, x, plan = on_cuda(function()
      local chosen = moe.zeros({ TOKENS, 2 }, { dtype = "int64" })
      local weights = moe.rand({ TOKENS, 2 }, { requires_grad = true })
      local made = moe.Experts { num_experts = 1, d_model = d_model, d_ff = D_FF, gated = true, dtype = dtype }
      for _, parameter in ipairs(made:parameters()) do
        parameter:detach():sum() -- Draws it.
      end
      local input = moe.randn({ TOKENS, d_model }, { dtype = dtype, requires_grad = true })
      return made, input, moe.route.plan { experts = chosen, weights = weights, num_experts = 1 }
    end)
    return emulator.traffic(function() experts(x, plan):backward(x:detach()) end)
  end

  it("has no bank conflicts in float32", function()
    local seen = traffic("float32", 72)
    assert.is_true(seen.shared_accesses > 10000)
    assert.equal(0, tonumber(seen.bank_conflicts))
  end)

  it("has none in bfloat16, and moves its matrices 16 bytes at a time", function()
    local seen = traffic("bfloat16", 136)
    assert.is_true(seen.shared_accesses > 10000 and seen.tensor_core_matmuls > 1000)
    assert.equal(0, tonumber(seen.bank_conflicts))
    for width = 1, 15 do
      if width ~= 4 then assert.same({ 0, 0 }, { tonumber(seen.reads[width]), tonumber(seen.writes[width]) }) end
    end
    -- Four bytes are read from the plan, and written for each route: its gradient, that one's two terms, and its token.
    assert.equal(4 * 2 * TOKENS, tonumber(seen.writes[4]))
  end)

  it("is seen to move single elements when rows are not aligned", function()
    local seen = traffic("bfloat16", 9)
    assert.is_true(seen.reads[2] > 0 and seen.writes[2] > 0)
  end)
end)
