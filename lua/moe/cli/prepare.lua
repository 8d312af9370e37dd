-- The command `prepare`, which turns text into token shards.
local argparse = require "argparse"

local MEGABYTE = 1e6

local function count(text)
  local number = tonumber(text)
  if number and number >= 1 and number % 1 == 0 then return number end
  return nil, ("'%s' is not a whole number of at least 1"):format(text)
end

---@return table
local function parse(words)
  local about = "Tokenizes text or JSON Lines into shards for training. Run it again to go on after a stop."
  local parser = argparse("moe prepare", about)
  parser:argument("input", "Files, plain or in gzip, zstd, xz or bzip2; or folders of them."):args("+")
  parser:option("--out", "The folder for the shards."):count(1):argname("<dir>")
  parser:option("--tokenizer", "A model's folder, or its name on the hub. (default: the 256 bytes)"):argname("<model>")
  parser:option("--format", "Of all inputs. (default: jsonl for .json, .jsonl and .ndjson)"):choices { "text", "jsonl" }
  parser:option("--text-key", "Where a record of JSON Lines has its text. (default: text)"):argname("<key>")
  parser:option("--document", "What is one in a text file. (default: file)"):choices { "file", "paragraph", "line" }
  parser:option("--encoding", "Of the inputs, if not UTF-8, UTF-16, UTF-32 or Windows-1252."):argname("<name>")
  parser:flag("--no-eos", "Do not end each document with the tokenizer's eos_token.")
  parser:flag("--split-special-tokens", "Take the spelling of a special token for text like any other.")
  parser:flag("--skip-bad-records", "Report a malformed record and go on.")
  parser:option("--shard-tokens", "The tokens in each shard. (default: 67108864)", nil, count):argname("<n>")
  parser:option("--workers", "The processes that tokenize. (default: the cores)", nil, count):argname("<n>")
  parser:flag("--overwrite", "Start afresh, unless --out has this very corpus, finished.")
  return parser:parse(words)
end

-- Messages name the options of `prepare_corpus`.
local function with_flags(message)
  message = tostring(message):gsub("prepare_corpus: ", ""):gsub("`overwrite`", "--overwrite")
  message = message:gsub("give the format, 'jsonl' or 'text'", "give --format jsonl or --format text")
  if message:find("interrupted!$") then return "interrupted; the same command goes on" end
  return (message:gsub("text_key names another", "--text-key names another"))
end

---@param moe moe
---@param words string[]
---@return boolean
return function(moe, words)
  local o = parse(words)
  local inputs, out, progress, counted = o.input, o.out, nil, 0
  local name = o.tokenizer --[[@as string?]]
  o.tokenizer = name and moe.hf.tokenizer(name) or moe.hf.byte_tokenizer()
  if o.no_eos then o.append_eos = false end
  o.input, o.out, o.no_eos = nil, nil, nil
  function o.on_progress(bytes, total, tokens)
    local done = math.floor(bytes / MEGABYTE)
    if progress then progress:update(bytes == total and math.ceil(total / MEGABYTE) or done, tokens - counted) end
    local options = { total = math.ceil(total / MEGABYTE), done = done, unit = "tokens", label = "MB" }
    progress, counted = progress or moe.Progress(options), tokens
  end
  local is_done, corpus = pcall(moe.data.prepare_corpus, inputs, out, o)
  if progress then progress:finish() end
  if not is_done then error(with_flags(corpus), 0) end
  print(("%s has %.0f tokens in %.0f documents"):format(out, corpus.num_tokens, corpus.num_documents))
  return true
end
