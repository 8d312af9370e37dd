-- Preparing a corpus beside the `tokenizers` package, and the memory of preparing and training:
--   ./run bench/corpus.lua --help
-- peer_corpus.py is the other side. Each measurement is a process of its own, which runs this file with --child.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local core = require "moe.core"
local ffi = require "ffi"
local files = require "moe.formats.files"
local json = require "moe.formats.json"
local moe = require "moe"
local timing = require "timing"

io.stdout:setvbuf("line")

local MEGABYTE, MAX_MEGABYTES, DOCUMENT_BYTES, MAX_START_RATIO = 1e6, 500, 4000, 2

local parser = argparse("corpus.lua", "Measures preparing and reading a corpus, and fails if a target is missed.")
parser:argument("part", "What to measure. (default: both)"):args("*"):choices { "speed", "size" }
parser:option("--tokenizer", "A folder or a name on the hub.", "ibm-granite/granite-3.1-1b-a400m-instruct")
parser:option("--text", "A file to repeat. (default: this project's manual and Lua sources)")
parser:option("--speed-mb", "The text of the part `speed`.", "50", tonumber)
parser:option("--size-mb", "Each text of the part `size`.", "1000", tonumber)
parser:option("--rounds", "Turns for each side. The fastest counts.", "2", tonumber)
parser:option("--child"):args(2):hidden(true)
local args = parser:parse()

ffi.cdef [[
  struct bench_usage { long user[2], system[2], peak_kibibytes, rest[13]; };
  int getrusage(int who, struct bench_usage *usage);
]]

-- The processor time and the largest resident size, of this process or of its children.
local function usage(of_children)
  local used = ffi.new("struct bench_usage") ---@type any
  ffi.C.getrusage(of_children and -1 or 0, used)
  local seconds = tonumber(used.user[0] + used.system[0]) + tonumber(used.user[1] + used.system[1]) / 1e6
  return seconds, tonumber(used.peak_kibibytes) * 1024 / MEGABYTE
end

local function prepare_here(input, out)
  local tokenizer, workers = moe.hf.tokenizer(args.tokenizer), core.cpu_threads()
  local started, cpu_started = moe.clock(), usage()
  moe.data.prepare_corpus(input, out, { tokenizer = tokenizer })
  local own_seconds, own_peak = usage()
  local worker_seconds, worker_peak = usage(true)
  local result = { seconds = moe.clock() - started, cpu_seconds = own_seconds - cpu_started + worker_seconds }
  result.workers, result.worker_megabytes, result.megabytes = workers, worker_peak, own_peak + workers * worker_peak
  print(json.encode(result))
end

if args.child then return prepare_here(unpack(args.child)) end

local scratch = timing.last_line_of { "mktemp", "-d" }

local function remove(path) timing.last_line_of { "rm", "-rf", path } end

-- The texts are large, so a failure must not leave them.
local fail = timing.fail
function timing.fail(...) ---@diagnostic disable-line: duplicate-set-field
  timing.fail = fail
  remove(scratch)
  fail(...)
end

local function prepare(input, out)
  remove(out)
  return json.decode(timing.last_line_of { "luajit", arg[0], "--tokenizer", args.tokenizer, "--child", input, out })
end

local function sample_text()
  if args.text then return moe.data.read_text(args.text) end
  local texts = {}
  for _, name in ipairs { "docs", "lua" } do
    for _, path in ipairs(files.below(folder .. "/../" .. name)) do
      texts[#texts + 1] = (path:find("%.md$") or path:find("%.lua$")) and files.read_text(path) or nil
    end
  end
  return table.concat(texts)
end

local function as_records(text)
  local lines, first = {}, 1
  while first <= #text do
    local last = text:find("%S\n", first + DOCUMENT_BYTES) or #text
    lines[#lines + 1], first = json.encode { text = text:sub(first, last) } .. "\n", last + 1
  end
  return table.concat(lines)
end

local function write_repeated(name, megabytes, text, before, after)
  files.write(scratch .. "/" .. name, function(write)
    write(before or "")
    for _ = 1, math.ceil(megabytes * MEGABYTE / #text) do
      write(text)
    end
    write(after or "")
  end)
  return scratch .. "/" .. name, core.file_info(scratch .. "/" .. name) / MEGABYTE
end

local function checksum_of(corpus)
  local checksum = 0
  for first = 1, corpus.num_tokens, 2 ^ 20 do
    local ids = corpus:read(first, math.min(2 ^ 20, corpus.num_tokens - first + 1))
    checksum = core.crc32(checksum, (core.encode(ids)))
  end
  return checksum
end

local function measure_speed(text)
  local python = timing.last_line_of { folder .. "/../tools/find-pytorch", "cpu" }
  local input, megabytes = write_repeated("speed.jsonl", args.speed_mb, as_records(text))
  local out, ours, theirs = scratch .. "/speed", nil, nil
  local function faster(best, result) return best and best.seconds < result.seconds and best or result end
  for _ = 1, args.rounds do
    ours = faster(ours, prepare(input, out))
    local threads, eos = "RAYON_NUM_THREADS=" .. ours.workers, moe.hf.tokenizer(out .. "/tokenizer").eos_token_id
    local peer = { "env", threads, python, folder .. "/peer_corpus.py", out .. "/tokenizer/tokenizer.json", input }
    peer[#peer + 1] = tostring(eos or "")
    theirs = faster(theirs, json.decode(timing.last_line_of(peer)))
  end
  timing.verdict(
    checksum_of(moe.data.Corpus(out)) == theirs.crc32,
    "the ids are those of tokenizers " .. theirs.version
  )
  for _, clock in ipairs { { "seconds", "" }, { "cpu_seconds", " of processor time" } } do
    local own, other = megabytes / ours[clock[1]], megabytes / theirs[clock[1]]
    local line = "on %d cores, %.1f MB a second%s, and tokenizers %.1f: a ratio of %.2f; the target is 1"
    timing.verdict(own >= other, line, ours.workers, own, clock[2], other, own / other)
  end
end

-- A function that opens a corpus and takes its first batch.
local function starting(path)
  return function() moe.data.CorpusLoader(moe.data.Corpus(path), { batch_size = 16, length = 128 }):next() end
end

local function measure_training(path, megabytes)
  local command = { "luajit", folder .. "/memory.lua", folder .. "/../examples/train_lm.lua", path }
  for word in ("--steps 1 --batch-size 2 --out"):gmatch("%S+") do
    command[#command + 1] = word
  end
  command[#command + 1] = scratch .. "/model"
  local peak = timing.last_line_of(command) / MEGABYTE
  -- The weights, their gradients and AdamW's two states.
  local model = 4 * core.file_info(scratch .. "/model/model.safetensors") / MEGABYTE
  local line = "train_lm.lua on the shards of %.0f MB peaks at %.0f MB besides its model's %.0f; the limit is %d"
  timing.verdict(peak - model < MAX_MEGABYTES, line, megabytes, peak - model, model, MAX_MEGABYTES)
end

-- Reading must leave no pages or tensors behind, however long it goes on.
local function measure_epoch(path)
  local epoch = [[local moe = require "moe"
    local loader = moe.data.CorpusLoader(moe.data.Corpus(arg[1]), { batch_size = 64, length = 4096, device = "cpu" })
    while loader.epochs_done[1] < 1 do loader:next() end]]
  files.write(scratch .. "/epoch.lua", epoch)
  local started = moe.clock()
  local peak = timing.last_line_of { "luajit", folder .. "/memory.lua", scratch .. "/epoch.lua", path } / MEGABYTE
  local rate = moe.data.Corpus(path).num_tokens / (moe.clock() - started) / 1e6
  local line = "a shuffled epoch in rows of 4096, at %.1f million tokens a second, peaks at %.0f MB; the limit is %d"
  timing.verdict(peak < MAX_MEGABYTES, line, rate, peak, MAX_MEGABYTES)
end

local function measure_size(text)
  local out, megabytes = scratch .. "/large", nil
  for _, kind in ipairs {
    { "one text file of one line", "line.txt", (text:gsub("\n", " ")) },
    { "one record", "record.jsonl", json.encode(text):sub(2, -2), '{"text": "', '"}\n' },
    { "records of 4 KB", "records.jsonl", as_records(text) },
  } do
    local input
    input, megabytes = write_repeated(kind[2], args.size_mb, unpack(kind, 3))
    local result = prepare(input, out)
    os.remove(input)
    local line = "%.0f MB as %s take %.0f s and at most %.0f MB, with %.0f for each of %d workers; the limit is %d"
    local figures = { megabytes, kind[1], result.seconds, result.megabytes, result.worker_megabytes, result.workers }
    figures[#figures + 1] = MAX_MEGABYTES
    timing.verdict(result.megabytes < MAX_MEGABYTES, line, unpack(figures))
  end
  measure_training(out, megabytes)
  measure_epoch(out)
  local small, small_megabytes = write_repeated("small.jsonl", 1, as_records(text))
  prepare(small, scratch .. "/small")
  local small_ms, large_ms = timing.best_ms({ starting(scratch .. "/small"), starting(out) }, 1)
  local line = "the first batch of %.0f and of %.0f MB takes %.2f and %.2f ms; the limit is %d times"
  timing.verdict(
    large_ms < MAX_START_RATIO * small_ms,
    line,
    small_megabytes,
    megabytes,
    small_ms,
    large_ms,
    MAX_START_RATIO
  )
end

local is_done, failure = pcall(function()
  for _, part in ipairs(args.part[1] and args.part or { "speed", "size" }) do
    (part == "speed" and measure_speed or measure_size)(sample_text())
  end
end)
remove(scratch)
if not is_done then timing.fail("%s", failure) end
timing.finish()
