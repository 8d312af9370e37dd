-- Telling whether an adapter was trained on this model, where another has the same shapes.
local check = require "moe.util.check"
local core = require "moe.core"
local safetensors = require "moe.formats.safetensors"

local base = {}

---A checksum of the norms, biases and routers in bfloat16. No type, quantization or sharding changes it.
---@param model moe.Module
---@param skipped table<moe.Tensor, any> Those that the adapter replaces.
---@return string
function base.checksum(model, skipped)
  local is_router, crc = {}, 0
  for _, module in model:named_modules() do
    if getmetatable(module) == "moe.Gate" then is_router[module.weight] = true end
  end
  for _, tensor in model:named_parameters() do
    if (is_router[tensor] or #tensor:shape() == 1) and not skipped[tensor] then
      crc = core.crc32(crc, tostring(safetensors.crc32(tensor:detach():to("bfloat16"))))
    end
  end
  return tostring(crc)
end

---What the model was loaded from.
---@param model moe.Module
---@return string?
function base.name(model) return model._origin and model._origin.name end

-- A folder may have any name, and a model may be mirrored by another owner.
local function name_on_hub(name)
  return name and not core.path_kind(name) and name:lower():match("^[%w_][%w_.-]*/([%w_.-]+)$") or nil
end

---@param path string The adapter's.
---@param model moe.Module
---@param trained_on { name: string?, checksum: string? } Only luamoe stores a checksum.
---@param skipped table<moe.Tensor, any>
function base.check(path, model, trained_on, skipped)
  local theirs, ours = name_on_hub(trained_on.name), name_on_hub(base.name(model))
  local differs = theirs and ours and theirs ~= ours
  if trained_on.checksum then differs = trained_on.checksum ~= base.checksum(model, skipped) end
  if not differs then return end
  check.fail(
    "%s is an adapter for %s, and %s %s; check_base = false loads it all the same",
    path,
    trained_on.name or "another base model",
    base.name(model) or "this model",
    trained_on.checksum and "has other weights" or "is another model"
  )
end

return base
