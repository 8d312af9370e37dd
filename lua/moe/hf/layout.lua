-- Which tensor of a checkpoint holds which parameters. Loading and saving both follow this list.
local check = require "moe.util.check"
local functional = require "moe.tensor.functional"
local slices = require "moe.distributed.slices"

---@class moe.hf.Part A run of a stored tensor's elements.
---@field parameter moe.Tensor
---@field shape integer[]
---@field expert? integer It is this one of the parameter's experts.
---@field first? integer It is the parameter's rows from this one on.

---@class moe.hf.Entry
---@field name string
---@field shape integer[]
---@field dtype? string The type to save it in.
---@field parts moe.hf.Part[] In order. With none, the format wants a tensor that the model has no use for.
---@field parts_per_expert? integer For stacked experts.
---@field transposed? boolean Each expert's matrix is stored as [inputs, outputs].
---@field interleaved? boolean The outputs of an expert's parts take turns, and do not follow one another.

local layout = {}

local function add(entries, name, shape, parts) table.insert(entries, { name = name, shape = shape, parts = parts }) end

local function add_whole(entries, name, parameter)
  if parameter then add(entries, name, parameter:shape(), { { parameter = parameter, shape = parameter:shape() } }) end
end

local function add_module(entries, name, module)
  add_whole(entries, name .. ".weight", module and module.weight)
  add_whole(entries, name .. ".bias", module and module.bias)
end

local function add_thirds(entries, prefix, suffix, parameter)
  for i, name in ipairs(parameter and { "query", "key", "value" } or {}) do
    local shape = parameter:shape()
    shape[1] = shape[1] / 3
    add(
      entries,
      prefix .. name .. suffix,
      shape,
      { { parameter = parameter, shape = shape, first = (i - 1) * shape[1] + 1 } }
    )
  end
end

---@param model moe.models.ViT
---@return moe.hf.Entry[]
function layout.of_vit(model)
  local entries = {}
  add_whole(entries, "vit.embeddings.cls_token", model.cls_token)
  add_whole(entries, "vit.embeddings.position_embeddings", model.position_embeddings)
  add_module(entries, "vit.embeddings.patch_embeddings.projection", model.patches)
  for i, layer in ipairs(model.layers) do
    local prefix = ("vit.encoder.layer.%d."):format(i - 1)
    add_module(entries, prefix .. "layernorm_before", layer.layernorm_before)
    add_thirds(entries, prefix .. "attention.attention.", ".weight", layer.attention.qkv.weight)
    add_thirds(entries, prefix .. "attention.attention.", ".bias", layer.attention.qkv.bias)
    add_module(entries, prefix .. "attention.output.dense", layer.attention.out)
    add_module(entries, prefix .. "layernorm_after", layer.layernorm_after)
    add_module(entries, prefix .. "intermediate.dense", layer.mlp.fc1)
    add_module(entries, prefix .. "output.dense", layer.mlp.fc2)
  end
  add_module(entries, "vit.layernorm", model.layernorm)
  add_module(entries, "classifier", model.classifier)
  return entries
end

---@param shape integer[]
---@return integer
function layout.count(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

---Whether an entry's parts are anything but runs of its elements.
---@param entry moe.hf.Entry
---@return boolean
function layout.is_rearranged(entry) return entry.transposed or entry.interleaved or false end

---One expert's parts, from its share of such an entry.
---@param entry moe.hf.Entry
---@param values moe.Tensor [outputs, ...]
---@return moe.Tensor[]
function layout.split(entry, values)
  if not entry.interleaved then return values:chunk(entry.parts_per_expert) end
  return values:reshape(-1, entry.parts_per_expert, unpack(values:shape(), 2)):unbind(2)
end

---One expert's share of such an entry as it is stored, from its parts.
---@param entry moe.hf.Entry
---@param parts moe.Tensor[]
---@return moe.Tensor
function layout.join(entry, parts)
  local values = functional.stack(parts, entry.interleaved and 2 or 1):flatten(1, 2)
  return entry.transposed and values:t():contiguous() or values
end

---What this rank holds of a part.
---@param part moe.hf.Part
---@param rows? moe.Tensor What stands for the parameter, with another last size if need be.
---@return moe.Tensor? held Nothing of another rank's expert.
---@return moe.Placement? slice Where it lies in the part, unless it is all of it.
function layout.held(part, rows)
  local tensor, placement = (rows or part.parameter):detach(), part.parameter:placement() --[[@as moe.Placement]]
  if not part.expert then return part.first and tensor:narrow(1, part.first, part.shape[1]) or tensor end
  local experts = slices.of_rows(placement) or { first = 1 }
  local position = not experts.ids and part.expert - experts.first + 2 or 0
  for i, id in ipairs(experts.ids or {}) do
    if id == part.expert then position = i end
  end
  local slice = placement.dim > 1
      and check.merge(slices.within_rows(placement), { whole = part.shape, dim = placement.dim - 1 })
    or nil
  return position >= 1 and position <= #tensor and tensor[position] or nil, slice
end

return layout
