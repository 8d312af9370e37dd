-- The option schemas of the public functions, from which help() and the reference list their options.
local schemas = {}

local by_name = {}

---Declares which functions take these options.
---@param schema moe.Schema
---@param ... string Names as help() shows them, such as "moe.nn.Linear" or "Group:barrier".
function schemas.register(schema, ...)
  for _, name in ipairs { ... } do
    by_name[name] = schema
  end
end

---@param name string
---@return moe.Schema?
function schemas.find(name) return by_name[name] end

return schemas
