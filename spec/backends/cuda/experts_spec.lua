-- The experts on CUDA: each way to run them at the edges of its tiles, and the choice among the ways.
local c = require "spec.support.cases"
local emulator = require "spec.support.emulator"
local moe = require "moe"
local support = require "spec.support"

local N = c.N

local function with_gemm(name, device, fn, ...)
  local old = moe.set_expert_gemm(name, device)
  finally(function() moe.set_expert_gemm(old, device) end)
  return fn(...)
end

-- Expert 0 gets all tokens but the last, expert 1 none, and expert 2 the last.
local function lopsided(tokens) return 2 * moe.arange(tokens):eq(tokens - 1):long():view { tokens, 1 } end

-- Two routes for each token, of which some are none. Of four experts, the last stays idle.
local function mixed(tokens) return (moe.arange(2 * tokens) ^ 2 % 7):long():remainder(4):view { tokens, 2 } - 1 end

-- Two busy experts, with a quiet one before them and an idle one between.
local function two_busy(tokens)
  local token = moe.arange(tokens):view { tokens, 1 }
  return moe.where(token:lt(9), 0, moe.where(token:lt(300), 1, 3)):long()
end

-- The weights' gradients are made once afresh, and then added to.
local function experts_case(name, options, routing, sizes)
  local function fn(x, weights)
    options.num_experts, options.dtype = 4, x.dtype
    local experts, chosen = moe.Experts(options), routing[1](#x)
    local request = { experts = chosen, weights = weights:narrow(2, 1, chosen:size(2)), capacity = routing.capacity }
    if routing.flat then
      request.experts, request.weights = chosen:flatten(), request.weights:flatten()
      request.tokens = (moe.arange(chosen:numel()) * 5) % #x
    end
    request.num_experts, request.num_tokens = 4, #x
    local plan = moe.route.plan(request)
    for _ = 1, 2 do
      experts(x:detach(), plan:with_weights(request.weights:detach())):float():sum():backward()
    end
    local results = { experts(x, plan) }
    for _, parameter in ipairs(experts:parameters()) do
      results[#results + 1] = parameter.grad:to(x.dtype):clone()
    end
    return unpack(results)
  end
  return { name, { c.normal(N, options.d_model), c.float32(c.positive(N, 2)) }, fn, sizes = sizes, tolerance = 2e-5 }
end

local function plain(d_model, d_ff) return { d_model = d_model, d_ff = d_ff, activation = "gelu", bias = true } end
local function gated(d_model, d_ff) return { d_model = d_model, d_ff = d_ff, activation = "silu", gated = true } end
local function everything(d_model, d_ff)
  local options = gated(d_model, d_ff)
  options.activation, options.bias, options.dropout, options.output_dropout = "swiglu", true, 0.2, 0.2
  return options
end

local CASES = {
  grouped = {
    experts_case("at the edge of a tile of rows", plain(8, 8), { lopsided }, { 129, 130 }),
    experts_case("wider than a tile, unaligned", plain(131, 133), { lopsided }, { 4 }),
    experts_case("with three factors over two tiles", everything(8, 45), { lopsided }, { 5 }),
    experts_case("with busy ones cut into pieces", plain(8, 8), { two_busy }, { 830 }),
  },
  cublas = {
    experts_case("in listed batches", gated(16, 8), { mixed }, { 0, 1, 45 }),
    experts_case("in listed batches, with all options", everything(8, 16), { mixed, flat = true }, { 21 }),
    experts_case("in strided batches", gated(16, 8), { mixed, capacity = 5 }, { 4, 20 }),
    experts_case("in strided batches, with all options", everything(8, 16), { mixed, capacity = 7 }, { 12 }),
    experts_case("with no room at all", gated(8, 8), { mixed, capacity = 0 }, { 3 }),
    experts_case("of widths that it does not take", gated(7, 5), { mixed }, { 6 }),
  },
  auto = {
    experts_case("by matrix-vector kernels", gated(16, 8), { mixed }, { 1, 4 }),
    experts_case("by those, with more rows than share a read", everything(8, 16), { lopsided }, { 7 }),
    experts_case("by those, with several rounds of loads", plain(1032, 8), { mixed, capacity = 1 }, { 3 }),
  },
  wgmma = {
    experts_case("at the edge of a tile of rows", plain(8, 8), { lopsided }, { 129, 130 }),
    experts_case("with three factors over two tiles, and dropout", everything(8, 72), { mixed, flat = true }, { 9 }),
    experts_case("with dropped routes", gated(16, 8), { mixed, capacity = 5 }, { 20 }),
  },
  cutlass = {
    experts_case("with one factor and a bias", plain(16, 8), { mixed }, { 0, 1, 21 }),
    experts_case("with all options", everything(8, 16), { mixed, flat = true }, { 21 }),
    experts_case("with dropped routes", gated(16, 8), { mixed, capacity = 5 }, { 20 }),
  },
}

-- A token for each of so many experts that even an H100's persistent blocks take a second tile.
local function one_each(tokens) return moe.arange(tokens):view { tokens, 1 } end

-- Layers that are compared with the CPU's, in bfloat16 unless they say otherwise.
local LAYERS = {
  grouped = {
    ["in several bands of several columns of tiles"] = { tokens = 1160, d_model = 136, d_ff = 8, routing = lopsided },
    ["round the ring of stages"] = { tokens = 40, d_model = 296, d_ff = 104 },
    ["with more tiles than blocks"] = { tokens = 270, experts = 270, d_model = 8, d_ff = 8, routing = one_each },
    ["in pieces, one factor frozen"] = { tokens = 830, d_model = 8, d_ff = 8, routing = two_busy, frozen = "w_gate" },
  },
  cublas = {
    ["with gradients in pieces"] = { tokens = 830, d_model = 8, d_ff = 8, routing = two_busy, dtype = "float32" },
    ["with a frozen factor"] = { tokens = 20, d_model = 8, d_ff = 8, capacity = 12, frozen = "w_gate" },
  },
  wgmma = {
    ["in several bands of several columns of tiles"] = { tokens = 1160, d_model = 264, d_ff = 8, routing = lopsided },
    ["round the ring of stages"] = { tokens = 400, d_model = 328, d_ff = 264, routing = lopsided },
    ["with more tiles than blocks"] = { tokens = 140, experts = 140, d_model = 8, d_ff = 8, routing = one_each },
    ["in pieces, one factor frozen"] = { tokens = 830, d_model = 8, d_ff = 8, routing = two_busy, frozen = "w_gate" },
    ["with one factor"] = { tokens = 40, d_model = 72, d_ff = 264, gated = false },
  },
  cutlass = {
    ["over several tiles each way"] = { tokens = 600, d_model = 264, d_ff = 264, routing = two_busy },
    ["with more tiles than blocks"] = { tokens = 1100, experts = 1100, d_model = 8, d_ff = 16, routing = one_each },
    ["with a frozen factor"] = { tokens = 20, d_model = 8, d_ff = 8, frozen = "w_gate" },
  },
}

local function step_of(device, sizes)
  return support.on(device, function()
    moe.seed(1)
    local options, dtype = gated(sizes.d_model, sizes.d_ff), sizes.dtype or "bfloat16"
    options.num_experts, options.dtype, options.gated = sizes.experts or 4, dtype, sizes.gated ~= false
    local experts, chosen = moe.Experts(options), (sizes.routing or mixed)(sizes.tokens)
    if sizes.frozen then experts[sizes.frozen]:requires_grad_(false) end
    local x = moe.randn({ sizes.tokens, sizes.d_model }, { dtype = dtype, requires_grad = true })
    local plan = moe.route.plan {
      experts = chosen,
      weights = moe.rand(chosen:shape()),
      num_experts = options.num_experts,
      capacity = sizes.capacity,
    }
    return function()
      experts:zero_grad()
      x.grad = nil
      local y = experts(x, plan)
      y:backward(x:detach())
      return y:detach(), x.grad, experts.w_up.grad, experts.w_down.grad, experts.w_gate and experts.w_gate.grad
    end
  end)
end

-- The largest difference from the CPU in any result, as a share of that result's largest element.
local function error_on(device, sizes)
  local want, got, worst = { step_of("cpu", sizes)() }, { step_of(device, sizes)() }, 0
  for i, expected in ipairs(want) do
    local difference = (got[i]:to("cpu"):float() - expected:float()):abs():max() / expected:float():abs():max()
    worst = difference:maximum(worst):item()
  end
  return worst
end

-- Among ranks it is made last, while the other gradients travel. It must be what a whole backward pass gives.
local function check_down_alone(device)
  support.on(device, function()
    for _, options in ipairs { gated(8, 16), everything(8, 8), plain(5, 3) } do
      local grads = {}
      for i = 1, 2 do
        moe.seed(1)
        options.num_experts, options.dtype = 4, "bfloat16"
        local experts, x = moe.Experts(options), moe.randn({ 11, options.d_model }, { dtype = "bfloat16" })
        for _, parameter in ipairs(experts:parameters()) do
          parameter:requires_grad_(i == 1 or parameter == experts.w_down)
        end
        for _, capacity in ipairs { 22, 4 } do
          local plan =
            moe.route.plan { experts = mixed(11), weights = moe.rand { 11, 2 }, num_experts = 4, capacity = capacity }
          experts(x, plan):backward(x)
        end
        grads[i] = experts.w_down.grad
      end
      support.equal(grads[2], grads[1])
    end
  end)
end

it("the CPU makes the gradient of w_down alone", function() check_down_alone("cpu") end)

for _, device in ipairs(support.devices) do
  for gemm, cases in pairs(device:find("^cuda") and CASES or {}) do
    -- Under the emulator, fast_paths_spec.lua runs these again on the kinds of GPU that have the fast paths.
    local function fast_path() return moe.fast_paths(device)[gemm .. "_experts"] end
    local is_unavailable = fast_path() and fast_path().state == "unavailable"
    local function test(name, check, ...)
      local arguments = { ... }
      local register = not is_unavailable and it or emulator and function() end or pending
      register(("%s experts %s #%s"):format(gemm, name, device), function()
        local before = fast_path()
        with_gemm(gemm, device, check, unpack(arguments))
        assert(not before or fast_path().calls > before.calls, "the fast path was not taken")
      end)
    end

    for _, case in ipairs(cases) do
      test(case[1], c.check_against_reference, case, device)
    end
    if gemm ~= "auto" then test("make the gradient of w_down alone", check_down_alone, device) end
    for name, sizes in pairs(LAYERS[gemm] or {}) do
      test(name, function() assert.is_true(error_on(device, sizes) < (sizes.dtype and 2e-5 or 2e-2)) end)
    end
  end

  for _, gemm in ipairs(device:find("^cuda") and { "grouped", "cublas" } or {}) do
    it(("%s experts use TF32 only when asked #%s"):format(gemm, device), function()
      local sizes = { tokens = 70, d_model = 72, d_ff = 40, dtype = "float32" }
      local old = moe.set_expert_gemm(gemm, device)
      finally(function()
        moe.set_expert_gemm(old, device)
        moe.set_float32_matmul_precision("highest", device)
      end)
      assert.is_true(error_on(device, sizes) < 1e-5)
      moe.set_float32_matmul_precision("high", device)
      local difference = error_on(device, sizes)
      assert(difference > 1e-5 and difference < 3e-3, difference)
    end)
  end
end

describe("moe.set_expert_gemm", function()
  it("returns the old setting, and names the choices", function()
    assert.equal("auto", moe.set_expert_gemm("timed"))
    support.raises(
      { "'auto', 'grouped', 'cublas', 'timed', 'wgmma', 'cutlass'", "fastest" },
      moe.set_expert_gemm,
      "fastest"
    )
    assert.equal("timed", moe.set_expert_gemm("auto"))
  end)
end)

if not emulator then return end

describe("the choice of a GEMM #cuda", function()
  local function blas_calls(step) return emulator.count("blas_calls", step) end

  it("follows the setting, and gives cuBLAS the weight gradients only under a capacity", function()
    local sizes = { tokens = 20, d_model = 8, d_ff = 8, dtype = "bfloat16" }
    assert.equal(0, blas_calls(step_of("cuda", sizes)))
    with_gemm("cublas", "cuda", function()
      assert.equal(6, blas_calls(step_of("cuda", sizes)))
      sizes.capacity = 12
      assert.equal(9, blas_calls(step_of("cuda", sizes)))
    end)
  end)

  it("may change between the two passes", function()
    local function gradient(first, second)
      moe.seed(1)
      local experts = moe.Experts { num_experts = 4, d_model = 8, d_ff = 8, gated = true }
      local x = moe.randn({ 9, 8 }, { requires_grad = true })
      moe.set_expert_gemm(first)
      local y = experts(x, moe.route.plan { experts = mixed(9), weights = moe.rand { 9, 2 }, num_experts = 4 })
      moe.set_expert_gemm(second)
      y:backward(x:detach())
      return x.grad
    end
    with_gemm("auto", "cuda", support.on, "cuda", function()
      local want = gradient("grouped", "grouped")
      support.close(gradient("grouped", "cublas"), want)
      support.close(gradient("cublas", "grouped"), want)
    end)
  end)

  -- The calls are only queued: the emulator would take minutes over them.
  it("goes to cuBLAS by rule for large matmuls, in bfloat16 only on later GPUs that have no fast path", function()
    local output = emulator.in_new_process(
      "CUDA_EMU_DEVICES='80 120' CUDA_EMU_POISON=0",
      [[local emulator = require "spec.support.emulator"
      local function uses_cublas(device, dtype, tokens, d_ff)
        moe.set_default_device(device)
        local experts = moe.Experts { num_experts = 1, d_model = 1024, d_ff = d_ff, dtype = dtype }
        local chosen = moe.zeros({ tokens, 1 }, { dtype = "int64" })
        local plan = moe.route.plan { experts = chosen, weights = chosen:float(), num_experts = 1 }
        return emulator.count("blas_calls", experts, moe.empty({ tokens, 1024 }, { dtype = dtype }), plan) > 0
      end
      print(uses_cublas("cuda:1", "bfloat16", 1024, 1024), uses_cublas("cuda:0", "float32", 1024, 1024))
      print(uses_cublas("cuda:0", "bfloat16", 1024, 1024), uses_cublas("cuda:1", "bfloat16", 1000, 1024),
            uses_cublas("cuda:1", "bfloat16", 1024, 512))]]
    )
    assert.equal("true\ttrue\nfalse\tfalse\tfalse\n", output)
  end)

  it("is a matrix-vector kernel, with no tensor cores, for up to two rows an expert", function()
    local function products(tokens)
      local experts, x, plan = support.on("cuda", function()
        local chosen = mixed(tokens)
        return moe.Experts { num_experts = 4, d_model = 8, d_ff = 8, dtype = "bfloat16" },
          moe.randn({ tokens, 8 }, { dtype = "bfloat16" }),
          moe.route.plan { experts = chosen, weights = chosen:float(), num_experts = 4 }
      end)
      return tonumber(emulator.traffic(function() experts(x, plan) end).tensor_core_matmuls)
    end
    assert.equal(0, products(4))
    assert.is_true(products(5) > 0)
  end)

  it("by timing, keeps whichever was faster, and then waits no more", function()
    for d_model, blas_ms in pairs { [24] = 0, [40] = 1000 } do
      emulator.library.cuda_emu_set_blas_time(blas_ms)
      local step = step_of("cuda", { tokens = 9, d_model = d_model, d_ff = 8, dtype = "bfloat16" })
      moe.set_expert_gemm("timed", "cuda")
      for turn = 1, 6 do
        assert.equal(turn % 2 == 0, blas_calls(step) > 0)
      end
      assert.equal(blas_ms == 0, blas_calls(step) > 0)
      assert.equal(0, emulator.count("host_syncs", step))
      moe.set_expert_gemm("auto", "cuda")
      moe.synchronize()
    end
  end)
end)
