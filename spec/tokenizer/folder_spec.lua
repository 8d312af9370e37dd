-- The files beside tokenizer.json. The expected values are those of AutoTokenizer in transformers 5.27;
-- spec/integration/tokenizer_differential_spec.lua compares many more.
local check = require "moe.util.check"
local checkpoints = require "spec.support.checkpoints"
local json = require "dkjson"
local moe = require "moe"
local support = require "spec.support"

local raises, read_file, write_file = support.raises, support.read_file, support.write_file

-- A bundle's host need not have the libraries.
local with_unicode = (pcall(require, "moe.unicode") or not io.open("BUNDLE")) and describe or pending

-- Added tokens start at 12.
local VOCAB = '{"a":0,"b":1,"Ġ":2,"▁":3,"1":4,"2":5,"12":6,"Ã":7,"©":8,"e":9,"Ì":10,"ģ":11}'
local BYTES = '{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true,"use_regex":true}'
local DIGITS = ('{"type":"Sequence","pretokenizers":[{"type":"Digits","individual_digits":true},%s]}'):format(BYTES)
local FIRST = '{"type":"Metaspace","replacement":"▁","prepend_scheme":"first","split":false}'
local END_WITH_B = '{"type":"TemplateProcessing","single":[{"Sequence":{"id":"A","type_id":0}},'
  .. '{"SpecialToken":{"id":"b","type_id":0}}],"pair":[],"special_tokens":{"b":{"id":"b","ids":[1],"tokens":["b"]}}}'

local function added(id, content, flags)
  local token = { id = id, content = content }
  for flag in ("lstrip rstrip single_word normalized special"):gmatch("%S+") do
    token[flag] = (flags or ""):find(flag) ~= nil
  end
  return token
end

local function definition(parts)
  local text = '{"version":"1.0","added_tokens":%s,"normalizer":%s,"pre_tokenizer":%s,"post_processor":%s,"decoder":%s,'
    .. '"model":{"type":"BPE","byte_fallback":true,"vocab":%s,"merges":[["1","2"]]}}'
  local tokens = json.encode(parts.added or { added(12, "<s>", "special") })
  return text:format(
    tokens,
    parts.normalizer or "null",
    parts.pre or DIGITS,
    parts.post or "null",
    parts.decoder or BYTES,
    VOCAB
  )
end

local NAMES = { settings = "tokenizer_config.json", map = "special_tokens_map.json", added_json = "added_tokens.json" }

local function write(folder, case)
  support.shell(("mkdir -p %s/additional_chat_templates"):format(support.quote(folder)))
  write_file(folder .. "/tokenizer.json", definition(case))
  if case.type then
    write_file(folder .. "/config.json", json.encode { model_type = case.type, tokenizer_class = case.config_class })
  end
  for key, name in pairs(NAMES) do
    if case[key] then write_file(folder .. "/" .. name, case[key]) end
  end
  for name, text in pairs(case.files or {}) do
    write_file(folder .. "/" .. name, text)
  end
  return folder
end

local function class(name, more) return ('{"tokenizer_class":"%s"%s}'):format(name, more and "," .. more or "") end

local GPT2, LLAMA = class("GPT2Tokenizer"), class("LlamaTokenizer")
local DECODER = '"added_tokens_decoder":{"40":{"content":"<y>"},"7":{"content":"<x>"}}'

-- A title, a text and its ids, and then the files.
local CASES = {
  { "no class follows tokenizer.json", "12", { 4, 5 }, type = "llama" },
  { "a class has its own pre-tokenizer", "12", { 6 }, type = "llama", settings = GPT2 },
  { "config.json may name the class", "12", { 6 }, type = "llama", config_class = "GPT2TokenizerFast" },
  { "a model type may register a class", "12", { 6 }, type = "olmoe" },
  { "a generic model type ignores the class", "12", { 4, 5 }, type = "mixtral", settings = GPT2 },
  { "qwen2 has its class whatever is named", "e\204\129", { 7, 8 }, type = "qwen2", settings = GPT2 },
  { "qwen3 takes the class that is named", "e\204\129", { 9, 10, 11 }, type = "qwen3", settings = GPT2 },
  { "LlamaTokenizer gives way to ByteLevel", "a", { 0 }, settings = LLAMA },
  { "LlamaTokenizer marks only the start", "a<s>a", { 3, 0, 12, 0 }, pre = FIRST, decoder = FIRST, settings = LLAMA },
  {
    "legacy marks each part",
    "a<s>a",
    { 3, 0, 12, 3, 0 },
    pre = FIRST,
    decoder = FIRST,
    settings = class("LlamaTokenizer", '"legacy":true'),
  },
  { "a class takes add_prefix_space", "a", { 2, 0 }, settings = class("GPT2Tokenizer", '"add_prefix_space":true') },
  { "GPTNeoXTokenizer drops the post-processor", "a", { 0 }, post = END_WITH_B, settings = class("GPTNeoXTokenizer") },
  { "add_eos_token changes nothing", "a", { 0, 1 }, post = END_WITH_B, settings = '{"add_eos_token":false}' },
  { "a class adds its default tokens", "<|padding|>", { 14 }, type = "olmoe" },
  {
    "null removes a default",
    "<|padding|>",
    { 13 },
    type = "olmoe",
    settings = '{"bos_token":null,"eos_token":null,"unk_token":null}',
  },
  {
    "added tokens are numbered in their order",
    "<x><y>a",
    { 12, 13, 0 },
    added = { added(30, "<x>"), added(20, "<y>"), added(9, "a") },
  },
  { "added_tokens_decoder adds tokens", "<s><x><y>", { 12, 13, 14 }, settings = "{" .. DECODER .. "}" },
  { "with a class it replaces them", "<x><y>", { 12, 13 }, settings = class("GPT2Tokenizer", DECODER) },
  { "it sets flags", "<s> a", { 12, 0 }, settings = '{"added_tokens_decoder":{"12":{"content":"<s>","rstrip":true}}}' },
  {
    "it hides the older files",
    "<x>aa",
    { 13, 0, 0 },
    settings = "{" .. DECODER .. "}",
    added_json = '{"aa":13}',
    map = '{"eos_token":"aa"}',
  },
  {
    "Qwen2Tokenizer resets flags",
    "<s> a",
    { 12, 2, 0 },
    added = { added(12, "<s>", "rstrip") },
    settings = class("Qwen2Tokenizer", '"eos_token":"<s>"'),
  },
  {
    "added_tokens.json's tokens stay normalized when named",
    "<T>",
    { 13 },
    normalizer = '{"type":"Lowercase"}',
    added_json = '{"<t>":13}',
    settings = '{"image_token":"<t>"}',
  },
  { "added_tokens.json adds tokens", "a<t>", { 0, 13 }, added_json = '{"<t>":50}' },
  {
    "special_tokens_map.json wins",
    "<m>aa",
    { 13, 0, 0 },
    settings = '{"eos_token":"aa"}',
    map = '{"eos_token":{"content":"<m>"}}',
  },
  {
    "standard tokens are numbered first, then other named ones, then the list",
    "<b><e><z><y><l>",
    { 13, 14, 15, 16, 17 },
    settings = '{"extra_special_tokens":["<l>"],"z_token":"<z>","y_token":"<y>","eos_token":"<e>","bos_token":"<b>"}',
  },
  {
    "split_special_tokens is the default",
    "ab",
    { 0, 1 },
    settings = '{"eos_token":"ab","split_special_tokens":true}',
  },
  {
    "a stripped start is not the first",
    " a",
    { 0 },
    pre = FIRST,
    normalizer = '{"type":"Strip","strip_left":true,"strip_right":true}',
  },
  { "stripped space holds no token", "a    b", { 0, 12, 1 }, added = { added(12, "  ", "lstrip rstrip") } },
}

with_unicode("a tokenizer's folder", function()
  local warn, warnings = check.warn, nil
  before_each(function()
    warnings = ""
    check.warn = function(message) warnings = warnings .. message .. "\n" end
  end)
  after_each(function() check.warn = warn end)

  local function model_of(family)
    local options = { model_type = family, vocab_size = 8, hidden_size = 4, intermediate_size = 4 }
    options.num_hidden_layers, options.num_attention_heads = 1, 1
    if family == "olmoe" then options.num_experts = 8 end
    return moe.models.Decoder(options)
  end

  for _, case in ipairs(CASES) do
    it(case[1] .. ", also once saved with any model", function()
      local folder = support.scratch_folder(finally)
      local tokenizer = moe.hf.tokenizer(write(folder .. "/in", case))
      assert.same(case[3], tokenizer:encode(case[2]))
      for _, family in ipairs { "llama", "mistral", "olmoe" } do
        moe.hf.save(folder .. "/out", model_of(family), { tokenizer = tokenizer })
        local again = moe.hf.tokenizer(folder .. "/out")
        assert.same({ case[3], tokenizer.vocab_size }, { again:encode(case[2]), again.vocab_size }, family)
      end
      assert.equal("", warnings)
    end)
  end

  it("gives way to the option split_special_tokens", function()
    local folder = write(support.scratch_folder(finally), { settings = '{"split_special_tokens":true}' })
    assert.same({ 12 }, moe.hf.tokenizer(folder):encode("<s>", { split_special_tokens = false }))
  end)

  it("is refused by the name of what is not supported", function()
    local folder = support.scratch_folder(finally)
    for settings, cause in pairs {
      ['{"fast_tokenizer_files":["tokenizer.4.0.json"]}'] = "fast_tokenizer_files is not supported",
      ['{"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output":true}'] = "corrupt_output is not",
      ['{"legacy":"no"}'] = "legacy must be true or false",
      ['{"eos_token":2}'] = "the text of eos_token must be a string",
      ['{"added_tokens_decoder":{"x":{}}}'] = "each key of added_tokens_decoder",
      ["[]"] = "is not a JSON object",
    } do
      raises({ "tokenizer_config.json", cause }, moe.hf.tokenizer, write(folder, { settings = settings }))
    end
  end)

  it("gets a warning for what is not known", function()
    local folder = support.scratch_folder(finally)
    for case, warning in pairs {
      [{ settings = '{"add_suffix_space":true}' }] = "tokenizer_config.json: the key 'add_suffix_space' is unknown",
      [{ settings = class("CodeLlamaTokenizer") }] = "the tokenizer_class 'CodeLlamaTokenizer' is not supported",
      [{ settings = '{"auto_map":{"AutoTokenizer":["mine.Mine",null]}}' }] = "the code that auto_map names is not run",
      [{ settings = "{}", type = "cohere" }] = "the model_type 'cohere' is unknown",
    } do
      os.remove(folder .. "/config.json")
      moe.hf.tokenizer(write(folder, case))
      assert.matches(warning, warnings, 1, true)
    end
  end)

  it("is saved with every file, and leaves none of the one before", function()
    local folder, model = support.scratch_folder(finally), model_of("llama")
    local out, tools = folder .. "/out", "additional_chat_templates/tool_use.jinja"
    local files =
      { ["chat_template.jinja"] = "a\r\n", [tools] = "b", ["tokenizer.model"] = "\0\255", ["mine.py"] = "c" }
    local first = { files = files, settings = '{"auto_map":["mine.Mine"]}', map = "{}", added_json = '{"<t>":13}\n' }
    moe.hf.save(out, model, { tokenizer = moe.hf.tokenizer(write(folder .. "/first", first)) })
    moe.hf.save(out, model)
    for name, text in pairs(check.merge(files, { ["added_tokens.json"] = first.added_json })) do
      assert.equal(text, read_file(out .. "/" .. name))
    end
    local second = write(folder .. "/second", { settings = '{"chat_template":"inline"}' })
    moe.hf.save(out, model, { tokenizer = moe.hf.tokenizer(second) })
    local left = support.shell(("cd %s && find . -type f | LC_ALL=C sort | xargs"):format(support.quote(out)))
    local kept = "./config.json ./generation_config.json ./mine.py ./model.safetensors ./tokenizer.json "
    assert.equal(kept .. "./tokenizer_config.json\n", left)
    assert.equal("inline", checkpoints.read_json(out .. "/tokenizer_config.json").chat_template)
  end)

  it("is refused if fix_mistral_regex would change it", function()
    local folder, extra = support.scratch_folder(finally), {}
    write(folder, { type = "mistral", settings = '{"fix_mistral_regex":true}' })
    assert.equal(13, moe.hf.tokenizer(folder).vocab_size)
    for id = 12, 100000 do
      extra[#extra + 1] = ('"t%d":%d,'):format(id, id)
    end
    write_file(folder .. "/tokenizer.json", (definition({}):gsub('"vocab":{', "%0" .. table.concat(extra))))
    raises("fix_mistral_regex is not supported", moe.hf.tokenizer, folder)
  end)

  it("gets a warning when a model saved into it changes its class", function()
    local folder = write(support.scratch_folder(finally), { type = "llama", settings = GPT2 })
    moe.hf.save(folder, model_of("olmoe"))
    assert.equal("", warnings)
    moe.hf.save(folder, model_of("mistral"))
    assert.matches("changes from GPT2Tokenizer to TokenizersBackend", warnings)
  end)

  it("warns when the saved model's type forces another class on it", function()
    local folder = support.scratch_folder(finally)
    moe.hf.save(folder, model_of("qwen2"), { tokenizer = moe.hf.byte_tokenizer() })
    assert.matches("ignore tokenizer_class and use Qwen2Tokenizer.*normalizer", warnings)
  end)
end)
