-- A step of LoRA beside transformers with peft, on the same bfloat16 model and adapter:  ./run bench/lora.lua --help
-- peer_lora.py is the other side.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"

local MIN_RATIO, LOSS_TOLERANCE = 1.5, 0.02

local parser = argparse("lora.lua", "Times a step of LoRA on attention and experts, and fails if the target is missed.")
parser:option("--model", "A folder or a name on the hub.", "ibm-granite/granite-3.1-1b-a400m-instruct")
parser:option("--layers", "Keep only so many of its layers.", nil, tonumber)
parser:option("--rank", "Of the adapters.", "8", tonumber)
parser:option("--batch-size", "Sequences in a step.", "2", tonumber)
parser:option("--length", "Tokens in each.", "512", tonumber)
parser:option("--steps", "Steps on each side, after one to warm up. The fastest counts.", "2", tonumber)
parser:option("--text", "The text to train on.", folder .. "/../docs/routing.md")
parser:option("--ways", "Of transformers to run experts. The fastest counts. (default: both)"):args("+"):choices {
  "grouped_mm",
  "eager",
}
local args = parser:parse()

local scratch = timing.last_line_of { "mktemp", "-d" }
local request = { model = args.model, adapter = scratch, steps = args.steps, device = moe.default_device() }
request.layers, request.ways = args.layers, args.ways or { "grouped_mm", "eager" }

local function inputs()
  local tokens = args.batch_size * args.length
  local ids = moe.tensor(moe.hf.tokenizer(args.model):encode(moe.data.read_text(args.text)), { dtype = "int64" })
  if #ids < tokens then timing.fail("%s has %d tokens, and a step needs %d", args.text, #ids, tokens) end
  return ids:narrow(1, 1, tokens):view(args.batch_size, args.length)
end

-- Both sides leave the balance loss out. The rate is tiny so that the routing stays as it was loaded.
local function measure(ids)
  local model, best = moe.hf.load(args.model, { dtype = "bfloat16" }), { seconds = math.huge, processor = math.huge }
  while #model.layers > (args.layers or math.huge) do
    table.remove(model.layers)
  end
  moe.lora.save(scratch, moe.lora.apply(model, { rank = args.rank, alpha = 2 * args.rank }))
  local optimizer = moe.optim.AdamW(model:train(), { lr = 1e-8 })
  for step = 0, args.steps do
    local started, used = moe.clock(), os.clock()
    optimizer:zero_grad()
    local loss = model(ids, { labels = ids })
    loss:backward()
    optimizer:step()
    best.loss = loss:item()
    if step > 0 then
      best.seconds, best.processor =
        math.min(best.seconds, moe.clock() - started), math.min(best.processor, os.clock() - used)
    end
  end
  return best
end

local python = timing.last_line_of { folder .. "/../tools/find-pytorch", request.device }
if python == "" then timing.fail("there is no PyTorch to compare with") end
local ids = inputs()
moe.safetensors.save(scratch .. "/inputs", { ids = ids })
local ours = measure(ids)
collectgarbage()
moe.empty_cache()
local peer = json.decode(timing.last_line_of { python, folder .. "/peer_lora.py", json.encode(request) })
timing.last_line_of { "rm", "-r", scratch }
if math.abs(ours.loss - peer.loss) > LOSS_TOLERANCE * peer.loss then
  timing.fail("the loss is %.4f here, but %.4f with peft", ours.loss, peer.loss)
end

print(("%s on %s: rank %d, %d x %d tokens"):format(args.model, request.device, args.rank, args.batch_size, args.length))
print(
  ("processor time: %.2f s, and %.2f s with peft: %.2f times"):format(
    ours.processor,
    peer.processor,
    peer.processor / ours.processor
  )
)
local text, ratio =
  "a step takes %.2f s, and %.2f s with peft (%s): %.2f times as fast; the target is at least %g",
  peer.seconds / ours.seconds
timing.verdict(ratio >= MIN_RATIO, text, ours.seconds, peer.seconds, peer.way, ratio, MIN_RATIO)
timing.finish()
