-- The options of `apply_chat_template`. As in transformers, any other key is a variable for the template.
local check = require "moe.util.check"
local schemas = require "moe.util.schemas"

local OWNER = "apply_chat_template"

local OPTIONS = {
  add_generation_prompt = { "boolean", false },
  continue_final_message = { "any", false },
  tokenize = { "boolean", true },
  tools = { "any" },
  documents = { "any" },
  chat_template = { "string" },
  return_assistant_tokens_mask = { "boolean", false },
}
schemas.register(OPTIONS, "Tokenizer:apply_chat_template")

-- The other options of transformers, which are refused unless false.
local UNSUPPORTED = check.set [[max_length padding return_dict return_tensors sanitize_control_tokens tokenizer_kwargs
  truncation]]

---@param given? table
---@param sanitizes boolean Whether tokenizer_config.json sets `sanitize_control_tokens`.
---@return table options
---@return table<string, any> variables
return function(given, sanitizes)
  if given == nil then given = {} end
  check.value(OWNER, "the options", "table", given)
  local known, variables = {}, {}
  for key, value in pairs(given) do
    if key == "messages" or UNSUPPORTED[key] and value then
      check.fail("%s: the option %s is not supported", OWNER, key)
    end
    local place = OPTIONS[check.value(OWNER, "each option's name", "string", key)] and known or variables
    if not UNSUPPORTED[key] then place[key] = value end
  end
  local o = check.options(OWNER, OPTIONS, known)
  if type(o.continue_final_message) ~= "string" then
    check.value(OWNER, "continue_final_message", "boolean", o.continue_final_message)
  end
  for _, other in ipairs { "add_generation_prompt", "return_assistant_tokens_mask" } do
    if o.continue_final_message and o[other] then check.fail("%s: continue_final_message excludes %s", OWNER, other) end
  end
  if o.return_assistant_tokens_mask and not o.tokenize then
    check.fail("%s: return_assistant_tokens_mask needs tokenize", OWNER)
  end
  if sanitizes and o.tokenize and given.sanitize_control_tokens == nil then
    check.fail("%s: the tokenizer's sanitize_control_tokens is not supported; give that option as false", OWNER)
  end
  return o, variables
end
