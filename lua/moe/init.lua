-- luamoe: mixture-of-experts models in Lua, with the arithmetic in C and CUDA. docs/reference.md lists it all.
local Tensor = require "moe.tensor"
local arguments = require "moe.util.arguments"
local autograd = require "moe.autograd"
local checkpoint = require "moe.checkpoint"
local core = require "moe.core"
local create = require "moe.tensor.create"
local expert_cache = require "moe.quantization.expert_cache"
local functional = require "moe.tensor.functional"
local quantization = require "moe.quantization"
local safetensors = require "moe.formats.safetensors"
local signals = require "moe.distributed.signals"

---Every method of a tensor is a function here too: `moe.exp(t)` is `t:exp()`.
---@class moe: moe.create, moe.functional
local moe = {
  seed = core.seed,
  is_tensor = require("moe.util.check").is_tensor,

  embedding_bag = require("moe.embedding.bag").embedding_bag,
  grouped_linear = require("moe.routing.rows").grouped_linear,
  roc_auc = require("moe.monitor.metrics").roc_auc,

  no_grad = autograd.no_grad,
  enable_grad = autograd.enable_grad,
  is_grad_enabled = autograd.is_grad_enabled,
  autograd = { Function = autograd.Function, grad = autograd.grad },
  recompute = require "moe.autograd.recompute",
  graph = require "moe.cuda_graph",

  Gate = require("moe.experts.gate").new,
  Experts = require("moe.experts.stacked").new,
  collect = require "moe.routing.collect",
  route = require "moe.routing",
  policy = require "moe.routing.presets",
  nn = require "moe.nn",
  optim = require "moe.optim",
  parallel = require "moe.parallel",
  models = require "moe.models",
  upcycle = require "moe.experts.upcycle",
  surgery = require "moe.experts.surgery",
  quantize = quantization.quantize,
  is_quantized = quantization.is_quantized,
  cache_experts = expert_cache.cache_experts,
  expert_cache_stats = expert_cache.stats,
  hf = require "moe.hf",
  lora = require "moe.lora",
  data = require "moe.data",

  save = checkpoint.save,
  load = checkpoint.load,
  lock_folder = require "moe.checkpoint.lock_folder",
  stop_requested = signals.stop_requested,
  release_signals = signals.release_signals,
  safetensors = { save = safetensors.save, load = safetensors.load, open = safetensors.open },
  npy = require "moe.formats.npy",
  from_dlpack = require "moe.formats.dlpack",

  profile = require "moe.monitor.profile",
  Progress = require "moe.monitor.progress",
  Report = require "moe.monitor.report",
  compare_reports = require "moe.monitor.report.overlay",
  plot = require "moe.monitor.plot",
  testing = require "moe.testing",
  repl = {},
  version = require "moe.version",

  set_default_device = core.set_default_device,
  device_count = core.device_count,
  synchronize = core.synchronize,
  clock = core.clock,
  memory = core.memory,
  reset_peak_memory = core.reset_peak_memory,
  empty_cache = core.empty_cache,
  set_memory_limit = core.set_memory_limit,
}

---Chooses the kernels that a GPU multiplies the experts with: by a rule of the shapes, the portable grouped GEMM,
---cuBLAS, whichever is fastest in a shape's first calls, or a fast path. It changes nothing on the CPU.
---@param name "auto"|"grouped"|"cublas"|"timed"|"wgmma"|"cutlass"
---@param device? string
---@return string old The setting before.
function moe.set_expert_gemm(name, device) return core.set_expert_gemm(name, device) end

---With "high", a GPU multiplies float32 matrices on its tensor cores, in TF32: operands keep 10 bits of mantissa, and
---sums are float32. "highest" is the default. It changes nothing on the CPU.
---@param name "highest"|"high"
---@param device? string
---@return string old The setting before.
function moe.set_float32_matmul_precision(name, device) return core.set_float32_matmul_precision(name, device) end

---With false, a GPU may use faster kernels whose results vary in the last bits from run to run, such as cuDNN's
---backward pass of attention. True is the default.
---@param flag boolean
---@param device? string
---@return boolean old The setting before.
function moe.use_deterministic_algorithms(flag, device) return core.use_deterministic_algorithms(flag, device) end

---@class moe.FastPath
---@field state "passed"|"failed"|"unavailable"|"forced_on"|"forced_off"
---@field reason? string Why it has failed or is unavailable.
---@field calls integer The calls that have taken it so far.

---A GPU's fast paths by name, each checked against the portable kernel if it has not been yet. The CPU has none.
---@param device? string
---@return table<string, moe.FastPath>
function moe.fast_paths(device) return core.fast_paths(device) end

---@return string
function moe.default_device() return core.device_name() end

-- Help and the REPL are loaded on first use.

---Prints the signature, the options and an example of a function, a class or an object, or of what has this name.
---@param subject? any
function moe.help(subject)
  require("moe.cli.help.topics").set_library(moe)
  require("moe.cli.help").show(subject)
end

---Opens the REPL in the middle of a script, with the caller's locals in view. Assigning to one changes it for the
---script, which goes on after Ctrl-D.
function moe.repl.start() require("moe.cli.repl").start(moe, 2) end

for _, functions in ipairs { create, functional, Tensor } do
  for name, fn in pairs(functions) do
    moe[name] = moe[name] or fn
  end
end

arguments.limit(moe, {
  cat = 2,
  clock = 0,
  device_count = 1,
  empty_cache = 1,
  is_grad_enabled = 0,
  linear = 3,
  memory = 1,
  read_idx = 1,
  reset_peak_memory = 1,
  seed = 1,
  set_default_device = 1,
  set_memory_limit = 2,
  synchronize = 0,
  where = 3,
})

return moe
