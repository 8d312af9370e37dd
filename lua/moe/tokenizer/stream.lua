-- Decoding one token at a time, in linear time.
local texts = require "moe.util.text"

-- A character takes at most 4 tokens. If more than STALLED are pending, they are stray bytes or give no text.
local STALLED, TAIL, CREDIT_PER_TOKEN = 16, 8, 4

local function is_whole(text) return text:sub(-#texts.REPLACEMENT) ~= texts.REPLACEMENT end

-- Whether the last token ends a character, judging by the last few alone. They may start in the middle of one.
local function may_give_text(decode, tokens)
  for first = #tokens - TAIL, #tokens - TAIL + 3 do
    local text = decode(table.move(tokens, first, #tokens, 1, {}))
    if is_whole(text) and text ~= decode(table.move(tokens, first, #tokens - 1, 1, {})) then return true end
  end
  return false
end

---Returns the function that takes a token and gives the text that it completes. Given nil, it gives what is left.
---@param decode fun(tokens: string[]): string
---@return fun(token: string?): string
return function(decode)
  -- A token's text depends on whether it comes first, so `tokens` starts with those whose text was last returned.
  local tokens, returned_count, returned_text, credit = {}, 0, "", 0
  return function(token)
    tokens[#tokens + 1], credit = token, credit + CREDIT_PER_TOKEN
    if token and #tokens - returned_count > STALLED then
      -- Decoding all the pending tokens each time would be quadratic, so it is paid for from the credit.
      if credit < #tokens or not may_give_text(decode, tokens) then return "" end
      credit = credit - #tokens
    end
    local text = decode(tokens)
    if #text <= #returned_text or (token and not is_whole(text)) then return "" end
    -- With byte fallback, a stray byte turns the bytes before it into U+FFFD too, but those have been returned.
    local new = text:sub(1, #returned_text) == returned_text and text:sub(#returned_text + 1)
    tokens = table.move(tokens, returned_count + 1, #tokens, 1, {})
    returned_count, returned_text = #tokens, decode(tokens)
    return new or returned_text
  end
end
