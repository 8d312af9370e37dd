-- A conversation through a chat template. This loads on first use, and the template language with it.
local chat_templates = require "moe.tokenizer.chat_templates"
local check = require "moe.util.check"
local conversation = require "moe.tokenizer.conversation"
local import = require "moe.jinja.import"
local jinja = require "moe.jinja"
local token_mask = require "moe.tokenizer.token_mask"
local values = require "moe.jinja.values"

local OWNER, TEMPLATE = "apply_chat_template: ", "apply_chat_template: the chat template"

local last_source, last_template

local function parse(source)
  if source ~= last_source then
    last_template, last_source = jinja.parse(TEMPLATE, source), source
  end
  return last_template
end

local function variables_of(template, o, special_tokens, extras)
  local variables = check.merge(special_tokens, { add_generation_prompt = o.add_generation_prompt })
  for _, name in ipairs { "tools", "documents" } do
    variables[name] = o[name] and jinja.run(OWNER .. name, conversation.objects, o[name]) or values.NONE
  end
  for name, value in pairs(extras) do
    variables[name] = jinja.run(OWNER .. name, import, value)
  end
  for _, name in ipairs(check.sorted_keys(check.merge(extras, { tools = o.tools, documents = o.documents }))) do
    if not template.names[name] then
      check.warn(("%s never reads %s, which so has no effect"):format(TEMPLATE, check.describe(name)))
    end
  end
  return variables
end

-- Without `generation` blocks, a reply is what its message adds to the prompt that asks for it.
local function spans_of_replies(template, variables, text)
  local function length(count, add_generation_prompt)
    local messages = table.move(variables.messages, 1, count, 1, { kind = "list" })
    local changes = { messages = messages, add_generation_prompt = add_generation_prompt }
    local start = jinja.render(TEMPLATE, template, check.merge(variables, changes))
    if text:sub(1, #start) ~= start then
      local cause = "%s rewrites earlier turns, so a mask needs {%% generation %%} blocks around the replies"
      check.fail(cause, TEMPLATE)
    end
    return #start
  end
  local spans = {}
  for i, message in ipairs(variables.messages) do
    if message.map.role == "assistant" then spans[#spans + 1] = { length(i - 1, true), length(i, false) } end
  end
  return spans
end

---@param tokenizer moe.Tokenizer
---@param messages table|string
---@param o table The options, checked.
---@param extras table<string, any> The other variables.
---@return integer[]|string
---@return integer[]? mask
return function(tokenizer, messages, o, extras)
  local template = parse(chat_templates.choose(tokenizer.chat_template, o.chat_template, o.tools ~= nil))
  local variables = variables_of(template, o, tokenizer.special_tokens_map, extras)
  variables.messages = jinja.run(OWNER .. "the messages", conversation.messages, messages)

  local field, origin =
    o.continue_final_message == true and "content" or o.continue_final_message, OWNER .. "continue_final_message"
  local continued = field and jinja.run(origin, conversation.mark_end, variables.messages, field)
  local text, spans = jinja.render(TEMPLATE, template, variables)
  if continued then text = jinja.run(origin, conversation.cut_at_mark, text, continued) end
  if not o.tokenize then return text end

  local ids = tokenizer:encode(text, { add_special_tokens = false })
  if not o.return_assistant_tokens_mask then return ids end
  if spans.is_incomplete then
    check.fail("%s has a generation block in a macro or a block, which gives no mask", TEMPLATE)
  end
  return ids,
    token_mask(tokenizer, text, ids, template.marks_generation and spans or spans_of_replies(template, variables, text))
end
