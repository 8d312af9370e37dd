local check = require "moe.util.check"
local core = require "moe.core"
local evaluate = require "moe.models.evaluate"
local schemas = require "moe.util.schemas"

local OPTIONS = { length = { "count", 512 }, batch_size = { "count", 4 } }
schemas.register(OPTIONS, "models.Decoder:perplexity")

---@param model moe.models.Decoder
---@param ids moe.Tensor|integer[]
---@param options? table
---@return number
return function(model, ids, options)
  local o, modules = check.options("perplexity", OPTIONS, options), {}
  local text = check.is_tensor(ids) and ids --[[@as moe.Tensor]]
    or core.tensor(check.value("perplexity", "the ids", "table", ids), "int64", "cpu")
  if text:dim() ~= 1 or #text < 2 then
    check.fail("perplexity: expected one sequence of at least 2 ids, got shape %s", check.shape_text(text:shape()))
  end
  for _, module in model:named_modules() do
    modules[#modules + 1] = module
  end
  local predicted, done, total = #text - 1, 0, 0
  while done < predicted do
    local length = math.min(o.length, predicted - done)
    local count = length * math.min(o.batch_size, math.floor((predicted - done) / length))
    local function windows(first) return text:narrow(1, first, count):reshape(-1, length) end
    local loss = evaluate(modules, model, windows(done + 1), { shift_labels = windows(done + 2) })
    done, total = done + count, total + count * loss:item()
  end
  return math.exp(total / predicted)
end
