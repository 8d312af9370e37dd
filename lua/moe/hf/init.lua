-- Models and tokenizers in the formats of Hugging Face. docs/pretrained.md describes them.
local check = require "moe.util.check"
local saving = require "moe.hf.save"
local sources = require "moe.hf.sources"
local tokenizers = require "moe.hf.tokenizers"

local hf = { load = require "moe.hf.load", save = saving.save, check_savable = saving.check_savable }

---The tokenizer of a folder or of a model on the hub, as transformers' AutoTokenizer reads it.
---@param name string
---@param options? moe.hf.HubOptions
---@return moe.Tokenizer
function hf.tokenizer(name, options)
  return tokenizers.load(sources.open("hf.tokenizer", name, check.options("hf.tokenizer", sources.OPTIONS, options)))
end

---A tokenizer whose ids are the 256 bytes, for training from nothing.
---@return moe.Tokenizer
function hf.byte_tokenizer() return tokenizers.of_bytes() end

return hf
