-- How the layers for long contexts grow with the length, over both passes:  ./run bench/context.lua --help
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local moe = require "moe"
local timing = require "timing"

-- Growth in proportion would be 1, and with the square of the length 10.
local MAX_GROWTH, D_MODEL, MIB = 1.3, 512, 2 ^ 20

local parser = argparse("context.lua", "Fails if a layer's time or memory for each token grows with the length.")
parser:option("--tokens", "The shorter length. The longer is ten times that.", "2048", tonumber)
parser:option("--rounds", "Turns for each length.", "3", tonumber)
local args = parser:parse()

local function attention(options)
  options.d_model, options.num_heads, options.num_kv_heads = D_MODEL, 8, 2
  options.rotary = moe.nn.RotaryEmbedding { dim = 64 }
  return moe.nn.GroupedQueryAttention(options)
end

local LAYERS = {
  { "a window of 128", attention { sliding_window = 128, sinks = true } },
  { "chunks of 512", attention { chunk_size = 512 } },
  { "Gated DeltaNet", moe.nn.GatedDeltaNet { d_model = D_MODEL, num_heads = 4, num_key_heads = 2 } },
  { "a short convolution", moe.nn.ShortConv { d_model = D_MODEL } },
}

-- The seconds and the peak MiB.
local function measure(layer, tokens)
  local x = moe.randn({ 1, tokens, D_MODEL }):requires_grad_()
  collectgarbage()
  moe.synchronize()
  moe.reset_peak_memory()
  local start, before = moe.clock(), moe.memory().used
  layer(x):sum():backward()
  moe.synchronize()
  return moe.clock() - start, (moe.memory().peak - before) / MIB
end

print(("%d and %d tokens of width %d, on %s"):format(args.tokens, 10 * args.tokens, D_MODEL, moe.default_device()))
for _, entry in ipairs(LAYERS) do
  local name, layer, seconds, peaks = entry[1], entry[2], { math.huge, math.huge }, {}
  for _ = 1, args.rounds do
    for i, tokens in ipairs { args.tokens, 10 * args.tokens } do
      local taken, peak = measure(layer, tokens)
      seconds[i], peaks[i] = math.min(seconds[i], taken), peak
    end
  end
  for _, row in ipairs { { "s", seconds }, { "MiB", peaks } } do
    local short, long = unpack(row[2])
    local text = "%s takes %.3g and %.3g %s, or %.2f times as much for each token; the limit is %g"
    timing.verdict(long <= MAX_GROWTH * 10 * short, text, name, short, long, row[1], long / short / 10, MAX_GROWTH)
  end
end
timing.finish()
