-- Rows of ids of different lengths, as one tensor and its mask.
local check = require "moe.util.check"
local core = require "moe.core"

---@param owner string
---@param rows integer[][]
---@param o { padding_side: string, pad_token_id: integer?, pad_to_multiple_of: integer, device: string? }
---@return moe.Tensor ids
---@return moe.Tensor mask
return function(owner, rows, o)
  if #check.value(owner, "the batch", "table", rows) == 0 then check.fail("%s: the batch is empty", owner) end
  local width, ids, mask = 0, {}, {}
  for _, row in ipairs(rows) do
    width = math.max(width, #check.value(owner, "each row", "table", row))
  end
  width = math.ceil(width / o.pad_to_multiple_of) * o.pad_to_multiple_of
  for i, row in ipairs(rows) do
    if #row < width and not o.pad_token_id then
      check.fail("%s: the tokenizer has no pad token; give the option pad_token_id, such as its eos_token_id", owner)
    end
    local shift = o.padding_side == "left" and width - #row or 0
    ids[i], mask[i] = {}, {}
    for at = 1, width do
      mask[i][at] = at > shift and at <= shift + #row
      ids[i][at] = mask[i][at] and check.value(owner, "each id", "integer", row[at - shift]) or o.pad_token_id
    end
  end
  return core.tensor(ids, "int64", o.device), core.tensor(mask, "bool", o.device)
end
