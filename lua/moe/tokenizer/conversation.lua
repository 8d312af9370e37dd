-- What a chat template is given: the user's messages, tools and variables, prepared as in transformers.
local check = require "moe.util.check"
local import = require "moe.jinja.import"
local json = require "moe.jinja.json"
local limits = require "moe.jinja.limits"
local strings = require "moe.jinja.strings"
local values = require "moe.jinja.values"

local conversation = {}

local REASONING = { "reasoning_content", "thinking", "reasoning" }

-- Put after the text to continue, so that the rendered text can be cut there.
local MARK = "CONTINUE_FINAL_MESSAGE_TAG"

local function parsed(value) return type(value) == "string" and json.decode(value) or value end

---A list of objects. The list, or any of the objects, may be JSON text.
---@param given any
---@return table
function conversation.objects(given)
  local list = parsed(import(given))
  if values.kind(list) ~= "list" then limits.fail("expected a list, not a value of type %s", values.kind(list)) end
  for i, item in ipairs(list) do
    list[i] = parsed(item)
    if values.kind(list[i]) ~= "dict" then
      limits.fail("item %d must be a table with named fields, or a JSON object", i)
    end
  end
  return list
end

-- Templates read the reasoning under different names, and expect an absent field rather than a null.
local function normalized(message)
  local copy, reasoning = values.dict(), nil
  for _, name in ipairs(REASONING) do
    if reasoning == nil and message.map[name] ~= values.NONE then reasoning = message.map[name] end
  end
  if reasoning ~= nil then values.put(copy, "thinking", reasoning) end
  for _, key in ipairs(message.keys) do
    if message.map[key] ~= values.NONE then values.put(copy, key, message.map[key]) end
  end
  if reasoning ~= nil then values.put(copy, "reasoning_content", reasoning) end
  return copy
end

---@param given any
---@return table
function conversation.messages(given)
  local messages = conversation.objects(given)
  if #messages == 0 then limits.fail("there are none") end
  for i, message in ipairs(messages) do
    messages[i] = normalized(message)
  end
  return messages
end

local function mark_last_block(blocks)
  for i = #blocks, 1, -1 do
    local block = values.kind(blocks[i]) == "dict" and blocks[i].map or {}
    if type(block.text) == "string" then
      block.text = block.text .. MARK .. " "
      return block.text:sub(1, -#MARK - 2)
    end
  end
end

---Marks the end of a field of the last message.
---@param messages table
---@param field string
---@return string text What is to be continued.
function conversation.mark_end(messages, field)
  local message = messages[#messages].map
  local text = message[field]
  if type(text) == "table" then text = mark_last_block(text) end
  if type(text) ~= "string" then limits.fail("the last message has no text in %s", check.describe(field)) end
  local is_reasoning = check.set(table.concat(REASONING, " "))[field]
  for _, name in ipairs(is_reasoning and REASONING or { field }) do
    if message[name] == text then message[name] = text .. MARK .. " " end
  end
  return text
end

---@param rendered string
---@param text string What `mark_end` gave.
---@return string
function conversation.cut_at_mark(rendered, text)
  local at = rendered:match("^.*()" .. MARK)
  if not (at and strings.find(rendered, strings.strip(text, true, true))) then
    limits.fail("the template leaves out or changes the last message")
  end
  -- A template that has trimmed the space after the mark would have trimmed the text's own.
  return strings.strip(rendered:sub(1, at - 1), false, rendered:sub(at + #MARK, at + #MARK) ~= " ")
end

return conversation
