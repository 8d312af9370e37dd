local check = require "moe.util.check"
local json = require "moe.formats.json"
local moe = require "moe"
local support = require "spec.support"
local tokenizers = require "moe.hf.tokenizers"

local raises = support.raises

-- A bundle's host need not have the libraries.
local with_unicode = (pcall(require, "moe.unicode") or not io.open("BUNDLE")) and describe or pending

local TURNS = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
  .. "{{ 'a:' if add_generation_prompt }}"
local CHAT = { { role = "user", content = "é" }, { role = "assistant", content = "ü " } }

-- The 256 bytes, then <s> and </s>.
local function tokenizer_with(finally, settings, files)
  local folder = support.scratch_folder(finally)
  settings =
    check.merge({ tokenizer_class = "PreTrainedTokenizerFast", bos_token = "<s>", eos_token = "</s>" }, settings)
  files = check.merge(moe.hf.byte_tokenizer().files, { ["tokenizer_config.json"] = json.encode(settings) }, files)
  support.shell("mkdir " .. support.quote(folder .. "/additional_chat_templates"))
  for name, content in pairs(files) do
    support.write_file(folder .. "/" .. name, content)
  end
  return moe.hf.tokenizer(folder)
end

local function apply(template, options, messages)
  options = check.merge({ chat_template = template, tokenize = false }, options)
  return moe.hf.byte_tokenizer():apply_chat_template(messages or CHAT, options)
end

with_unicode("apply_chat_template", function()
  it("gives ids, or the text", function()
    local tokenizer = tokenizer_with(finally, { chat_template = TURNS })
    assert.same({ 117, 58, 195, 169, 257 }, tokenizer:apply_chat_template { CHAT[1] })
    local options = { add_generation_prompt = true, tokenize = false }
    assert.equal("u:é</s>a:", tokenizer:apply_chat_template({ CHAT[1] }, options))
  end)

  it("chooses among named templates", function()
    local named = { { name = "default", template = "D" }, { name = "tool_use", template = "T{{ tools|length }}" } }
    local tokenizer = tokenizer_with(finally, { chat_template = named })
    assert.same({ 68 }, tokenizer:apply_chat_template(CHAT))
    assert.same({ 84, 48 }, tokenizer:apply_chat_template(CHAT, { tools = {} }))
    assert.same({ 68 }, tokenizer:apply_chat_template(CHAT, { tools = {}, chat_template = "default" }))
    raises({ "'rag'", "default, tool_use" }, tokenizer.apply_chat_template, tokenizer, CHAT, { chat_template = "rag" })
    raises({ "has no chat template" }, apply)
  end)

  it("prefers files to the setting, and saves a template that was set", function()
    local files = { ["chat_template.jinja"] = "F", ["additional_chat_templates/rag.jinja"] = "R" }
    local tokenizer = tokenizer_with(finally, { chat_template = "S" }, files)
    assert.same({ default = "F", rag = "R" }, tokenizer.chat_template)
    tokenizer.chat_template = "N"
    local saved = tokenizers.files_beside(tokenizer, { model_type = "mixtral" })
    assert.equal("N", saved["chat_template.jinja"])
    assert.is_nil(saved["additional_chat_templates/rag.jinja"])
  end)

  it("passes documents and other variables, and warns of one that is never read", function()
    local warn = stub(check, "warn")
    finally(function() warn:revert() end)
    local options = { documents = { { title = "T" } }, think = false }
    assert.equal("T False None", apply("{{ documents[0].title }} {{ think }} {{ tools }}", options))
    assert.stub(warn).was_not_called()
    apply(TURNS, { add_generation_promt = true })
    assert.matches("never reads 'add_generation_promt'", warn.calls[1].vals[1])
  end)

  it("orders the keys of a table by rule, and those of JSON text as written", function()
    local function written(tools) return apply("{{ tools[0]|tojson }}", { tools = tools }) end
    local tool = { z = 1, a = 0.5, parameters = { required = {}, properties = {} }, name = "f" }
    assert.equal('{"name": "f", "parameters": {"properties": {}, "required": []}, "a": 0.5, "z": 1}', written { tool })
    local text = '{"z": 1.0, "name": null, "a": {}, "b": 9223372036854775807, "c": "\\"\\\\"}'
    assert.equal(text, written { text })
    assert.equal(text, written("[" .. text .. "]"))
    local ordered = setmetatable({ name = 1, z = json.object {} }, { __jsonorder = { "z" } })
    assert.equal('{"z": {}, "name": 1}', written { ordered })
  end)

  it("drops a message's nulls, and gives its reasoning under both names", function()
    local message = '{"role": "assistant", "content": null, "reasoning": "r"}'
    assert.equal("thinking role reasoning reasoning_content", apply("{{ messages[0]|join(' ') }}", {}, { message }))
  end)

  it("continues the last message", function()
    local options = { continue_final_message = true }
    assert.equal("ü ", apply("{{ messages[-1].content }}.", options))
    assert.equal("ü", apply("{{ messages[-1].content|trim }}.", options))
    assert.equal("ü ", CHAT[2].content)
    local messages = { { role = "assistant", content = { { text = "a" }, { text = "b" } }, thinking = "t" } }
    assert.equal("ab", apply("{{ messages[0].content|join('', 'text') }}.", options, messages))
    assert.equal("t", apply("{{ messages[0].reasoning_content }}.", { continue_final_message = "thinking" }, messages))
    raises({ "leaves out or changes the last message" }, apply, "{{ messages[0].content }}", options)
  end)

  it("masks the assistant's tokens", function()
    local tokenizer = tokenizer_with(finally, { chat_template = TURNS })
    local function mask(template)
      local options = { chat_template = template, return_assistant_tokens_mask = true }
      return table.concat((select(2, tokenizer:apply_chat_template({ CHAT[1], CHAT[2], CHAT[1] }, options))))
    end
    assert.equal("00000" .. "001111" .. "00000", mask())
    assert.equal("0011001", mask("é{% generation %}ü{% endgeneration %}é{% generation %}</s>{% endgeneration %}"))
    raises({ "rewrites earlier turns" }, mask, "{{ messages[-1].content }}")
    raises({ "in a macro" }, mask, "{% macro f() %}{% generation %}a{% endgeneration %}{% endmacro %}{{ f() }}")
  end)

  it("masks the right tokens when the normalizer changes the text's length", function()
    local definition = moe.hf.byte_tokenizer().files["tokenizer.json"]:gsub("{", '{"normalizer": {"type": "NFC"},', 1)
    local tokenizer = tokenizer_with(finally, {}, { ["tokenizer.json"] = definition })
    local options =
      { chat_template = "e\u{301}{% generation %}a{% endgeneration %}b", return_assistant_tokens_mask = true }
    assert.same({ { 195, 169, 97, 98 }, { 0, 0, 1, 0 } }, { tokenizer:apply_chat_template(CHAT, options) })
    options.chat_template = "{% for i in range(9000) %}{% generation %}e\u{301}{% endgeneration %}{% endfor %}"
    raises({ "9000 replies", "limit" }, tokenizer.apply_chat_template, tokenizer, CHAT, options)
  end)

  it("reads JSON text as forgivingly as any JSON file", function()
    local tools = '\u{FEFF}// ]\n[{"a": /* " */ [True, NULL, 1E2, "//",],}]'
    assert.equal('[{"a": [true, null, 100.0, "//"]}]', apply("{{ tools | tojson }}", { tools = tools }))
  end)

  it("refuses what it cannot honour", function()
    local cycle = {}
    cycle.cycle = cycle
    raises({ "the option truncation is not supported" }, apply, TURNS, { truncation = true })
    raises({ "excludes" }, apply, TURNS, { continue_final_message = true, add_generation_prompt = true })
    raises({ "needs tokenize" }, apply, TURNS, { return_assistant_tokens_mask = true })
    raises({ "tools", "not a function" }, apply, TURNS, { tools = { print } })
    raises({ "tools", "not JSON" }, apply, TURNS, { tools = "[{" })
    raises({ "tools", "a number ends too early" }, apply, TURNS, { tools = '[{"a": 1e}]' })
    raises({ "the messages", "there are none" }, apply, TURNS, {}, {})
    raises({ "the messages", "expected a list" }, apply, TURNS, {}, CHAT[1])
    raises({ "the messages", "item 1" }, apply, TURNS, {}, { CHAT })
    raises({ "the messages", "levels" }, apply, TURNS, {}, { cycle })
    local tokenizer = tokenizer_with(finally, { chat_template = TURNS, sanitize_control_tokens = true })
    raises({ "sanitize_control_tokens" }, tokenizer.apply_chat_template, tokenizer, CHAT)
    assert.equal(5, #tokenizer:apply_chat_template({ CHAT[1] }, { sanitize_control_tokens = false }))
  end)
end)

with_unicode("a tokenizer", function()
  it("knows its special tokens", function()
    local tokenizer = tokenizer_with(finally, { image_token = "<i>" })
    assert.same({ bos_token = "<s>", eos_token = "</s>", image_token = "<i>" }, tokenizer.special_tokens_map)
    assert.same(
      { 256, 257, 258 },
      { tokenizer.bos_token_id, tokenizer.eos_token_id, rawget(tokenizer, "image_token_id") }
    )
    assert.same({ 256, 257, 258 }, tokenizer.all_special_ids)
    assert.is_nil(tokenizer.pad_token_id)
  end)

  it("pads a batch on its own side, or the one given", function()
    local tokenizer = tokenizer_with(finally, { pad_token = "</s>", padding_side = "left" })
    local ids, mask = tokenizer:encode_batch { "a</s>", "c" }
    assert.same({ { 97, 257 }, { 257, 99 } }, ids:totable())
    assert.same({ { true, true }, { false, true } }, mask:totable())
    local options = { padding_side = "right", pad_token_id = -100, pad_to_multiple_of = 3 }
    assert.same({ { 0, 2, -100 }, { -100, -100, -100 } }, tokenizer:pad({ { 0, 2 }, {} }, options):totable())
    assert.same({ 1, 3 }, tokenizer:encode_batch({ "<s>" }, { split_special_tokens = true }):shape())
  end)

  it("needs a pad token only to pad", function()
    local tokenizer = moe.hf.byte_tokenizer()
    assert.same({ { 97 }, { 98 } }, tokenizer:encode_batch({ "a", "b" }):totable())
    raises({ "encode_batch", "pad_token_id" }, tokenizer.encode_batch, tokenizer, { "a", "bc" })
    raises({ "the batch is empty" }, tokenizer.pad, tokenizer, {})
  end)
end)
