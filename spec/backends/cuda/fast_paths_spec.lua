-- The fast paths on each kind of GPU that the emulator can be, and the checks by which they earn their place.
local emulator = require "spec.support.emulator"

if not emulator then return end

local function on_gpu(capability, variables, script)
  local output, status = emulator.in_new_process(
    ("CUDA_EMU_DEVICES='%s' MOE_DEVICE=cuda %s"):format(capability, variables),
    [[support = require "spec.support"
    function state(name) return moe.fast_paths()[name].state end
    function calls(name) return moe.fast_paths()[name].calls end
    -- Both passes of a layer, whose gradient must be the CPU's.
    function gradient()
      moe.seed(1)
      local experts = moe.Experts { num_experts = 2, d_model = 24, d_ff = 16, gated = true, dtype = "bfloat16" }
      local x = moe.randn({ 9, 24 }, { dtype = "bfloat16", requires_grad = true })
      local chosen = moe.randint(2, { 9, 1 })
      experts(x, moe.route.plan { experts = chosen, weights = chosen + 0.5, num_experts = 2 }):backward(x:detach())
      return experts.w_up.grad
    end
    function check() support.close(gradient(), support.on("cpu", gradient), 2e-2) end ]] .. script
  )
  assert(status == 0, output)
  return output
end

describe("another kind of GPU #cuda", function()
  local function passes(capability, variables, spec, filter)
    local command = "CUDA_EMU_DEVICES=%d MOE_TEST_DEVICES=cuda %s luajit tools/spec/busted.lua 0 1 - %s --filter '%s'"
    local output = emulator.run(command, capability, variables, spec, filter)
    assert.matches("\n[1-9]%d* passed, 0 failed\n?$", output)
    assert.not_matches("warning", output)
  end

  local EXPERTS, TRAINING = "spec/backends/cuda/experts_spec.lua", "spec/backends/cuda/training_spec.lua"
  local WITHOUT_CUTLASS = "MOE_FAST_PATHS=cutlass_experts=off"
  it("runs the experts by wgmma and CUTLASS on Hopper", function() passes(90, "", EXPERTS, "^wgmma") end)
  it("runs them by wgmma alone", function() passes(90, WITHOUT_CUTLASS, EXPERTS, "^wgmma") end)
  it("runs them by CUTLASS on Blackwell", function() passes(100, "", EXPERTS, "^cutlass") end)
  it("trains on Hopper", function() passes(90, "", TRAINING, ".") end)
  it("trains on Blackwell", function() passes(100, "", TRAINING, "decoder") end)

  for _, case in ipairs { { 90, "", "2 1" }, { 90, WITHOUT_CUTLASS, "0 2" }, { 100, "", "2 0" } } do
    local capability, variables, calls = unpack(case)
    it(("runs a grouped linear layer as sm_%d %s"):format(capability, variables), function()
      passes(capability, variables, "spec/ops/ops_spec.lua", "routed blocks over several")
      local script = [[local options = { device = "cuda", dtype = "bfloat16", requires_grad = true }
        local experts = moe.zeros({ 9, 1 }, { device = "cuda", dtype = "int64" })
        local plan = moe.route.plan { experts = experts, weights = experts:float(), num_experts = 2 }
        moe.grouped_linear(moe.ones({ 9, 8 }, options), moe.ones({ 2, 8, 8 }, options), plan):sum():backward()
        local paths = moe.fast_paths("cuda")
        print(paths.cutlass_experts.calls .. " " .. paths.wgmma_experts.calls)]]
      assert.equal(calls .. "\n", on_gpu(capability, variables, script))
    end)
  end

  it("has the paths that were built for it, and no others", function()
    local script = [[for i = 0, 4 do
      local paths = moe.fast_paths("cuda:" .. i)
      print(paths.wgmma_experts.state, paths.cutlass_experts.state)
    end]]
    local expected = "unavailable\tunavailable\npassed\tpassed\nunavailable\tpassed\n"
      .. ("unavailable\tunavailable\n"):rep(2)
    assert.equal(expected, on_gpu("89 90 100 103 120", "", script))
  end)
end)

describe("a fast path #cuda", function()
  for fault, case in pairs {
    wgmma = { 90, "wgmma_experts", "element %d+ of the output is" },
    cutlass = { 100, "cutlass_weight_gradients", "element %d+ of w_gate's gradient is" },
    ["cutlass-launch"] = {
      90,
      "cutlass_experts",
      "CUTLASS: Error Internal",
      "MOE_FAST_PATHS=cutlass_weight_gradients=off",
    },
  } do
    it(("with the fault '%s' is named once, and not used"):format(fault), function()
      local script = ("check() check() print(state %q, calls %q)"):format(case[2], case[2])
      local warning = ("luamoe: warning: the fast path %s failed its self%%-check %%(%s[^\n]*\n"):format(
        case[2],
        case[3]
      )
      assert.matches(
        "^" .. warning .. "failed\t0\n$",
        on_gpu(case[1], ("CUDA_EMU_BREAK=%s %s"):format(fault, case[4] or ""), script)
      )
    end)
  end

  it("can be forced on, unchecked and wrong", function()
    local script = [[print((pcall(check)), state "wgmma_experts", state "cutlass_experts")]]
    local variables = "CUDA_EMU_BREAK=wgmma MOE_FAST_PATHS=all=off,wgmma_experts=on"
    assert.equal("false\tforced_on\tforced_off\n", on_gpu(90, variables, script))
  end)

  it("says once why it cannot be forced on or chosen", function()
    local expected = "luamoe: warning: %s asks for wgmma_experts, which is not used: it is for Hopper GPUs\n"
    assert.equal(expected:format("MOE_FAST_PATHS"), on_gpu(80, "MOE_FAST_PATHS=wgmma_experts=on", "check() check()"))
    assert.equal(expected:format("moe.set_expert_gemm"), on_gpu(80, "", "moe.set_expert_gemm 'wgmma' check() check()"))
  end)

  it("is not forced by a misspelt variable", function()
    for _, setting in ipairs { "wgma_experts=off", "wgmma_experts", "all=no" } do
      local output = on_gpu(80, "MOE_FAST_PATHS=" .. setting, "print(pcall(check))")
      assert.matches(("^false.*MOE_FAST_PATHS has '%s', but takes.* wgmma_experts"):format(setting), output)
    end
  end)

  it("is checked once for a kind of GPU, and draws no random numbers for that", function()
    local script = [[
      local emulator = require "spec.support.emulator"
      local function next_number(between)
        moe.seed(2)
        between()
        return (moe.rand { 1 } + moe.dropout(moe.ones { 99 }, 0.5):sum()):item()
      end
      assert(next_number(moe.fast_paths) == next_number(function() end))
      moe.ones({ 1 }, { device = "cuda:1" })
      print(emulator.count("launches", moe.fast_paths, "cuda:1"), moe.fast_paths("cuda:1").wgmma_experts.state)]]
    assert.equal("0\tpassed\n", on_gpu("90 90", "", script))
  end)

  it("is not judged by a lack of memory in its check", function()
    local script = [[
      moe.set_memory_limit(300000)
      print(select(2, pcall(gradient)):match("out of memory on cuda:0"))
      moe.set_memory_limit(nil)
      check()
      print(state "wgmma_experts")]]
    assert.equal("out of memory on cuda:0\npassed\n", on_gpu(90, "", script))
  end)

  for capability, path in pairs { [90] = "wgmma_experts", [100] = "cutlass_experts" } do
    it(("is captured with no wait, and replays with other routes, as %s"):format(path), function()
      local script = [[
        local layer = moe.nn.MoE { d_model = 16, d_ff = 8, num_experts = 4, gated = true, dtype = "bfloat16" }
        local function passes(x)
          layer:zero_grad()
          layer(x):backward(x)
          return layer.experts.w_up.grad
        end
        local graph = moe.graph(passes)
        for _ = 1, 4 do
          local x = moe.randn({ 5, 16 }, { dtype = "bfloat16" })
          support.equal(graph(x):clone(), passes(x))
        end
        print(calls %q)]]
      assert.equal("12\n", on_gpu(capability, "", script:format(path))) -- Two of the eight calls were replays.
    end)
  end

  it("is not cuDNN for a prompt, whose length seldom repeats", function()
    local script = [[
      local model = moe.models.Decoder { model_type = "llama", vocab_size = 8, hidden_size = 16, intermediate_size = 8,
        num_hidden_layers = 1, num_attention_heads = 2, dtype = "bfloat16" }
      model:generate({ 1, 2, 3 }, { max_new_tokens = 2 })
      local after_generating = calls "cudnn_attention"
      model(moe.tensor({ { 1, 2, 3 } }, { dtype = "int64" }))
      print(after_generating, calls "cudnn_attention")]]
    assert.equal("0\t1\n", on_gpu(90, "MOE_FAST_PATHS=all=off,cudnn_attention=on", script))
  end)

  it("takes its turns when the experts are timed", function()
    local script = [[
      moe.set_expert_gemm "timed"
      for _ = 1, 6 do check() end
      print(calls "wgmma_experts", emu.cuda_emu_blas_calls() > 0)]]
    assert.equal("4\ttrue\n", on_gpu(90, "", script))
  end)
end)
