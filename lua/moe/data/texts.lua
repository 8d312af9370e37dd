local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

---Many texts in one tensor of bytes, where they cost the garbage collector nothing.
---@class moe.data.Texts
---@field count integer
---@field package _bytes moe.Tensor
---@field package _bounds moe.Tensor
local Texts = {}
Texts.__index = Texts

---The text with this id, which counts from 0.
---@param id integer
---@return string
function Texts:at(id)
  if check.value("at", "the id", "natural", id) >= self.count then
    check.fail("at: text %d is out of range; there are %d", id, self.count)
  end
  local first, last = self._bounds:at(id):item(), self._bounds:at(id + 1):item()
  return first == last and "" or (core.encode(self._bytes:narrow(1, first + 1, last - first)))
end

local NGRAMS = {
  buckets = { "count", required = true },
  word_ngrams = { "natural", 2 },
  min_chars = { "natural", 3 },
  max_chars = { "natural", 5 },
}
schemas.register(NGRAMS, "data.Texts:ngrams")

---Hashes the chosen texts' runs of words, and the runs of characters within each word, into a bag of ids for each.
---@param chosen moe.Tensor Ids of texts.
---@param options { buckets: integer, word_ngrams: integer?, min_chars: integer?, max_chars: integer? }
---@return moe.Tensor indices On the CPU, from 0 to `buckets` - 1.
---@return moe.Tensor offsets
function Texts:ngrams(chosen, options)
  local o = check.options("ngrams", NGRAMS, options)
  if o.max_chars == 0 then o.min_chars = 0 end
  return core.ngrams(self._bytes, self._bounds, chosen, o)
end

arguments.limit(Texts)

---Packs a list of UTF-8 strings.
---@param strings string[]
---@return moe.data.Texts
return function(strings)
  local bounds = { 0 }
  for i, text in ipairs(check.value("Texts", "the argument", "table", strings)) do
    bounds[i + 1] = bounds[i] + #check.value("Texts", "each text", "string", text)
  end
  local bytes = core.decode(table.concat(strings), "U8", { bounds[#bounds] }, "cpu")
  return setmetatable({ count = #strings, _bytes = bytes, _bounds = core.tensor(bounds, "int64", "cpu") }, Texts)
end
