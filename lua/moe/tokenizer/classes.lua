-- The tokenizer classes of transformers 5, and which of them AutoTokenizer picks. The generic class reads
-- tokenizer.json as it stands. Any other keeps its vocabulary, merges and post-processor, and has its own other stages.
local check = require "moe.util.check"

local classes = {}

classes.GENERIC = "TokenizersBackend"

---@class moe.TokenizerClass
---@field tokens table<string, string> The default special tokens.
---@field parts fun(settings: table, tokens: table): table The parts of tokenizer.json that it replaces.
---@field pads_left? boolean
---@field resets_special_tokens? boolean Whether named special tokens lose flags such as `lstrip`.

local END, MARK, NFC = "<|endoftext|>", "▁", { type = "NFC" }

local function byte_level(add_prefix_space, use_regex)
  return { type = "ByteLevel", add_prefix_space = add_prefix_space == true, trim_offsets = true, use_regex = use_regex }
end

local function replace(from, to) return { type = "Replace", pattern = { String = from }, content = to } end
local function split(pattern, behavior)
  return { type = "Split", pattern = pattern, behavior = behavior, invert = false }
end

local function gpt2_parts(settings)
  return { model = {}, pre_tokenizer = byte_level(settings.add_prefix_space, true), decoder = byte_level(true, true) }
end

local function neox_parts(settings)
  return check.merge(gpt2_parts(settings), { normalizer = NFC, post_processor = false })
end

local QWEN_WORDS = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*]]
  .. [[|\s*[\r\n]+|\s+(?!\S)|\s+]]

-- `letter` matches one letter, and `letters` lists the same within a character class.
local function qwen(letter, letters)
  local words = QWEN_WORDS:format(letter, letters)
  return function(settings)
    local steps = { split({ Regex = words }, "Isolated"), byte_level(settings.add_prefix_space, false) }
    local pre_tokenizer = { type = "Sequence", pretokenizers = steps }
    return { model = {}, normalizer = NFC, pre_tokenizer = pre_tokenizer, decoder = byte_level(true, true) }
  end
end

local function sentencepiece_decoder(strips_space)
  local steps = { replace(MARK, " "), { type = "ByteFallback" }, { type = "Fuse" } }
  if strips_space then steps[4] = { type = "Strip", content = " ", start = 1, stop = 0 } end
  return { type = "Sequence", decoders = steps }
end

local QWEN_TOKENS = { unk_token = END, eos_token = END, pad_token = END }

---@type table<string, moe.TokenizerClass>
classes.BY_NAME = {
  GPT2Tokenizer = { tokens = { unk_token = END, bos_token = END, eos_token = END }, parts = gpt2_parts },
  GPTNeoXTokenizer = {
    tokens = { unk_token = END, bos_token = END, eos_token = END, pad_token = "<|padding|>" },
    parts = neox_parts,
  },
  Qwen2Tokenizer = { tokens = QWEN_TOKENS, parts = qwen([[\p{L}]], [[\p{L}]]), resets_special_tokens = true },
  Qwen3_5Tokenizer = { tokens = QWEN_TOKENS, parts = qwen([=[[\p{L}\p{M}]]=], [[\p{L}\p{M}]]) },
  LlamaTokenizer = {
    pads_left = true,
    tokens = { unk_token = "<unk>", bos_token = "<s>", eos_token = "</s>" },
    parts = function(settings)
      local has_prefix = settings.add_prefix_space ~= false
      local scheme = not has_prefix and "never" or settings.legacy and "always" or "first"
      return {
        model = { fuse_unk = true, byte_fallback = true },
        pre_tokenizer = { type = "Metaspace", replacement = MARK, prepend_scheme = scheme, split = false },
        decoder = sentencepiece_decoder(has_prefix),
      }
    end,
  },
  GemmaTokenizer = {
    pads_left = true,
    tokens = {
      unk_token = "<unk>",
      bos_token = "<bos>",
      eos_token = "<eos>",
      pad_token = "<pad>",
      mask_token = "<mask>",
    },
    parts = function(_, tokens)
      return {
        model = { fuse_unk = true, byte_fallback = true, unk_token = tokens.unk_token and tokens.unk_token.content },
        normalizer = replace(" ", MARK),
        pre_tokenizer = split({ String = " " }, "MergedWithPrevious"),
        decoder = sentencepiece_decoder(false),
      }
    end,
  },
}

local function index(words_by_value)
  local value_of = {}
  for value, words in pairs(words_by_value) do
    for word in words:gmatch("%S+") do
      value_of[word] = value
    end
  end
  return value_of
end

-- The class that transformers registers for each type of model. "none" lists the types that are known to have none.
local REGISTERED = index {
  [classes.GENERIC] = [[beam ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite gpt_bigcode granite
    granitemoe granitemoehybrid granitemoeshared hyperclovax internlm2 internlm3 iquestcoder jamba kimi_linear
    mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral mixtral nemotron olmo2 olmo3 olmo_hybrid persimmon
    phi3 phimoe stablelm]],
  GPT2Tokenizer = "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2",
  GPTNeoXTokenizer = "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
  Qwen2Tokenizer = "qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe",
  Qwen3_5Tokenizer = "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text",
  GemmaTokenizer = "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma",
  none = [[afmoe apertus arcee bamba bitnet bloom cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 exaone4
    exaone_moe falcon falcon_h1 gemma4 gemma4_text glm_moe_dsa gpt_oss helium hunyuan_v1_dense hunyuan_v1_moe hy_v3
    jetmoe lfm2 lfm2_moe llama llama4 llama4_text longcat_flash mellum minicpm5_moe minimax nemotron_h seed_oss smollm3
    solar_open vit]],
}

-- Types whose registered class wins over the one that a folder names.
local OVERRIDES_FOLDER = index {
  [true] = [[ernie4_5 ernie4_5_moe hyperclovax internlm2 internlm3 iquestcoder jamba minicpm3 minimax_m2 nemotron phi3
    phimoe qwen2 qwen3_5 qwen3_5_moe qwen3_5_moe_text]],
}

local GENERIC_NAMES = index { [true] = "TokenizersBackend PreTrainedTokenizer PythonBackend BloomTokenizer" }

-- The starts of the names on the hub that always get the generic class.
local GENERIC_MODELS = {
  "deepseek-ai/deepseek-r1-distill-llama-",
  "deepseek-ai/deepseek-coder-",
  "allenai/dolma2-tokenizer",
  "stepfun-ai/step-3.7-",
}

local function is_generic_model(name)
  for _, start in ipairs(GENERIC_MODELS) do
    if name:lower():sub(1, #start) == start then return true end
  end
  return false
end

local function declared_class(settings, config)
  local name = settings.tokenizer_class or config.tokenizer_class
  if not name then return nil end
  name = check.value("the tokenizer", "tokenizer_class", "string", name):gsub("Fast$", "")
  return GENERIC_NAMES[name] and classes.GENERIC or name
end

---The references to the Python code that comes with a tokenizer, if it has any.
---@param settings table The content of tokenizer_config.json.
---@return table?
function classes.remote_code(settings)
  local map = settings.auto_map
  if type(map) ~= "table" then return nil end
  if type(map.AutoTokenizer) == "table" then return map.AutoTokenizer end
  return (map[1] or map[2]) and map or nil
end

---Whether `choose` knows the class that transformers registers for a type of model.
---@param model_type any
---@return boolean
function classes.knows(model_type) return REGISTERED[model_type] ~= nil end

---The class that AutoTokenizer picks when it may not run remote code.
---@param settings table The content of tokenizer_config.json.
---@param config table The content of config.json.
---@param name string The folder, or the name on the hub.
---@param text string The text of tokenizer.json.
---@return string
function classes.choose(settings, config, name, text)
  local declared, registered = declared_class(settings, config), REGISTERED[config.model_type or false]
  if registered == "none" then registered = nil end
  if classes.remote_code(settings) then return declared or registered or classes.GENERIC end
  if is_generic_model(name) then return classes.GENERIC end
  if registered and (not declared or OVERRIDES_FOLDER[config.model_type]) then return registered end
  if registered == classes.GENERIC or (declared == "LlamaTokenizer" and text:find('"ByteLevel"', 1, true)) then
    return classes.GENERIC
  end
  return declared or classes.GENERIC
end

return classes
