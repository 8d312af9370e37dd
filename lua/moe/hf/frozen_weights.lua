-- Loading the weights that are to be quantized or cached. Each is gathered as stored rows on the CPU, a matrix or less
-- at a time, and handed over once it is whole. So no layer is ever held in floats.
local check = require "moe.util.check"
local core = require "moe.core"
local expert_cache = require "moe.quantization.expert_cache"
local layout = require "moe.hf.layout"
local progress = require "moe.hf.progress"
local slices = require "moe.distributed.slices"
local targets = require "moe.quantization.targets"
local with_origin = require "moe.formats.with_origin"

local PIECE_ELEMENTS, MIN_SHOWN_BYTES = 2 ^ 22, 2 ^ 26

---@class moe.hf.FrozenWeight
---@field target moe.WeightTarget
---@field encoding? moe.WeightEncoding
---@field parts_left integer
---@field rows? moe.Tensor

---@class moe.hf.FrozenWeights
---@field package _weights moe.hf.Weights|moe.hf.QuantizedWeights
---@field package _frozen table<moe.Tensor, moe.hf.FrozenWeight>
---@field package _keeps boolean Whether the encodings are the checkpoint's own.
---@field package _cache_rows? moe.CacheRows
---@field package _show fun(done: integer)
---@field package _done integer
local Frozen = {}
Frozen.__index = Frozen

-- ---- Choosing the encodings

local function refuse(weights, name, reason)
  check.fail('%s: quantize = "stored" cannot keep %s, %s; "int8" can take its place', weights.name, name, reason)
end

local function stored_encoding(weights, entry, part)
  local tensor = weights:quantized_tensor(entry.name)
  if not tensor then return false end
  if (entry.transposed or false) ~= (tensor.bits == 4) or tensor.columns ~= part.shape[2] then
    refuse(weights, entry.name, "whose rows are not the layer's")
  end
  if select(2, layout.held(part)) then refuse(weights, entry.name, "which tensor parallelism cuts") end
  return tensor:encoding() or refuse(weights, entry.name, ("whose blocks are %d wide"):format(tensor.block[2]))
end

-- The kernels read all the matrices of a set of experts in one encoding, so FP8 takes the finer of its two.
local function stored_encodings(weights, entries, target_of)
  local by_module, encodings = {}, {}
  for _, entry in ipairs(entries) do
    for _, part in ipairs(entry.parts) do
      local module = target_of[part.parameter] and target_of[part.parameter].module
      if module then
        local found, earlier = stored_encoding(weights, entry, part), by_module[module]
        if earlier ~= nil and not found ~= not earlier then
          refuse(weights, entry.name, "since only some of its layer's matrices are quantized")
        end
        by_module[module] = earlier == "fp8_32" and earlier or found
      end
    end
  end
  for weight, target in pairs(target_of) do
    encodings[weight] = by_module[target.module] or nil
  end
  return encodings
end

-- ---- Reading

local function row_width(frozen)
  local inputs = frozen.target.weight:size(-1)
  return frozen.encoding and core.row_bytes(frozen.encoding, inputs) or inputs
end

local function rows_of(frozen)
  local weight = frozen.target.weight
  local shape = weight:shape()
  shape[#shape] = row_width(frozen)
  frozen.rows = frozen.rows or core.empty(shape, frozen.encoding and "uint8" or weight.dtype, "cpu", 0)
  return frozen.rows
end

-- Quantizing starts from the checkpoint's values, whatever the model's type.
local function read_values(self, entry, offset, shape, slice)
  local header = self._weights:header(entry.name) --[[@as table]]
  local values = core.empty(shape, header.dtype == "BF16" and not header.scales and "bfloat16" or "float32", "cpu", 0)
  self._weights:read_run(entry.name, offset, values, slice)
  return values
end

-- Left to the collector, the pieces would pile up.
local function put(self, entry, frozen, held, values)
  local quantizes = frozen.encoding and not self._keeps
  local origin = ("%s: %s"):format(self._weights.name, entry.name)
  local rows = quantizes and with_origin(origin, core.quantize_rows, values, frozen.encoding) or values
  held:copy_(rows)
  for _, tensor in ipairs { held, values, rows } do
    tensor:free()
  end
end

local function finish_part(self, frozen, part)
  self._done, frozen.parts_left = self._done + part.shape[1] * row_width(frozen), frozen.parts_left - 1
  self._show(self._done)
  if frozen.parts_left > 0 then return end
  local target, rows = frozen.target, rows_of(frozen)
  if target.is_stack and self._cache_rows then
    self._cache_rows(target, frozen.encoding, rows)
  else
    core.set_stored_rows(target.weight, frozen.encoding, rows)
  end
  rows:free()
end

---Whether a part is one of a weight that this reads.
---@param part moe.hf.Part
---@return boolean
function Frozen:has(part) return self._frozen[part.parameter] ~= nil end

---Reads a part that is a run of its entry's elements.
---@param entry moe.hf.Entry
---@param offset integer
---@param part moe.hf.Part
function Frozen:read_part(entry, offset, part)
  local frozen = self._frozen[part.parameter]
  local held, slice = layout.held(part, rows_of(frozen))
  local inputs, count = part.parameter:size(-1), held and #held or 0
  local step = slice and math.max(1, count) or math.ceil(PIECE_ELEMENTS / inputs)
  for done = 0, count - 1, step do
    local height = math.min(step, count - done)
    local values = self._keeps
        and frozen.encoding
        and self._weights:quantized_tensor(entry.name):read_stored_rows(offset / inputs + done, height, frozen.encoding)
      or read_values(self, entry, offset + done * inputs, { height, inputs }, slice)
    put(self, entry, frozen, assert(held):narrow(1, done + 1, height), values)
  end
  if held then held:free() end
  finish_part(self, frozen, part)
end

---Reads an entry of stacked experts that is rearranged.
---@param entry moe.hf.Entry
---@param read_expert fun(expert: integer, dtype: moe.DType): moe.Tensor That expert's share, with its outputs first.
function Frozen:read_rearranged(entry, read_expert)
  local pieces
  for i, part in ipairs(entry.parts) do
    local frozen, index = self._frozen[part.parameter], (i - 1) % entry.parts_per_expert + 1
    local held, slice = layout.held(part, rows_of(frozen))
    if held and index == 1 then
      local tensor = self._keeps and frozen.encoding and self._weights:quantized_tensor(entry.name)
      local share = tensor and tensor:read_stored_rows(part.expert * tensor.rows, tensor.rows, frozen.encoding)
      pieces = layout.split(entry, share or read_expert(part.expert, "float32"))
    end
    if held then put(self, entry, frozen, held, slice and slices.own(pieces[index], slice) or pieces[index]) end
    finish_part(self, frozen, part)
  end
end

---Chooses the weights, and allocates the model's other matrices.
---@param model moe.Module
---@param allocate table<moe.Tensor, fun()> See `parameter.with_deferred_matrices`.
---@param weights moe.hf.Weights
---@param entries moe.hf.Entry[]
---@param o moe.hf.LoadOptions
---@return moe.hf.FrozenWeights
return function(model, allocate, weights, entries, o)
  local all, target_of, frozen, total = targets.of("hf.load", model), {}, {}, 0
  for _, target in ipairs(all) do
    target_of[target.weight] = target
  end
  local kept = o.quantize == "stored" and stored_encodings(weights, entries, target_of)
  local function encoding_of(target)
    if kept then return kept[target.weight] end
    return o.quantize and targets.encoding(target, o.quantize)
  end
  for _, entry in ipairs(entries) do
    for _, part in ipairs(entry.parts) do
      local target = target_of[part.parameter]
      if target and (encoding_of(target) or target.is_stack and o.expert_cache) then
        local own = frozen[target.weight] or { target = target, encoding = encoding_of(target), parts_left = 0 }
        frozen[target.weight], own.parts_left, total = own, own.parts_left + 1, total + part.shape[1] * row_width(own)
      end
    end
  end
  local self = { _weights = weights, _frozen = frozen, _keeps = o.quantize == "stored", _done = 0 }
  self._cache_rows = o.expert_cache and expert_cache.new("hf.load", all, encoding_of, o.expert_cache, o.offload_folder)
  local is_shown = total >= MIN_SHOWN_BYTES and core.job().rank == 0
  self._show =
    progress(o.quantize and not kept and "quantizing to " .. o.quantize or "loading", is_shown and total or nil)
  for weight, allocate_one in pairs(allocate) do
    if not frozen[weight] then allocate_one() end
  end
  return setmetatable(self, Frozen)
end
