-- A pretrained model beside llama.cpp, on the CPU:  ./run bench/llama_cpp.lua --help
-- The two measurements are llama-bench's own: tokens made one at a time from an empty cache, and one long prompt.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local json = require "dkjson"
local lfs = require "lfs"
local moe = require "moe"
local timing = require "timing"

local MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
local PROMPT, NEW_TOKENS, MAX_FIRST_TOKEN_SECONDS = 512, 128, 2

-- Each has llama.cpp's nearest type, and the least that our rates over its rates may be.
local TYPES = {
  bfloat16 = { peer = "BF16", generate = 1, prompt = 1.8 },
  int8 = { peer = "Q8_0", generate = 1.2, prompt = 1.8, quantize = "int8" },
  int4 = { peer = "Q4_0", generate = 1.2, prompt = 1.8, quantize = "int4" },
}
local PARTS = { "first-token", "bfloat16", "int8", "int4" }

local parser = argparse("llama_cpp.lua", "Times a pretrained model beside llama.cpp, and fails if a target is missed.")
parser:argument("part", "What to measure. (default: all four)"):choices(PARTS):args("*")
parser:option("--model", "A folder or a name on the hub, stored in bfloat16.", MODEL)
parser:option("--rounds", "Turns for each side.", "1", tonumber)
parser:option("--repetitions", "Of each measurement in a turn. The best counts.", "3", tonumber)
parser:flag("--prepare", "Only build llama.cpp and convert the model.")
parser:option("--side", "Be one process of the benchmark, for this request."):hidden(true)
local args = parser:parse()

-- ---- luamoe's side

local measure = {}

function measure.first_token(request)
  local tokenizer = moe.hf.tokenizer(request.model)
  local model = moe.hf.load(request.model, { dtype = "bfloat16", device = "cpu" })
  model:generate(tokenizer:encode("The capital of France is"), { max_new_tokens = 1 })
  return { seconds = moe.clock() - request.started }
end

function measure.rates(request)
  local model = moe.hf.load(request.model, { dtype = "bfloat16", quantize = request.quantize, device = "cpu" })
  local function generating(prompt, count)
    local ids = moe.randint(model.config.vocab_size, { 1, prompt }, { device = "cpu" })
    local options = { max_new_tokens = count, do_sample = false, eos_token_id = {}, repetition_penalty = 1 }
    return function() model:generate(ids, options) end
  end
  moe.seed(0)
  local steps = { generating(1, NEW_TOKENS), generating(PROMPT, 1) }
  steps[2]() -- llama-bench warms up with the prompt too.
  local generate_ms, prompt_ms = timing.best_ms(steps, 0, request.repetitions)
  return { generate = 1e3 * NEW_TOKENS / generate_ms, prompt = 1e3 * PROMPT / prompt_ms }
end

if args.side then
  local request = json.decode(args.side)
  return print(json.encode(measure[request.part](request)))
end

local function ask(request)
  local answer = timing.last_line_of { "luajit", arg[0], "--side", json.encode(request) }
  return json.decode(answer)
end

-- ---- llama.cpp's side

local python = timing.last_line_of { folder .. "/../tools/find-pytorch", "cpu" }
if python == "" then timing.fail("there is no PyTorch, which llama.cpp's converter needs") end

-- Both sides read the same folder.
local function folder_of(model)
  if lfs.attributes(model, "mode") == "directory" then return model end
  local download = "import sys, huggingface_hub as hub; "
    .. "print(hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:]))"
  return timing.last_line_of { python, "-c", download, model, "*.json", "*.txt", "*.model", "*.safetensors" }
end

local model = folder_of(args.model)

-- `words` write the file under another name, so that one that was cut short is never taken for a whole one.
local function make_once(path, words)
  if lfs.attributes(path) then return path end
  io.stderr:write(("bench: writing %s\n"):format(path))
  local command = ("%s >%s 2>&1"):format(timing.quoted(words(path .. ".part")), timing.quoted { path .. ".log" })
  if os.execute(command) ~= 0 then timing.fail("could not write %s; see its .log", path) end
  assert(os.rename(path .. ".part", path))
  return path
end

-- A file's name has the model's whole path, which for the hub's cache includes the commit.
local function converted(llama, kind)
  local name = timing.last_line_of({ "readlink", "-f", model }):gsub("[^%w.]+", "-"):sub(-150)
  local function path(of) return ("%s/model%s-%s.gguf"):format(llama, name, of) end
  local whole = make_once(path("BF16"), function(out)
    local script = llama .. "/source/convert_hf_to_gguf.py"
    return { "env", "PYTHONPATH=" .. llama .. "/python", python, script, model, "--outtype=bf16", "--outfile", out }
  end)
  return make_once(path(kind), function(out) return { llama .. "/bin/llama-quantize", whole, out, kind } end)
end

local function peer_rates(llama, file)
  local threads = os.getenv("MOE_THREADS") or ""
  if threads == "" then threads = timing.last_line_of { "nproc" } end
  local function rate(prompt, new_tokens)
    local words = { llama .. "/bin/llama-bench", "-m", file, "-t", threads, "-o", "jsonl" }
    for _, word in ipairs { "-p", prompt, "-n", new_tokens, "-r", args.repetitions } do
      table.insert(words, tostring(word))
    end
    return math.max(unpack(json.decode(timing.last_line_of(words)).samples_ts))
  end
  return { generate = rate(0, NEW_TOKENS), prompt = rate(PROMPT, 0) }
end

-- ---- Comparing

local function keep_best(best, rates)
  for name, rate in pairs(rates) do
    best[name] = math.max(best[name] or 0, rate)
  end
end

local function compare(name)
  local kind, ours, peer = TYPES[name], {}, {}
  local llama = timing.last_line_of { folder .. "/../tools/find-llama-cpp", python }
  local file = converted(llama, kind.peer)
  if args.prepare then return end
  for _ = 1, args.rounds do
    keep_best(ours, ask { part = "rates", model = model, quantize = kind.quantize, repetitions = args.repetitions })
    keep_best(peer, peer_rates(llama, file))
  end
  local text = "%s, %s: %.1f tokens/s, and %.1f in llama.cpp (%s): %.2f times as fast; the target is at least %g"
  for _, work in ipairs { "generate", "prompt" } do
    local ratio = ours[work] / peer[work]
    timing.verdict(ratio >= kind[work], text, name, work, ours[work], peer[work], kind.peer, ratio, kind[work])
  end
end

-- The first run brings the files into the system's cache.
local function check_first_token()
  local function seconds() return ask({ part = "first_token", model = model, started = moe.clock() }).seconds end
  seconds()
  local best = math.huge
  for _ = 1, args.repetitions do
    best = math.min(best, seconds())
  end
  local text = "the first token comes %.2f s after the process starts, tokenizer included; the limit is %g"
  timing.verdict(best <= MAX_FIRST_TOKEN_SECONDS, text, best, MAX_FIRST_TOKEN_SECONDS)
end

print(("%s on cpu. generate: %d tokens. prompt: %d tokens."):format(args.model, NEW_TOKENS, PROMPT))
for _, part in ipairs(#args.part > 0 and args.part or PARTS) do
  if TYPES[part] then
    compare(part)
  elseif not args.prepare then
    check_first_token()
  end
end
timing.finish()
