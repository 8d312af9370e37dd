-- Quantizing a live model. hf/ has the same for one that is being loaded.
local check = require "moe.util.check"
local core = require "moe.core"
local targets = require "moe.quantization.targets"
local with_origin = require "moe.formats.with_origin"

local quantization = {}

---Replaces the matrices of a model's experts, linear layers and embedding tables with frozen, quantized ones, in place.
---Routers, norms and biases stay as they are, and the tables and `lm_head` keep 8 bits. A failure changes nothing.
---@generic T: moe.Module
---@param model T
---@param encoding "int8"|"int4"
---@return T model
function quantization.quantize(model, encoding)
  local all, rows = targets.of("quantize", model), {}
  check.value("quantize", "the encoding", { "int8", "int4" }, encoding)
  if #all == 0 then check.fail("quantize: the model has no experts, linear layers or embedding tables") end
  for i, target in ipairs(all) do
    local weight, wanted = target.weight, targets.encoding(target, encoding)
    if core.encoding(weight) ~= wanted then
      rows[i] = with_origin("quantize: " .. target.name, core.quantize_rows, weight, wanted):to(weight.device)
    end
  end
  for i, target in ipairs(all) do
    if rows[i] then core.set_stored_rows(target.weight, targets.encoding(target, encoding), rows[i]) end
  end
  core.empty_cache(all[1].weight.device)
  return model
end

---Whether a value is a quantized weight.
---@param weight any
---@return boolean
function quantization.is_quantized(weight) return check.is_tensor(weight) and core.encoding(weight) ~= nil end

return quantization
