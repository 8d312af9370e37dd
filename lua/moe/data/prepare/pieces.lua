-- Encoding a document of any length a piece at a time, to the ids that it would have as a whole.
--
-- A cut is taken only where the ids of the text before it stay the same when the text after it is added. A piece is
-- then encoded behind that text, its context, whose ids are dropped. So nothing takes it for the start of a document.
local pieces = { BYTES = 2 ^ 19 }

-- An added token has at most 1 KiB.
local CONTEXT_BYTES, SEARCH_BYTES, MAX_TRIES = 2 ^ 11, 2 ^ 13, 16

---@alias moe.Encode fun(text: string): string Gives packed ids.

-- The first place from `at` on where a character starts.
local function character_from(text, at) return text:find("[^\128-\191]", at) or #text + 1 end

---Visits the text from byte `first` on, in slices of whole characters that are about as long as a piece.
---@param text string
---@param first integer
---@param visit fun(slice: string)
function pieces.each_slice(text, first, visit)
  while first <= #text do
    local stop = character_from(text, first + pieces.BYTES)
    visit(text:sub(first, stop - 1))
    first = stop
  end
end

local function context_before(text, cut)
  return text:sub(character_from(text, math.max(1, cut - CONTEXT_BYTES)), cut - 1)
end

local function is_safe(encode, text, cut)
  local context = context_before(text, cut)
  local before = encode(context)
  return encode(context .. text:sub(cut, character_from(text, cut + CONTEXT_BYTES) - 1)):sub(1, #before) == before
end

-- Tries the ends of words, and then any place between two characters.
local function find_cut(encode, text, from)
  local window = text:sub(from, from + SEARCH_BYTES)
  for _, pattern in ipairs { "%S()%s", ".()[^\128-\191]" } do
    local tries = 0
    for at in window:gmatch(pattern) do
      if is_safe(encode, text, from + at - 1) then return from + at - 1 end
      tries = tries + 1
      if tries == MAX_TRIES then break end
    end
  end
  return character_from(text, from)
end

---Returns a function that takes a document's text bit by bit, and a true with the last bit.
---@param encode moe.Encode
---@param emit fun(text: string, context: string, is_last: boolean) The first piece alone has an empty context.
---@return fun(text: string, is_last: boolean?)
function pieces.cutter(encode, emit)
  local rest, context = "", ""
  local function add(text)
    rest = rest .. text
    while #rest > pieces.BYTES + SEARCH_BYTES + 2 * CONTEXT_BYTES do
      local cut = find_cut(encode, rest, pieces.BYTES)
      emit(rest:sub(1, cut - 1), context, false)
      rest, context = rest:sub(cut), context_before(rest, cut)
    end
  end
  return function(text, is_last)
    -- Each cut copies the rest, so a long text is added in slices.
    pieces.each_slice(text, 1, add)
    if is_last then emit(rest, context, true) end
  end
end

---@param encode moe.Encode
---@param text string
---@param context string
---@return string ids
function pieces.encode(encode, text, context)
  if context == "" then return encode(text) end
  local before, all = encode(context), encode(context .. text)
  return all:sub(1, #before) == before and all:sub(#before + 1) or encode(text)
end

return pieces
