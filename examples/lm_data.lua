-- The data of train_lm.lua: text files, folders of token shards and Megatron's files, as batches.
local moe = require "moe"
local runs = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "runs.lua")

local HELD_OUT_SHARE, MAX_TESTED_TOKENS, MIN_TOKENS, BLOCK_BYTES = 0.1, 16384, 20, 2 ^ 20

---@class LanguageData
---@field tokenizer moe.Tokenizer
---@field tests moe.Tensor[][] Each with rows of inputs, their labels, and perhaps their documents.
---@field num_tokens integer To learn from.
---@field length integer
---@field identity table The values by which a checkpoint knows this data.
---@field new_loader fun(batch_size: integer): table Its `next` gives tensors like those of a test.

local function fail(text, ...) error(text:format(...), 0) end

local function exists(path)
  local file = io.open(path)
  return file ~= nil and file:close()
end

local function is_tokenized(path)
  return exists(path .. "/.") or path:find("%.idx$") or exists(path:gsub("%.bin$", "") .. ".idx")
end

local function choose_tokenizer(args)
  local name = args.from or args.tokenizer
  for _, path in ipairs(args.text) do
    name = name or is_tokenized(path) and moe.data.Corpus(path).tokenizer_folder
  end
  for _, path in ipairs(name and {} or args.text) do
    if is_tokenized(path) then fail("%s does not name its tokenizer: give --tokenizer or --from", path) end
  end
  return name and moe.hf.tokenizer(name) or moe.hf.byte_tokenizer()
end

-- Every rank prepares a text: the first to come does the work, and the others wait for it.
local function open_corpus(args, number, tokenizer)
  local path = args.text[number]
  if is_tokenized(path) then
    if args.encoding then fail("--encoding is for a text file, and %s is tokenized already", path) end
    return moe.data.Corpus(path, { tokenizer = tokenizer })
  end
  local options = { tokenizer = tokenizer, format = "text", encoding = args.encoding, append_eos = false }
  options.overwrite = true
  if path:find("%.jsonl[.%w]*$") and moe.parallel.mesh().rank == 0 then
    io.stderr:write(path, " is read as plain text; `moe prepare` reads its records\n")
  end
  return moe.data.prepare_corpus(path, ("%s/tokens-of-text-%d"):format(args.out, number), options)
end

local function check_size(path, tokens)
  if tokens < MIN_TOKENS then fail("%s has %d tokens, and training needs at least %d", path, tokens, MIN_TOKENS) end
end

local function fail_other_data(path) fail("--resume: %s holds other text than the checkpoint was trained on", path) end

local function all_rows(corpus, length)
  length = math.min(length, corpus.num_tokens - 1)
  local options = { length = length, batch_size = math.floor((corpus.num_tokens - 1) / length), device = "cpu" }
  options.shuffle, options.shard = false, false
  return { moe.data.CorpusLoader(corpus, options):next() }
end

local function from_corpora(args, tokenizer, saved)
  local corpora, checksums, tests, tokens = {}, {}, {}, 0
  if saved and #saved.corpus_checksums ~= #args.text then
    fail("--resume: the checkpoint was trained on %d corpora, and not on %d", #saved.corpus_checksums, #args.text)
  end
  for i, path in ipairs(args.text) do
    local corpus = open_corpus(args, i, tokenizer)
    check_size(path, corpus.num_tokens)
    if saved and saved.corpus_checksums[i] ~= corpus.checksum then fail_other_data(path) end
    local rest, held_out = corpus:split(HELD_OUT_SHARE, math.max(2, math.floor(MAX_TESTED_TOKENS / #args.text)))
    corpora[i], checksums[i], tests[i] = rest, corpus.checksum, all_rows(held_out, args.length)
    tokens = tokens + rest.num_tokens
  end
  local length = #corpora == 1 and math.min(args.length, tokens - 1) or args.length
  local data = { tests = tests, num_tokens = tokens, length = length, identity = { corpus_checksums = checksums } }
  function data.new_loader(batch_size)
    return moe.data.CorpusLoader(corpora, { batch_size = batch_size, length = length, weights = args.weights })
  end
  return data
end

-- A checkpoint without `corpus_checksums` is of a run that held its text in memory, and goes on in that way.
local function from_memory(args, tokenizer, saved)
  if #args.text > 1 then fail("--resume: the checkpoint was trained on one text file") end
  local text, blocks, first = moe.data.read_text(args.text[1], { encoding = args.encoding }), {}, 1
  repeat
    local last = text:find("\n", first + BLOCK_BYTES, true) or #text
    local ids = tokenizer:encode(text:sub(first, last), { add_special_tokens = first == 1 })
    blocks[#blocks + 1], first = moe.tensor(ids, { dtype = "int32", device = "cpu" }), last + 1
  until first > #text
  local ids = moe.cat(blocks)
  check_size(args.text[1], #ids)
  local function rows_of(start, count)
    local length = math.min(args.length, count - 1)
    local used = math.floor((count - 1) / length) * length
    return { ids:narrow(1, start, used):view(-1, length), ids:narrow(1, start + 1, used):view(-1, length) }
  end
  local held = math.floor(HELD_OUT_SHARE * #ids)
  local train, test = rows_of(1, #ids - held), rows_of(#ids - held + 1, math.min(held, MAX_TESTED_TOKENS))
  local checksum = runs.checksum(train[1])
  if checksum ~= (saved.checksum or checksum) then fail_other_data(args.text[1]) end
  local data = { tests = { test }, num_tokens = train[1]:numel(), length = train[1]:size(2) }
  data.identity = { checksum = checksum }
  function data.new_loader(batch_size) return moe.data.Loader(train, { batch_size = batch_size, shuffle = true }) end
  return data
end

---@param args table The flags.
---@param saved? table The plain values of the checkpoint that is resumed.
---@return LanguageData
return function(args, saved)
  local tokenizer = choose_tokenizer(args)
  local data = (saved and not saved.corpus_checksums and from_memory or from_corpora)(args, tokenizer, saved)
  data.tokenizer = tokenizer
  return data
end
