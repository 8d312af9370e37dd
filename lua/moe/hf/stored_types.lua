-- The type in which each tensor is saved. One that was loaded keeps the type of its file while that loses nothing.
local core = require "moe.core"
local safetensors = require "moe.formats.safetensors"
local tree = require "moe.nn.tree"

local stored_types = {}

---The types that can be written, by their names in safetensors.
stored_types.NAMES = { F32 = "float32", BF16 = "bfloat16", F16 = "float16" }

local MIN_NORMAL, INFINITY_BITS, SIGN_BIT = 2 ^ -14, 0x7c00, 0x8000

local function bits_of(values) return core.decode(core.encode(values), "I32", values:shape(), "cpu") end

-- The runtime has no float16, so this gives its bytes: uint8 [elements, 2]. It is exact for values that float16 has.
local function float16_bytes(piece)
  local values = piece:to("cpu"):float():reshape(-1)
  local size = values:abs()
  local normal = bits_of(size):floor_divide(2 ^ 13) - (127 - 15) * 2 ^ 10 -- 13 fewer bits of fraction, and a new bias.
  local subnormal = (size:minimum(MIN_NORMAL) * 2 ^ 24):to("int32")
  local bits = core.where(size:lt(MIN_NORMAL), subnormal, normal):minimum(INFINITY_BITS)
  bits = (bits + bits_of(values):lt(0):to("int32") * SIGN_BIT):unsqueeze(2)
  return core.cat({ bits:remainder(256), bits:floor_divide(256) }, 2):to("uint8")
end

---A tensor whose bytes are those of `piece` in the given type.
---@param piece moe.Tensor
---@param dtype string
---@return moe.Tensor
function stored_types.convert(piece, dtype) return dtype == "float16" and float16_bytes(piece) or piece:to(dtype) end

local function fits(parameter, dtype)
  if dtype == parameter.dtype or dtype == "float32" or core.encoding(parameter) then return true end
  local stored, exact = safetensors.stored_type(dtype), true
  safetensors.each_piece(core.stored_rows(parameter), function(piece)
    if not exact then return end
    local again = core.decode(core.encode(stored_types.convert(piece, dtype)), stored, piece:shape(), piece.device)
    exact = again:float():equal(piece:float())
    core.drop_pages(piece)
  end)
  return exact
end

-- The loaded parameters that still fit their stored types, on all ranks.
local function fitting_types(model, types, world)
  local parameters, misfits, fitting = {}, {}, {}
  for i, member in ipairs(tree.members(model, { parameter = true, buffer = true })) do
    local parameter = member.value
    parameters[i] = parameter
    misfits[i] = types[parameter] and fits(parameter, types[parameter]) and 0 or 1
  end
  if world.size > 1 then
    misfits = world:all_reduce(core.tensor(misfits, "int64", "cpu"), { purpose = "hf.save" }):totable()
  end
  for i, parameter in ipairs(parameters) do
    fitting[parameter] = misfits[i] == 0 and types[parameter] or nil
  end
  return fitting
end

local function kept_type(entry, fitting)
  local dtype = fitting[entry.parts[1].parameter]
  for _, part in ipairs(entry.parts) do
    if fitting[part.parameter] ~= dtype then return nil end
  end
  return dtype
end

---Gives each entry its `dtype`. All ranks call it.
---@param model moe.Module
---@param entries moe.hf.Entry[]
---@param asked? string One type for all.
---@param world moe.Group
---@return string? dtype What config.json is to say, unless every tensor has kept its type.
function stored_types.assign(model, entries, asked, world)
  local origin, own = model._origin, entries[1].parts[1].parameter.dtype
  local fitting = not asked and origin and origin.dtype == own and fitting_types(model, origin.types, world) or {}
  local all_kept = true
  for _, entry in ipairs(entries) do
    local kept = entry.parts[1] and kept_type(entry, fitting)
    entry.dtype = asked or kept or entry.parts[1] and entry.parts[1].parameter.dtype or entries[1].dtype
    all_kept = all_kept and (kept ~= nil or #entry.parts == 0)
  end
  return not all_kept and (asked or own) or nil
end

return stored_types
