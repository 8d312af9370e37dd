-- From text or JSON Lines to token shards. This process reads and writes, and its workers parse and tokenize.
local Encoder = require "moe.data.prepare.encoder"
local Writer = require "moe.data.prepare.writer"
local check = require "moe.util.check"
local core = require "moe.core"
local corpora = require "moe.data.corpus"
local folders = require "moe.data.prepare.folder"
local jobs = require "moe.data.prepare.jobs"
local list_inputs = require "moe.data.prepare.inputs"
local run_in_workers = require "moe.data.prepare.workers"
local schemas = require "moe.util.schemas"

local OWNER, MAX_WORKERS, MAX_SHARD_TOKENS = "prepare_corpus", 1024, 2 ^ 40

-- The garbage is a few large strings, and cheap to collect. By default it could grow as large as the tokenizer, in each
-- process.
local GARBAGE_PAUSE = 125

local OPTIONS = {
  tokenizer = { "table", required = true },
  format = { { "text", "jsonl" } },
  text_key = { "string", "text" },
  document = { { "file", "paragraph", "line" }, "file" },
  encoding = { "string" },
  append_eos = { "boolean" },
  split_special_tokens = { "boolean" },
  skip_bad_records = { "boolean", false },
  shard_tokens = { "count", 2 ^ 26 },
  workers = { "count" },
  overwrite = { "boolean", false },
  on_progress = { "callable" },
}
schemas.register(OPTIONS, "moe.data.prepare_corpus")

-- The options that decide the tokens, and so must not change when a preparation goes on.
local SETTINGS = { "format", "text_key", "document", "encoding", "append_eos", "split_special_tokens", "shard_tokens" }

local NEEDED_FORMAT = { text_key = "jsonl", skip_bad_records = "jsonl", document = "text" }

local function check_used(given, inputs)
  local formats = {}
  for _, input in ipairs(inputs) do
    formats[input.format] = true
  end
  for _, name in ipairs(check.sorted_keys(NEEDED_FORMAT)) do
    if given[name] and not formats[NEEDED_FORMAT[name]] then
      check.fail("%s: %s is for the format '%s', which no input has", OWNER, name, NEEDED_FORMAT[name])
    end
  end
end

local function read_options(options)
  local o = check.options(OWNER, OPTIONS, options)
  corpora.check_tokenizer(OWNER, o.tokenizer)
  local has_eos = o.tokenizer.eos_token_id ~= nil
  if o.append_eos and not has_eos then check.fail("%s: append_eos needs a tokenizer with an eos_token", OWNER) end
  if o.append_eos == nil then o.append_eos = has_eos end
  if o.split_special_tokens == nil then o.split_special_tokens = o.tokenizer:_splits_special_tokens() end
  o.workers = o.workers or core.cpu_threads()
  if o.workers > MAX_WORKERS then
    check.fail("%s: workers is %.0f, and the limit is %d", OWNER, o.workers, MAX_WORKERS)
  end
  if o.shard_tokens > MAX_SHARD_TOKENS then check.fail("%s: shard_tokens is over 2^40", OWNER) end
  return o
end

local function empty_index(o, inputs)
  local listed = { tokenizer = o.tokenizer:_fingerprint(), vocab_size = o.tokenizer.vocab_size, settings = {} }
  listed.shards, listed.finished, listed.skipped_records = {}, false, 0
  listed.position = check.merge(jobs.position_after(inputs, 0), { tokens = 0, tokens_crc32 = 0 })
  for _, name in ipairs(SETTINGS) do
    listed.settings[name] = o[name]
  end
  return listed
end

local function write_shards(folder, listed, inputs, o)
  local encoder, start = Encoder(o), listed.position
  local writer = Writer(folder, listed, encoder.id_bytes)
  local total = inputs[#inputs].bytes_before + inputs[#inputs].bytes
  local function report(bytes)
    if o.on_progress then o.on_progress(math.min(bytes, total), total, writer.tokens) end
  end
  local function take(job, reply)
    if #reply == 1 then check.fail("%s", reply[1]) end
    for i = 3, #reply do
      io.stderr:write("luamoe: skipped ", reply[i], "\n")
    end
    writer:add(job.position, reply[1], core.decode(reply[2], "I64", { #reply[2] / 8 }, "cpu"), #reply - 2)
    report(job.bytes_done)
  end
  local function write()
    local function produce(submit) jobs.each(inputs, start, o, encoder.encode, submit) end
    run_in_workers(o.workers, produce, function(request) return encoder:run(request) end, take)
    if writer.tokens == 0 then
      check.fail("%s has no text%s", inputs[1].path, inputs[2] and ", nor has another input" or "")
    end
    writer:finish(jobs.position_after(inputs, #inputs))
  end
  local pause = collectgarbage("setpause", GARBAGE_PAUSE)
  check.finally(function()
    collectgarbage("setpause", pause)
    writer:close()
  end, pcall(write))
end

---Tokenizes text or JSON Lines files, compressed or not, into a folder of shards. Called again, it goes on where it was
---stopped, or does nothing if it has finished. `on_progress` gets the bytes that are done, their total, and the tokens.
---@param inputs string|string[] Files, or folders of them.
---@param folder string
---@param options table
---@return moe.Corpus
return function(inputs, folder, options)
  local o = read_options(options)
  if check.value(OWNER, "the folder", "string", folder) == "" then
    check.fail("%s: the folder's name is empty", OWNER)
  end
  local given = type(inputs) == "string" and { inputs } or check.value(OWNER, "the inputs", "table", inputs)
  local files = list_inputs(given --[[@as string[] ]], folder, o.format)
  check_used(options, files)
  local wanted, lock = empty_index(o, files), folders.lock(folder)
  local function prepare()
    local listed = folders.open(folder, wanted, files, o)
    if not listed.finished then write_shards(folder, listed, files, o) end
    return corpora.open(folder)
  end
  return (check.finally(function() lock:close() end, pcall(prepare)))
end
