-- What the benchmark times. Both sides build their models from these descriptions.

---A dropless layer of gated SiLU experts, with its router.
---@class bench.Layer
---@field tokens integer
---@field d_model integer
---@field d_ff integer
---@field experts integer
---@field top_k integer
---@field dtype moe.DType Of the weights and the input.
---@field backward boolean
---@field inputs integer How many different inputs a pass goes over.

---Summed bags of skewed ids, with backward and SGD. Only luamoe's side has a cache.
---@class bench.Table
---@field rows integer
---@field width integer
---@field bags integer
---@field bag_size integer
---@field cache_ratio number
---@field inputs integer How many different batches a pass goes over.

---@class bench.Workload
---@field name string
---@field layer? bench.Layer
---@field table? bench.Table With neither, it is a training step of the ViT.
---@field target? number The least that PyTorch's time over ours may be.

local workloads = {}

local NAMES = { "small", "fine", "coarse", "decode", "vit", "embedding" }

workloads.DEFAULT = { unpack(NAMES) }
for _, name in ipairs { "small", "fine", "coarse", "decode" } do
  table.insert(workloads.DEFAULT, name .. ":bfloat16")
end

---@type bench.Table
workloads.TABLE = { rows = 4e6, width = 64, bags = 4096, bag_size = 20, cache_ratio = 0.05, inputs = 64 }

local LAYERS = {
  small = "512,64,128,16,2",
  fine = "2048,512,256,64,8",
  coarse = "1024,512,1792,8,2",
  decode = "4,1024,512,32,8",
}

local TARGETS = { small = 2.5, fine = 1.8, coarse = 1.15, decode = 1.4, vit = 2.2, embedding = 2 }
local BFLOAT16_TARGETS = { small = 3, fine = 2, coarse = 1.1, decode = 2 }

local FIVE_SIZES = "^" .. ("([1-9]%d*)"):rep(5, ",") .. "$"

---@param name string
---@return bench.Workload? workload
---@return string? problem
function workloads.parse(name)
  if name == "vit" then return { name = name, target = TARGETS.vit } end
  if name == "embedding" then return { name = name, table = workloads.TABLE, target = TARGETS.embedding } end
  local shape = name:gsub(":bfloat16$", "")
  local sizes = { (LAYERS[shape] or shape):match(FIVE_SIZES) }
  if #sizes == 0 then
    local text = "unknown workload '%s'; use %s, memory or TOKENS,D_MODEL,D_FF,EXPERTS,K; a layer may end in :bfloat16"
    return nil, text:format(name, table.concat(NAMES, ", "))
  end
  local layer = {}
  for i, field in ipairs { "tokens", "d_model", "d_ff", "experts", "top_k" } do
    layer[field] = tonumber(sizes[i])
  end
  if layer.top_k > layer.experts then
    return nil, ("workload '%s' chooses %d of only %d experts"):format(name, layer.top_k, layer.experts)
  end
  layer.dtype = shape == name and "float32" or "bfloat16"
  layer.backward = shape ~= "decode"
  -- One small input would visit the same few experts each time, and find them in the cache.
  layer.inputs = layer.tokens < 32 and 32 or 1
  return { name = name, layer = layer, target = (shape == name and TARGETS or BFLOAT16_TARGETS)[shape] }
end

return workloads
