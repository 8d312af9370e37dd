-- What the library knows of the element types. It all comes from the table in moe/dtype.h.
local check = require "moe.util.check"
local core = require "moe.core"

---@class moe.DTypeTraits
---@field size integer In bytes.
---@field kind "bool"|"integer"|"float"
---@field is_signed boolean
---@field digits integer Binary digits without the sign. A float's include the leading 1.
---@field safetensors_name string

local dtypes = { traits = core.dtypes() }

---The float types, the most precise first.
---@type moe.DType[]
dtypes.floats = {}
for _, name in ipairs(check.sorted_keys(dtypes.traits)) do
  if dtypes.traits[name].kind == "float" then table.insert(dtypes.floats, name) end
end
table.sort(dtypes.floats, function(a, b) return dtypes.traits[a].digits > dtypes.traits[b].digits end)

---Whether it is a float type with fewer digits than float32, in which sums and optimizers' state are not kept.
---@param dtype moe.DType
---@return boolean
function dtypes.is_low_precision(dtype) return dtypes.traits[dtype].kind == "float" and dtype ~= "float32" end

---The gap between 1 and the next number of a float type.
---@param dtype moe.DType
---@return number
function dtypes.epsilon(dtype) return 2 ^ (1 - dtypes.traits[dtype].digits) end

return dtypes
