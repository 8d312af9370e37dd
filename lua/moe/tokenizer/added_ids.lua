-- The numbering of added tokens. The tokenizers package ignores the ids that files give them: a token keeps the id
-- that it already has, or takes the next one after the vocabulary.
local check = require "moe.util.check"
local check_id = require "moe.tokenizer.check_id"

---@class moe.AddedToken
---@field content string
---@field id? integer
---@field lstrip? boolean
---@field rstrip? boolean
---@field single_word? boolean
---@field special? boolean
---@field normalized? boolean Whether it is matched in the normalized text.
---@field decodes_normalized? boolean Whether it decodes to its normalized spelling.

---@param vocab table<string, integer>
---@param batches moe.AddedToken[][] The tokens of each call to `add_tokens`.
---@return moe.AddedToken[] tokens Each once, with its id, in the order of their first addition.
return function(vocab, batches)
  local tokens, place_of, next_id = {}, {}, 0
  for _ in pairs(vocab) do
    next_id = next_id + 1
  end
  for _, batch in ipairs(batches) do
    for _, token in ipairs(tokens) do
      next_id = math.max(next_id, token.id + 1)
    end
    for _, given in ipairs(batch) do
      local content = given.content
      local before = tokens[place_of[content] or false] or {}
      local id = before.id or vocab[content]
      if content ~= "" then
        if not id then
          id, next_id = next_id, next_id + 1
        end
        -- Adding a token again replaces its flags, except that it stays special and keeps a normalized spelling.
        place_of[content] = place_of[content] or #tokens + 1
        tokens[place_of[content]] = {
          content = content,
          id = check_id(content, id),
          lstrip = given.lstrip == true,
          rstrip = given.rstrip == true,
          single_word = given.single_word == true,
          special = given.special or before.special or false,
          normalized = given.normalized == true or (given.normalized == nil and not given.special),
        }
        local token = tokens[place_of[content]]
        token.decodes_normalized = token.normalized or before.decodes_normalized or false
      end
    end
  end
  local content_of = {}
  for _, token in ipairs(tokens) do
    if content_of[token.id] then
      local text = "the vocabulary's ids have gaps, so the added tokens %s and %s would share the id %d"
      check.fail(text, check.describe(content_of[token.id]), check.describe(token.content), token.id)
    end
    content_of[token.id] = token.content
  end
  return tokens
end
