-- The workloads of the GPU benchmark. Both sides build their models from these sizes.
local workloads = require "workloads"

---A file beside this one, which runs one kind of workload.
---@class bench.GpuKind
---@field WAYS bench.GpuWay[] The default comes first.
---@field RATE string The heading of `rate`.
---@field describe fun(sizes: table): string
---@field rate fun(sizes: table, result: bench.GpuResult): string
---@field measure fun(sizes: table, way: bench.GpuWay, stopwatch: bench.Stopwatch): bench.GpuResult

---@class bench.GpuWay
---@field name string
---@field paths? string[] The fast paths that it may use. The others are switched off.
---@field needs? string A fast path without which it is skipped.
---@field gemm? string For `moe.set_expert_gemm`.
---@field nondeterministic? boolean
---@field graph? boolean
---@field dense? boolean

---@class bench.GpuWorkload
---@field name string
---@field kind_name string
---@field kind bench.GpuKind
---@field sizes table
---@field aim? integer[] TFLOP/s on an H100, forward and backward.
---@field published? string[][]

local catalog = { NAMES = { "narrow", "wide", "attention", "window", "training", "decoding", "vit" } }

local function layer(sizes) return assert(workloads.parse(sizes)).layer end

local function merge(base, more)
  local merged = {}
  for _, source in ipairs { base, more } do
    for name, value in pairs(source) do
      merged[name] = value
    end
  end
  return merged
end

local HEADS = { batch = 2, positions = 8192, heads = 32, kv_heads = 4, head_dim = 128 }
local TINY_HEADS = { batch = 1, positions = 24, heads = 2, kv_heads = 1, head_dim = 64 }

local QWEN3_30B_A3B = {
  vocabulary = 151936,
  d_model = 2048,
  heads = 32,
  kv_heads = 4,
  head_dim = 128,
  d_ff = 768,
  experts = 128,
  top_k = 8,
}
local TINY_QWEN3 = {
  vocabulary = 64,
  d_model = 16,
  heads = 2,
  kv_heads = 1,
  head_dim = 16,
  d_ff = 16,
  experts = 2,
  top_k = 2,
  layers = 1,
}

-- The layers are those of SonicMoE's paper, with the TFLOP/s forward and backward that it reports on an H100.
local WORKLOADS = {
  narrow = {
    kind = "layer",
    sizes = layer("24576,1536,256,128,8"),
    tiny = layer("24,16,16,2,2"),
    aim = { 400, 440 },
    published = { { "SonicMoE", "365 / 405" }, { "ScatterMoE", "210 / 210" } },
  },
  wide = {
    kind = "layer",
    sizes = layer("32768,4096,1024,128,8"),
    tiny = layer("16,32,16,3,2"),
    aim = { 600, 600 },
    published = { { "SonicMoE", "560 / 570" }, { "ScatterMoE", "380 / 355" } },
  },
  attention = { kind = "attention", sizes = HEADS, tiny = TINY_HEADS },
  window = { kind = "attention", sizes = merge(HEADS, { window = 1024 }), tiny = merge(TINY_HEADS, { window = 5 }) },
  training = {
    kind = "training",
    sizes = merge(QWEN3_30B_A3B, { layers = 4, batch = 4, positions = 4096, lr = 1e-4 }),
    tiny = merge(TINY_QWEN3, { batch = 1, positions = 12, lr = 1e-2 }),
  },
  decoding = {
    kind = "decoding",
    sizes = merge(QWEN3_30B_A3B, { layers = 48, prompt = 4096, warmup = 8, tokens = 64 }),
    tiny = merge(TINY_QWEN3, { prompt = 6, warmup = 3, tokens = 5 }),
  },
  vit = { kind = "vit", sizes = { batch = 128 }, tiny = { batch = 1 } },
}

---@param name string
---@param options { tiny: boolean?, batch: integer?, layers: integer? }
---@return bench.GpuWorkload? workload
---@return string? problem
function catalog.find(name, options)
  local entry = WORKLOADS[name]
  if not entry then
    if not name:find(",") then return nil, ("unknown workload '%s'"):format(name) end
    local given, problem = workloads.parse(name)
    if not given then return nil, problem end
    entry = { kind = "layer", sizes = given.layer }
  end
  local sizes = merge(options.tiny and entry.tiny or entry.sizes, {})
  sizes.layers = sizes.layers and (options.layers or sizes.layers)
  sizes.batch = name == "vit" and options.batch or sizes.batch
  return merge(entry, { name = name, kind_name = entry.kind, kind = require("gpu." .. entry.kind), sizes = sizes })
end

return catalog
