-- For the tests of attention by cuDNN: problems to run, and the plug-in's interface through the FFI.
local ffi = require "ffi"
local moe = require "moe"
local support = require "spec.support"

local cudnn = {}

if not pcall(ffi.typeof, "moe_cudnn_spec") then
  local header = support.read_file("runtime/backends/cuda/attention/cudnn/plugin.h")
  ffi.cdef(header:match('extern "C" (%b{})'):sub(2, -2))
  ffi.cdef [[
    long cuda_emu_cudnn_builds(void), cuda_emu_cudnn_graphs(void), cuda_emu_cudnn_nondeterministic_runs(void);
  ]]
end

-- The table of libmoe_cudnn.so, or of the emulator's stand-in.
function cudnn.plugin(library) return library.moe_cudnn_entry(library.MOE_CUDNN_PLUGIN_VERSION) end

-- Sizes are { batch, heads, kv_heads, queries, keys, head_dim, value_dim }.
cudnn.PROBLEMS = {
  { 2, 2, 2, 17, 17, 16, 16 },
  { 1, 4, 2, 9, 9, 8, 8, causal = true, scale = 0.7 },
  { 2, 2, 1, 64, 70, 8, 8, causal = true, sliding_window = 5 },
  { 1, 3, 1, 12, 12, 8, 8, causal = true, sinks = true },
  { 1, 1, 1, 5, 5, 192, 128, causal = true },
  { 1, 1, 1, 7, 3, 8, 24 },
}

-- The result and the gradients of a problem, on the default device.
function cudnn.both_passes(problem)
  local batch, heads, kv_heads, queries, keys, head_dim, value_dim = unpack(problem)
  local function input(...) return moe.randn({ ... }, { dtype = problem.dtype or "bfloat16", requires_grad = true }) end
  moe.seed(1)
  local q, k, v =
    input(batch, heads, queries, head_dim),
    input(batch, kv_heads, keys, head_dim),
    input(batch, kv_heads, keys, value_dim)
  local options = { sinks = problem.sinks and input(heads) }
  for _, name in ipairs { "causal", "scale", "sliding_window", "dropout" } do
    options[name] = problem[name]
  end
  options.key_mask = problem.padded and moe.arange(keys):gt(0):expand(batch, keys)
  local y = moe.attention(q, problem.view and problem.view(k) or k, v, options)
  y:backward(input(unpack(y:shape())):detach())
  return { y:detach(), q.grad, k.grad, v.grad, options.sinks and options.sinks.grad }
end

function cudnn.assert_as_reference(problem, device)
  local got = support.on(device, cudnn.both_passes, problem)
  for i, want in ipairs(support.on("reference", cudnn.both_passes, problem)) do
    support.close(got[i], want, 2e-2, math.max(1, want:float():abs():max():item()))
  end
end

return cudnn
