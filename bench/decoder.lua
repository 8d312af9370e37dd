-- An MoE decoder beside transformers, on the same weights:  ./run bench/decoder.lua --help
-- It times a training step and generation, and measures the peak of loading. peer_decoder.py mirrors it.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"

local MIN_RATIO, MIN_BFLOAT16_TRAINING_RATIO, MAX_PEAK = 1.5, 2, 1.2

-- The proportions of Qwen3's MoEs, at 115 million parameters.
local MODEL = {
  model_type = "qwen3_moe",
  vocab_size = 8192,
  hidden_size = 512,
  intermediate_size = 1536,
  num_hidden_layers = 8,
  num_attention_heads = 8,
  num_key_value_heads = 2,
  num_experts = 32,
  num_experts_per_tok = 4,
  moe_intermediate_size = 256,
  norm_topk_prob = true,
}
local WORK = { batch = 4, length = 256, prompt = 32, new_tokens = 64 }

local parser = argparse("decoder.lua", "Times an MoE decoder beside transformers, and fails if a target is missed.")
parser:argument("part", "What to measure. (default: all three)"):choices({ "train", "generate", "load" }):args("*")
parser:option("--model", "A folder or a name on the hub, in place of a model with random weights.")
parser
  :option("--dtype", "The type of the weights on both sides. (default: float32, and for train then bfloat16)")
  :choices { "float32", "bfloat16" }
parser:option("--rounds", "Turns for each side.", "2", tonumber)
parser:option("--seconds", "Time spent on each measurement.", "4", tonumber)
parser:option("--side", "Be one process of the benchmark, for this request."):hidden(true)
local args = parser:parse()

local function resident_peak()
  for line in io.lines("/proc/self/status") do
    if line:find("^VmHWM") then return 1024 * tonumber(line:match("%d+")) end
  end
end

-- Each returns a figure, and something that the other side must agree on.
local measure = {}

function measure.load(request)
  local model, bytes = moe.hf.load(request.model, { dtype = request.dtype, device = "cpu" }), 0
  for _, parameter in ipairs(model:parameters()) do
    bytes = bytes + parameter:numel() * (parameter.dtype == "float32" and 4 or 2)
  end
  return resident_peak(), bytes
end

function measure.generate(request, ids)
  local model, tokens = moe.hf.load(request.model, { dtype = request.dtype }), ids
  local options = { max_new_tokens = request.new_tokens, do_sample = false, eos_token_id = {}, repetition_penalty = 1 }
  local function step() tokens = model:generate(ids[1]:narrow(1, 1, request.prompt), options) end
  return timing.best_ms({ step }, request.seconds), table.concat(tokens[1]:totable(), " ")
end

-- Both sides leave the balance loss out. The rate is tiny so that the routing stays as it was loaded.
function measure.train(request, ids)
  local model, first_loss = moe.hf.load(request.model, { dtype = request.dtype }):train(), nil
  local optimizer = moe.optim.AdamW(model, { lr = 1e-8 })
  local function step()
    optimizer:zero_grad()
    local loss = model(ids:narrow(2, 1, request.length), { shift_labels = ids:narrow(2, 2, request.length) })
    loss:backward()
    optimizer:step()
    first_loss = first_loss or loss:item()
  end
  return timing.best_ms({ step }, request.seconds), first_loss
end

if args.side then
  local request = json.decode(args.side)
  local figure, result = measure[request.part](request, moe.safetensors.load(request.inputs).ids)
  return print(json.encode { figure = figure, result = result, way = "luamoe" })
end

local function ask(command, request)
  return json.decode(timing.last_line_of { command[1], command[2], "--side", json.encode(request) })
end

local OURS = { "luajit", arg[0] }

local function check_loading(request)
  local answer = ask(OURS, request)
  local text = "loading %.0f MB of weights peaks at %.2f times that, for the whole process; the limit is %g"
  local ratio = answer.figure / answer.result
  timing.verdict(ratio <= MAX_PEAK, text, answer.result / 1e6, ratio, MAX_PEAK)
end

local function compare(request)
  local python = timing.last_line_of { folder .. "/../tools/find-pytorch", request.device }
  if python == "" then timing.fail("there is no PyTorch to compare with") end
  local best = {}
  for _ = 1, args.rounds do
    for side, command in ipairs { OURS, { python, folder .. "/peer_decoder.py" } } do
      local answer = ask(command, request)
      if not best[side] or answer.figure < best[side].figure then best[side] = answer end
    end
  end
  local ours, peer = unpack(best)
  local agree = ours.result == peer.result or request.part == "train" and math.abs(ours.result - peer.result) < 1e-3
  if request.dtype == "float32" and not agree then
    timing.fail("%s gives %s here, but %s in transformers", request.part, ours.result, peer.result)
  end
  local text = "%s in %s takes %.0f ms, and %.0f in transformers (%s): %.2f times as fast; the target is at least %g"
  local ratio = peer.figure / ours.figure
  local target = request.part == "train" and request.dtype == "bfloat16" and MIN_BFLOAT16_TRAINING_RATIO or MIN_RATIO
  timing.verdict(ratio >= target, text, request.part, request.dtype, ours.figure, peer.figure, peer.way, ratio, target)
end

local scratch = timing.last_line_of { "mktemp", "-d" }
local request = { model = args.model or scratch, inputs = scratch .. "/inputs" }
request.seconds, request.device = args.seconds, moe.default_device()
for name, value in pairs(WORK) do
  request[name] = value
end
moe.seed(0)
if not args.model then moe.hf.save(scratch, moe.models.Decoder(MODEL), { dtype = "bfloat16", max_shard_size = 1e8 }) end
moe.safetensors.save(request.inputs, { ids = moe.randint(MODEL.vocab_size, { WORK.batch, WORK.length + 1 }) })
collectgarbage()
moe.empty_cache()

local header = "On %s. train: a step of AdamW on %d x %d tokens. generate: %d tokens after %d."
print(header:format(request.device, WORK.batch, WORK.length, WORK.new_tokens, WORK.prompt))
for _, part in ipairs(#args.part > 0 and args.part or { "load", "generate", "train" }) do
  request.part, request.dtype = part, args.dtype or "float32"
  if part == "load" then
    check_loading(request)
  else
    compare(request)
  end
  if part == "train" and not args.dtype then
    request.dtype = "bfloat16"
    compare(request)
  end
end
timing.last_line_of { "rm", "-r", scratch }
timing.finish()
