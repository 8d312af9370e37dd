-- What tells a tokenizer from those that give other ids, however its files spell it. Token shards hold it, so it must
-- never change.
local bit = require "bit"
local core = require "moe.core"
local patterns = require "moe.tokenizer.patterns"

-- Its ids show the normalizer and the pre-tokenizer. All of its characters are older than any supported Unicode.
local PROBE = "The QUICK fox isn't  here, I'LL say: 1234567.890 (x+y)=z_1!?\n\n\t    if a->b {\r\n"
  .. " caf\195\169 cafe\204\129 \239\172\129 \194\160\208\156\208\184\209\128 \228\184\150\231\149\140\227\128\130 "

---@param tokens table<integer, string> By id.
---@param model moe.BPE
---@param probe_ids fun(text: string): string Packed in 4 bytes each.
---@return string
return function(tokens, model, probe_ids)
  local spellings = {}
  for id = 0, table.maxn(tokens) do
    spellings[id + 1] = tokens[id] or ""
  end
  local parts = { table.concat(spellings, "\255"), patterns.unicode().packed_merges(model.compiled), probe_ids(PROBE) }
  for i, part in ipairs(parts) do
    parts[i] = bit.tohex(core.crc32(0, part))
  end
  return table.concat(parts)
end
