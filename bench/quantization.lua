-- What quantizing costs in perplexity and saves in bytes, beside llama.cpp's Q4_0:  ./run bench/quantization.lua --help
-- peer_q4_0.py makes the other side, which this scores with the same code.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local lfs = require "lfs"
local moe = require "moe"
local timing = require "timing"

local MAX_INT8_RISE, MAX_EXTRA_BYTES = 0.01, 0.1

local parser =
  argparse("quantization.lua", "Measures the perplexity of int8 and int4, and fails if a target is missed.")
parser:argument("text", "A file of real text.")
parser:option("--model", "A folder or a name on the hub.", "ibm-granite/granite-3.1-1b-a400m-instruct")
parser:option("--tokens", "How many of the text's tokens are predicted, in windows of 512.", "4096", tonumber)
parser:option("--q4-0", "The folder that peer_q4_0.py has written for this model.")
parser:option("--step", "Work in bfloat16, on this many tokens at a time.", nil, tonumber):choices { "8", "512" }
local args = parser:parse()

local ids = moe.tensor(moe.hf.tokenizer(args.model):encode(moe.data.read_text(args.text)), { dtype = "int64" })
if #ids <= args.tokens then timing.fail("%s has only %d tokens", args.text, #ids) end
ids = ids:narrow(1, 1, args.tokens + 1)

local function saved_bytes(model)
  local scratch = timing.last_line_of { "mktemp", "-d" }
  moe.hf.save(scratch, model)
  local bytes = lfs.attributes(scratch .. "/quantized.safetensors", "size")
  os.execute(("rm -r '%s'"):format(scratch))
  return bytes
end

local baseline

-- As `perplexity`, but through a KV cache.
local function perplexity_in_steps(model)
  local WINDOW, loss, cache = 512, 0, nil
  for done = 0, args.tokens - 1, args.step do
    if done % WINDOW == 0 then cache = moe.models.KVCache() end
    local count = math.min(args.step, args.tokens - done)
    local logits = moe.no_grad(model, ids:narrow(1, done + 1, count):unsqueeze(1), { past_key_values = cache })
    loss = loss + count * moe.cross_entropy(logits[1]:float(), ids:narrow(1, done + 2, count)):item()
  end
  return math.exp(loss / args.tokens)
end

-- Every side has activations of the same type.
local function measure(label, name, encoding, bytes)
  collectgarbage()
  collectgarbage()
  moe.empty_cache()
  local model = moe.hf.load(name, { quantize = encoding, dtype = args.step and "bfloat16" or "float32" })
  local perplexity = args.step and perplexity_in_steps(model) or model:perplexity(ids)
  baseline, bytes = baseline or perplexity, encoding and saved_bytes(model) or bytes
  local size = bytes and ("%.1f MB"):format(bytes / 1e6) or ""
  print(("%-12s perplexity %.3f  %+.2f%%  %s"):format(label, perplexity, 100 * (perplexity / baseline - 1), size))
  return { perplexity = perplexity, bytes = bytes }
end

measure("unquantized", args.model)
local int8, int4 = measure("int8", args.model, "int8"), measure("int4", args.model, "int4")
local peer = args.q4_0 and measure("Q4_0", args.q4_0, nil, lfs.attributes(args.q4_0 .. "/q4_0.gguf", "size"))
if int8.perplexity >= (1 + MAX_INT8_RISE) * baseline then timing.fail("int8 raises the perplexity by 1%% or more") end
if peer and int4.perplexity > peer.perplexity then timing.fail("int4 raises the perplexity more than Q4_0 does") end
if peer and int4.bytes > (1 + MAX_EXTRA_BYTES) * peer.bytes then
  timing.fail("int4 takes over 10%% more bytes than Q4_0")
end
