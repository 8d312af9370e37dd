-- Attention by cuDNN. Under the emulator its place is taken by spec/backends/emulator/cudnn.cpp.
local cudnn = require "spec.support.cudnn"
local emulator = require "spec.support.emulator"
local moe = require "moe"
local support = require "spec.support"

-- On a GPU these reach the real library.
for _, device in ipairs(support.devices) do
  for _, is_deterministic in ipairs(device:find("^cuda") and { true, false } or {}) do
    local name = "attention that suits cuDNN matches the reference, deterministic: %s #%s"
    it(name:format(is_deterministic, device), function()
      local before = moe.use_deterministic_algorithms(is_deterministic, device)
      finally(function() moe.use_deterministic_algorithms(before, device) end)
      for _, problem in ipairs(cudnn.PROBLEMS) do
        cudnn.assert_as_reference(problem, device)
      end
    end)
  end
end

if not emulator then return end

local PRELUDE = [[
  cudnn, support = require "spec.support.cudnn", require "spec.support"
  moe.set_default_device "cuda"
  function calls()
    local paths = moe.fast_paths()
    return paths.cudnn_attention.calls, paths.cudnn_attention_backward.calls
  end
  function check(problem) cudnn.assert_as_reference(problem, "cuda") end
  function x_of(...) return moe.randn({ ... }, { dtype = "bfloat16", device = "cpu" }):to "cuda" end
]]

-- The other fast paths would only take time to check themselves.
local function run(variables, script)
  local paths = "MOE_FAST_PATHS=all=off,cudnn_attention=on,cudnn_attention_backward=on"
  return emulator.in_new_process(("CUDA_EMU_DEVICES=90 %s %s"):format(paths, variables), PRELUDE .. script)
end

local function assert_prints(text, variables, script) assert.same({ text .. "\n", 0 }, { run(variables, script) }) end

describe("cuDNN #cuda", function()
  it("takes both passes of what suits it, but for a window's deterministic backward pass", function()
    local script = [[
      for _, problem in ipairs(cudnn.PROBLEMS) do check(problem) end
      local forward, backward = calls()
      print(forward, backward, tonumber(emu.cuda_emu_cudnn_nondeterministic_runs()))
    ]]
    assert_prints("6\t5\t0", "", script)
  end)

  it("adds in any order only when that is allowed", function()
    local script = [[
      moe.use_deterministic_algorithms(false)
      for _, problem in ipairs(cudnn.PROBLEMS) do check(problem) end
      local forward, backward = calls()
      print(forward, backward, tonumber(emu.cuda_emu_cudnn_nondeterministic_runs()))
    ]]
    assert_prints("6\t6\t6", "", script)
  end)

  it("is not asked for what it cannot do, or to decode", function()
    local script = [[
      for _, problem in ipairs {
        { 1, 1, 1, 9, 9, 8, 8, dtype = "float32" },
        { 1, 1, 1, 9, 9, 8, 8, dropout = 0.5 },
        { 1, 1, 1, 9, 9, 8, 8, padded = true },
        { 1, 1, 1, 9, 9, 12, 8 },
        { 1, 1, 1, 9, 5, 8, 8, causal = true },
        { 1, 1, 1, 1, 1, 8, 8 },
        { 1, 2, 1, 1, 70, 8, 8 },
        { 1, 2, 1, 4, 70, 8, 8, causal = true },
        { 1, 1, 1, 9, 9, 8, 8, view = function(k) return moe.cat({ k, k }, 4):narrow(4, 2, 8) end },
        { 2, 1, 1, 9, 9, 8, 8, view = function(k) return k:narrow(1, 1, 1):expand(2, 1, 9, 8) end },
      } do check(problem) end
      local forward, backward = calls()
      print(forward, backward, tonumber(emu.cuda_emu_cudnn_builds()))
    ]]
    assert_prints("0\t0\t0", "", script)
  end)

  it("is not asked for the backward pass that has given NaN", function()
    assert_prints("1\t0", "", "check { 1, 1, 1, 64, 64, 8, 8 } print(calls())")
    assert_prints("1\t1", "", "check { 1, 1, 1, 64, 64, 8, 8, causal = true } print(calls())")
  end)

  it(
    "leaves to our own kernel what it declines",
    function() assert_prints("0\t1", "CUDA_EMU_CUDNN=declines-sinks", "check(cudnn.PROBLEMS[4]) print(calls())") end
  )

  it("builds a graph once for each shape, and keeps the last 64", function()
    local script = [[
      local function attend(length)
        local x = x_of(1, 1, length, 8)
        moe.attention(x, x, x)
        return tonumber(emu.cuda_emu_cudnn_builds())
      end
      attend(2) print(attend(2))
      for length = 3, 70 do attend(length) attend(2) end
      print(attend(71), tonumber(emu.cuda_emu_cudnn_graphs()))
      print(attend(2)) print(attend(3))
      moe.synchronize()
    ]]
    assert_prints("1\n70\t64\n70\n71", "", script)
  end)

  it("is captured, and its graph then outlives any number of others", function()
    local script = [[
      local function gradient(x)
        x = x:detach():requires_grad_()
        moe.attention(x, x, x, { causal = true }):backward(x:detach())
        return x.grad
      end
      local graph = moe.graph(gradient)
      for _ = 1, 3 do graph(x_of(1, 2, 9, 8)) end
      print(calls())
      for length = 10, 45 do gradient(x_of(1, 1, length, 8)) end
      local x = x_of(1, 2, 9, 8)
      support.equal(graph(x), gradient(x))
    ]]
    assert_prints("2\t2", "", script)
  end)

  it("builds no graph during a capture", function()
    local script = [[
      local runs, x = 0, x_of(1, 1, 9, 8)
      local graph = moe.graph(function(x)
        runs = runs + 1
        return runs == 1 and x + 0 or moe.attention(x, x, x)
      end)
      graph(x)
      local y = graph(x)
      print(calls())
      support.close(y, moe.attention(x, x, x), 2e-2)
    ]]
    assert_prints("0\t0", "", script)
  end)

  -- Each head's scores take a tile of 64 x 128, or 16 KiB, so 1 GiB holds two of these sequences.
  it("takes the deterministic backward pass a few sequences at a time", function()
    local script = [[
      local function passes(q, k)
        q = q:detach():requires_grad_()
        local y = moe.attention(q, k, k)
        local before = emu.cuda_emu_launches()
        y:backward(q:detach())
        return q.grad, tonumber(emu.cuda_emu_launches() - before)
      end
      local q, k = x_of(4, 2 ^ 15, 2, 8), x_of(4, 1, 2, 8)
      local whole, launches = passes(q, k)
      local forward, backward = calls()
      local half, fewer = passes(q:narrow(1, 3, 2), k:narrow(1, 3, 2))
      assert(whole:to("cpu"):narrow(1, 3, 2):eq(half:to "cpu"):all():item())
      print(forward, backward, launches - fewer)
    ]]
    assert_prints("1\t1\t1", "", script)
  end)
end)

describe("the self-check of cuDNN #cuda", function()
  local SCRIPT = [[
    for _ = 1, 2 do check(cudnn.PROBLEMS[2]) end
    local paths = moe.fast_paths()
    print(paths.cudnn_attention.state, paths.cudnn_attention_backward.state, calls())
    print(paths.cudnn_attention.reason)
  ]]

  -- Returns the warnings about cuDNN, the states and counts, and the forward path's reason.
  local function outcome(variables)
    local output, status = run("MOE_FAST_PATHS= " .. variables, SCRIPT)
    assert(status == 0, output)
    local warnings = {}
    for warning in output:gmatch("warning: the fast path (cudnn[^\n]*)") do
      warnings[#warnings + 1] = warning
    end
    return warnings, output:match("([^\n]*)\n([^\n]*)\n$")
  end

  it("passes in silence", function() assert.same({ {}, "passed\tpassed\t2\t2", "nil" }, { outcome("") }) end)

  it(
    "passes if only some of its problems are declined",
    function() assert.same({ {}, "passed\tpassed\t2\t2", "nil" }, { outcome("CUDA_EMU_CUDNN=declines-sinks") }) end
  )

  for _, injected in ipairs {
    { "wrong-output", "failed\tpassed\t0\t2", "^cudnn_attention failed.*of the output" },
    { "wrong-gradient", "passed\tfailed\t2\t0", "^cudnn_attention_backward failed.*of v's gradient" },
    { "wrong-window", "failed\tfailed\t0\t0", "^cudnn_attention failed", "^cudnn_attention_backward failed" },
    { "fails", "failed\tfailed\t0\t0", "EXECUTION_FAILED", "EXECUTION_FAILED" },
    { "no-handle", "failed\tfailed\t0\t0", "NOT_INITIALIZED", "NOT_INITIALIZED" },
    { "declines", "failed\tfailed\t0\t0", "declined every problem: no engine", "declined every problem" },
  } do
    it(("warns once for each path that is injected as '%s', and results stay right"):format(injected[1]), function()
      local warnings, states = outcome("CUDA_EMU_CUDNN=" .. injected[1])
      assert.same({ #injected - 2, injected[2] }, { #warnings, states })
      for i, warning in ipairs(warnings) do
        assert.matches(injected[i + 2], warning)
      end
    end)
  end

  it("is needed: a wrong path that is forced on gives a wrong result", function()
    local output, status = run("CUDA_EMU_CUDNN=wrong-output", "check(cudnn.PROBLEMS[2])")
    emulator.assert_failed("but should be", output, status)
  end)

  for variables, reason in pairs {
    ["CUDA_EMU_DEVICES=80"] = "it is for compute capability 9.0 (Hopper) and later",
    ["CUDA_EMU_CUDNN=old"] = "cuDNN is 9.14.0, but must be 9.15.1 or later",
  } do
    it(
      "is not run with " .. variables,
      function() assert.same({ {}, "unavailable\tunavailable\t0\t0", reason }, { outcome(variables) }) end
    )
  end
end)
