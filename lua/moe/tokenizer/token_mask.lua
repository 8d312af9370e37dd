-- Which tokens overlap some spans of the text that they encode. Encoding keeps no offsets, so decoding finds them.
local check = require "moe.util.check"

local MAX_ENCODED_BYTES = 2 ^ 26

-- For each token, the number of decoded bytes before its start and before its end. Parts of a character share these.
local function token_bounds(tokenizer, ids)
  local stream, starts, ends, bytes = tokenizer:decode_stream(), {}, {}, 0
  for i, id in ipairs(ids) do
    starts[i], bytes = bytes, bytes + #stream(id) + (i == #ids and #stream() or 0)
    for pending = #ends + 1, (bytes > starts[i] or i == #ids) and i or 0 do
      ends[pending] = bytes
    end
  end
  return starts, ends
end

---@param tokenizer moe.Tokenizer
---@param text string
---@param ids integer[]
---@param spans integer[][] In order: the number of bytes before each one's start, and before its end.
---@return integer[] mask 1 or 0 for each id.
return function(tokenizer, text, ids, spans)
  local is_verbatim, starts, ends = tokenizer:decode(ids) == text, token_bounds(tokenizer, ids)
  -- A normalizer or a prefix space moves the offsets, and the text before each bound must then be encoded again.
  if not is_verbatim and #spans * #text > MAX_ENCODED_BYTES then
    check.fail(
      "apply_chat_template: a mask of %d replies in %d bytes is past the limit of 2^26 for their product",
      #spans,
      #text
    )
  end
  local function decoded(bytes)
    return is_verbatim and bytes
      or #tokenizer:decode(tokenizer:encode(text:sub(1, bytes), { add_special_tokens = false }))
  end
  local mask, i = {}, 1
  for _, span in ipairs(spans) do
    local first, last = decoded(span[1]), decoded(span[2])
    while ids[i] and starts[i] < last do
      mask[i], i = ends[i] > first and 1 or 0, i + 1
    end
  end
  for rest = i, #ids do
    mask[rest] = 0
  end
  return mask
end
