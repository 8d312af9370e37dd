-- Compares each .jinja file of a folder with transformers:  ./run spec/integration/chat_templates.lua FOLDER TOKENIZER
local check = require "moe.util.check"
local files = require "moe.formats.files"
local json = require "moe.formats.json"
local moe = require "moe"

local folder, tokenizer_name = ...
if not tokenizer_name then error("usage: chat_templates.lua FOLDER TOKENIZER", 0) end

-- Some templates print the time, so both sides stop their clocks.
local NOW = os.time()
rawset(os, "time", function() return NOW end)

local SYSTEM = [[{"role": "system", "content": "Be brief. {{ 1 + 1 }}"}]]
local USER = [[{"role": "user", "content": " Größe <b> & 'x' \"y\" 天気 😀\u00a0\n"}]]
local REPLY = [[{"role": "assistant", "content": "\n\nIt is 21 °C. "}]]
local THOUGHT = [[{"role": "assistant", "reasoning_content": "Let me see.", "content": "Yes."}]]
local INLINE = [[{"role": "assistant", "content": "<think>\nHm.\n</think>\n\nNo."}]]
local BLOCKS = [[{"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": " two"}]}]]
local CALL = [[{"role": "assistant", "content": "", "tool_calls": [{"id": "call12345", "type": "function", "function":
  {"name": "weather", "arguments": {"town": "Zürich", "days": 2, "scale": 1.0, "hours": [1, 2.5], "exact": true,
  "more": {"z": null, "a": "it's"}}}}]}]]
local TEXT_CALL = [[{"role": "assistant", "content": null, "tool_calls": [{"id": "call12345", "type": "function",
  "function": {"name": "weather", "arguments": "{\"town\": \"Bern\"}"}}]}]]
local RESULT = [[{"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": "{\"degrees\": 21}"}]]
local TOOLS = [=[[{"type": "function", "function": {"name": "weather", "description": "The town's <weather>.",
  "parameters": {"type": "object", "properties": {"town": {"type": "string", "description": "Such as \"Genève\""},
  "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "The unit"},
  "days": {"type": "integer", "description": "How many", "minimum": 1, "maximum": 9223372036854775807},
  "hours": {"type": "array", "items": {"type": "number"}, "description": "When", "nullable": true},
  "more": {"type": "object", "description": "Others", "properties": {"z": {"type": "boolean", "description": "Z"}}}},
  "required": ["town"]}}}, {"type": "function", "function": {"name": "now", "description": "The time.",
  "parameters": {"type": "object", "properties": {}, "required": []}}}]]=]
local DOCUMENTS = [=[[{"title": "Alps", "text": "They are high.", "doc_id": 1}]]=]

local PROMPT = { add_generation_prompt = true }
local CONVERSATIONS = {
  { USER, options = PROMPT },
  { SYSTEM, USER, REPLY, USER, options = PROMPT, masks = true },
  { USER, THOUGHT, USER, INLINE, USER, THOUGHT, masks = true },
  { USER, options = { add_generation_prompt = true, enable_thinking = false, reasoning_effort = "low" } },
  { SYSTEM, USER, options = { add_generation_prompt = true, enable_thinking = true, thinking = true } },
  { BLOCKS, REPLY },
  { USER, REPLY, options = { continue_final_message = true } },
  { USER, options = PROMPT, documents = DOCUMENTS },
  { SYSTEM, USER, CALL, RESULT, REPLY, USER, options = PROMPT, masks = true },
  { USER, TEXT_CALL, RESULT, options = PROMPT },
}

local cases = {}
for _, path in ipairs(files.below(folder)) do
  local template = path:find("%.jinja$") and files.read(path)
  for i, chat in ipairs(template and CONVERSATIONS or {}) do
    local case = { path = path, number = i, template = template, messages = "[" .. table.concat(chat, ",") .. "]" }
    case.options, case.documents = chat.options or {}, chat.documents
    case.masks = chat.masks and template:find("endgeneration", 1, true) ~= nil or false
    table.insert(cases, case)
    table.insert(cases, check.merge(case, { tools = TOOLS }))
  end
end
if #cases == 0 then error(folder .. " has no .jinja file", 0) end

local function peer_results()
  local function quote(text) return "'" .. text:gsub("'", [['\'']]) .. "'" end
  local input, output = os.tmpname(), os.tmpname()
  local file = assert(io.open(input, "wb"))
  assert(file:write(json.encode(cases)))
  file:close()
  local command = '"$(tools/find-pytorch cpu | tail -n 1)" spec/integration/chat_templates_peer.py %s %d %s %s'
  os.execute(command:format(quote(tokenizer_name), NOW, quote(input), quote(output)))
  local results = json.decode(files.read(output))
  os.remove(input)
  os.remove(output)
  return results or error("transformers gave no results", 0)
end

local tokenizer = moe.hf.tokenizer(tokenizer_name)

local function apply(case, options)
  options = check.merge(
    case.options,
    options,
    { chat_template = case.template, tools = case.tools, documents = case.documents }
  )
  return pcall(tokenizer.apply_chat_template, tokenizer, case.messages, options)
end

local function outcome(case, want)
  local ok, text = apply(case, { tokenize = false })
  if not ok and want.error and text:find("apply_chat_template: ", 1, true) then return "refused by both" end
  if not ok or want.error then return "different", ok and "only transformers refuses: " .. want.error or text end
  if text ~= want.text then
    local at = 1
    while text:byte(at) == want.text:byte(at) do
      at = at + 1
    end
    return "different", ("at byte %d, %q and not %q"):format(at, text:sub(at, at + 40), want.text:sub(at, at + 40))
  end
  if not case.masks then return "same text" end
  local is_masked, ids, mask = apply(case, { return_assistant_tokens_mask = true })
  if is_masked and json.encode { ids, mask } == json.encode { want.ids, want.mask } then
    return "same text, ids and mask"
  end
  return "different", is_masked and "the ids or the mask" or ids
end

local counts, has_rendered = {}, {}
for i, want in ipairs(peer_results()) do
  local case = cases[i]
  local verdict, detail = outcome(case, want)
  counts[verdict], has_rendered[case.path] =
    (counts[verdict] or 0) + 1, has_rendered[case.path] or verdict:find("^same") ~= nil
  if detail then
    print(("%s, conversation %d%s: %s"):format(case.path, case.number, case.tools and " with tools" or "", detail))
  end
end
for _, path in ipairs(check.sorted_keys(has_rendered)) do
  if not has_rendered[path] then print(path .. " renders no conversation") end
end
print(("%d templates"):format(#check.sorted_keys(has_rendered)))
for _, verdict in ipairs(check.sorted_keys(counts)) do
  print(("%6d %s"):format(counts[verdict], verdict))
end
os.exit(counts.different and 1 or 0)
