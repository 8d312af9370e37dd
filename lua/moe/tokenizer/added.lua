-- Added tokens, which are cut out of a text before the model sees the rest.
local check = require "moe.util.check"
local patterns = require "moe.tokenizer.patterns"

local MAX_PATTERN_BYTES = 6

-- A pattern for the first bytes of any token. One byte would match far too often if a token starts with a space.
local function start_pattern(tokens)
  local length, classes = MAX_PATTERN_BYTES, {}
  for content in pairs(tokens) do
    length = math.min(length, #content)
  end
  for at = 1, length do
    local members = {}
    for content in pairs(tokens) do
      members[content:byte(at) == 0 and "%z" or content:sub(at, at):gsub("%p", "%%%0")] = true
    end
    classes[at] = "[" .. table.concat(check.sorted_keys(members)) .. "]"
  end
  return table.concat(classes)
end

-- Returns the function that finds the leftmost token from a position on, and of those the longest.
local function finder(tokens)
  local lengths_by_start = {}
  for content in pairs(tokens) do
    local start = content:byte()
    lengths_by_start[start] = lengths_by_start[start] or {}
    lengths_by_start[start][#content] = true
  end
  for start, lengths in pairs(lengths_by_start) do
    lengths_by_start[start] = check.sorted_keys(lengths)
  end
  local pattern = next(tokens) and start_pattern(tokens)
  return function(text, from)
    local first = pattern and text:find(pattern, from)
    while first do
      local lengths = lengths_by_start[text:byte(first)]
      for i = #lengths, 1, -1 do
        local content = text:sub(first, first + lengths[i] - 1)
        if tokens[content] then return first, first + #content - 1, tokens[content] end
      end
      first = text:find(pattern, first + 1)
    end
  end
end

local function touches_word(find_word, text, first, last)
  local before = text:sub(math.max(1, first - 4), first - 1):match("[^\128-\191][\128-\191]*$") or ""
  return #find_word(before .. (text:match("^.[\128-\191]*", last + 1) or "")) > 0
end

---Returns the function that cuts a text into the tokens' ids and the strings between them, of which none is empty.
---It also returns where each of those strings starts.
---@param tokens table<string, moe.AddedToken> By their text.
---@return fun(text: string, skips_special: boolean?): any[], table<integer, integer>
return function(tokens)
  local find, find_word = finder(tokens), patterns.regex([=[[\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\x{200C}\x{200D}]]=])
  local strip_start, strip_end = patterns.stripper(true, false), patterns.stripper(false, true)
  return function(text, skips_special)
    local parts, starts, from, previous = {}, {}, 1, nil
    local function add_text(to, next_token)
      local between = text:sub(from, to)
      if previous and previous.rstrip then between = strip_start(between) end
      starts[#parts + 1] = to - #between + 1
      if next_token and next_token.lstrip then between = strip_end(between) end
      if between ~= "" then parts[#parts + 1] = between end
    end
    local first, last, token = find(text, 1)
    while first do
      local is_text = (skips_special and token.special)
        or (token.single_word and touches_word(find_word, text, first, last))
      -- A token of white space that strips its left is lost in the space that the token before it strips.
      if not is_text and previous and previous.rstrip and token.lstrip and strip_start(text:sub(from, last)) == "" then
        from = last + 1
      elseif not is_text then
        add_text(first - 1, token)
        parts[#parts + 1], from, previous = token.id, last + 1, token
      end
      first, last, token = find(text, last + 1)
    end
    add_text(#text)
    return parts, starts
  end
end
