-- From one record to sequences of tokens, each with a mask of those that are to be learnt.
local check = require "moe.util.check"
local json = require "moe.formats.json"

---@class moe.Sequence
---@field ids integer[]
---@field mask? integer[] 1 for each token of an answer.
---@field prompt? integer In place of a mask: the tokens before the answer.
---@field is_text? boolean

local function given(value)
  if value ~= json.null then return value end
end

local function describe(value) return value == json.null and "null" or check.describe(value) end

local function check_messages(messages, key)
  if type(messages) ~= "table" or #messages == 0 then
    error(("%s must be a list of at least one message, not %s"):format(key, describe(messages)), 0)
  end
  for i, message in ipairs(messages) do
    local is_object = type(message) == "table"
    if not (is_object and type(message.role) == "string") then error(("message %d has no role"):format(i), 0) end
    local content = given(message.content)
    if not (type(content) == "string" or type(content) == "table" or not content and given(message.tool_calls)) then
      error(("the content of message %d must be a text, not %s"):format(i, describe(message.content)), 0)
    end
    if (given(message.weight) or 1) ~= 1 and message.weight ~= 0 then
      error(("the weight of message %d must be 0 or 1, not %s"):format(i, describe(message.weight)), 0)
    end
  end
  return messages
end

local function is_answer(message)
  local content, calls = given(message.content), given(message.tool_calls)
  local has_content = type(content) == "string" and content:find("%S") or type(content) == "table" and content[1]
  return message.role == "assistant" and message.weight ~= 0 and (has_content or type(calls) == "table" and calls[1])
end

-- Templates write tools and their calls as JSON, so the order that the keys have in the line must reach them.
local function as_text(key, value, line)
  if type(value) == "string" then return value end
  return (json.encode({ [key] = value }, false, line):match('^{%s*"[%w_]+"%s*:(.*)}$'))
end

local function template_options(record, line)
  local options, variables = {}, given(record.chat_template_kwargs) or {}
  if type(variables) ~= "table" or #variables > 0 then error("chat_template_kwargs must be an object", 0) end
  for name, value in pairs(variables) do
    options[name] = given(value)
  end
  for _, key in ipairs { "tools", "documents" } do
    local value = given(record[key])
    if value and not (type(value) == "table" and next(value) == nil) then options[key] = as_text(key, value, line) end
  end
  return options
end

-- A token may span the end of the prompt, and then belongs to the answer.
local function after_prompt(ids, prompt_ids)
  local count = 0
  while prompt_ids[count + 1] and prompt_ids[count + 1] == ids[count + 1] do
    count = count + 1
  end
  return { ids = ids, prompt = count }
end

-- Both are lists of messages as JSON, and the first is the start of the second.
local function with_prompt(tokenizer, prompt, all, options)
  local asking = check.merge(options, { add_generation_prompt = true })
  local prompt_ids = prompt:find("{") and tokenizer:apply_chat_template(prompt, asking) or {}
  return after_prompt(tokenizer:apply_chat_template(all, options), prompt_ids)
end

-- Some templates rewrite earlier turns, as by dropping their reasoning. Each answer is then an example of its own, as
-- it is where some are not to be learnt.
local function of_messages(tokenizer, record, line)
  local messages, options = check_messages(record.messages, "messages"), template_options(record, line)
  local answers, replies, sequences = {}, 0, {}
  local function first(count) return as_text("messages", table.move(messages, 1, count, 1, {}), line) end
  for i, message in ipairs(messages) do
    answers[#answers + 1], replies = is_answer(message) and i or nil, replies + (message.role == "assistant" and 1 or 0)
  end
  if #answers > 0 and #answers == replies and answers[1] > 1 then
    local masking = check.merge(options, { return_assistant_tokens_mask = true })
    local ok, ids, mask = pcall(tokenizer.apply_chat_template, tokenizer, first(#messages), masking)
    if ok then return { { ids = ids, mask = mask } } end
    if not tostring(ids):find("mask", 1, true) then error(ids, 0) end
  end
  for i, position in ipairs(answers) do
    sequences[i] = with_prompt(tokenizer, first(position - 1), first(position), options)
  end
  return sequences
end

local function with_end(tokenizer, text)
  local ids, last = tokenizer:encode(text), tokenizer.eos_token_id
  if last and ids[#ids] ~= last then ids[#ids + 1] = last end
  return ids
end

local function as_messages(value, key, role)
  return type(value) == "string" and { { role = role, content = value } } or check_messages(value, key)
end

local function of_completion(tokenizer, record, line, o)
  local prompt, completion = record.prompt, record.completion
  for _, key in ipairs { "prompt", "completion" } do
    local value = given(record[key])
    if type(value) ~= "string" and type(value) ~= "table" then
      error(("%s must be a text or a list of messages, not %s"):format(key, describe(record[key])), 0)
    end
  end
  if type(prompt) == "string" and type(completion) == "string" and (o.raw_prompts or not tokenizer.chat_template) then
    if not completion:find("%S") then return {} end
    return { after_prompt(with_end(tokenizer, prompt .. completion), tokenizer:encode(prompt)) }
  end
  prompt, completion = as_messages(prompt, "prompt", "user"), as_messages(completion, "completion", "assistant")
  local has_answer, start = false, as_text("prompt", prompt, line)
  for _, message in ipairs(completion) do
    has_answer = has_answer or is_answer(message)
  end
  local all = start:gsub("%]%s*$", ",") .. as_text("completion", completion, line):gsub("^%s*%[", "")
  return { has_answer and with_prompt(tokenizer, start, all, template_options(record, line)) or nil }
end

---None if the record has no answer. An error's message is to follow the record's place.
---@param tokenizer moe.Tokenizer
---@param record table
---@param line string The record as JSON.
---@param o { raw_prompts: boolean }
---@return moe.Sequence[]
return function(tokenizer, record, line, o)
  if given(record.messages) then return of_messages(tokenizer, record, line) end
  if given(record.completion) or given(record.prompt) and not given(record.text) then
    return of_completion(tokenizer, record, line, o)
  end
  if record.text == nil then
    local keys = check.describe(table.concat(check.sorted_keys(record), ", "))
    error(("a record needs `messages`, `prompt` and `completion`, or `text`, but this has %s"):format(keys), 0)
  end
  if type(record.text) ~= "string" then error(("text must be a text, not %s"):format(describe(record.text)), 0) end
  return { record.text:find("%S") and { ids = with_end(tokenizer, record.text), prompt = 0, is_text = true } or nil }
end
