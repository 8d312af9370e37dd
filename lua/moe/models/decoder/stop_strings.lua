-- Finding the rows whose last token completes a stop string. As in transformers, the string may start in the prompt and
-- end inside the token, and a special token counts with its spelling.
local core = require "moe.core"

---@class moe.StopStrings
---@field package _strings string[]
---@field package _tokenizer moe.Tokenizer
---@field package _longest integer In bytes.
---@field package _tails string[] The end of each row's text.
local StopStrings = {}
StopStrings.__index = StopStrings

local function push(self, row, id)
  local before = self._tails[row]
  local text = before .. self._tokenizer:_bytes_of(id)
  self._tails[row] = text:sub(-self._longest)
  for _, wanted in ipairs(self._strings) do
    if text:find(wanted, math.max(1, #before - #wanted + 2), true) then return true end
  end
  return false
end

---Takes the next tokens, which waits for the device.
---@param ids moe.Tensor [batch, 1]
---@return moe.Tensor? stopped bool [batch, 1], unless no row stops.
function StopStrings:push(ids)
  local stopped, any = {}, false
  for row, id in ipairs(ids:view(#ids):totable()) do
    stopped[row] = { push(self, row, id) }
    any = any or stopped[row][1]
  end
  return any and core.tensor(stopped, "bool", ids.device) or nil
end

---@param strings string[]
---@param tokenizer moe.Tokenizer
---@param prompt moe.Tensor [batch, positions]
---@param mask? moe.Tensor
---@return moe.StopStrings
return function(strings, tokenizer, prompt, mask)
  local self = setmetatable({ _strings = strings, _tokenizer = tokenizer, _longest = 0, _tails = {} }, StopStrings)
  for _, text in ipairs(strings) do
    self._longest = math.max(self._longest, #text)
  end
  local count = math.min(self._longest, prompt:size(2))
  local last = (mask and core.where(mask, prompt, -1) or prompt):narrow(2, prompt:size(2) - count + 1, count)
  for row, ids in ipairs(last:totable()) do
    self._tails[row] = ""
    for _, id in ipairs(ids) do
      push(self, row, id)
    end
  end
  return self
end
