-- Completes a prompt:  ./run examples/generate.lua --help
local argparse = require "argparse"
local moe = require "moe"

local colors = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "colors.lua")

local parser = argparse("generate.lua", "Completes a prompt with a language model, and writes the text as it comes.")
parser:argument("model", "A model's folder, or its name on the Hugging Face hub.")
parser:argument("prompt", "The text to go on from. With -, standard input.")
parser:option("--max-new-tokens", "Stop after this many.", "64", tonumber)
parser:option("--temperature", "Draw the tokens at this temperature; 0 takes the likeliest.", nil, tonumber)
parser:option("--top-k", "Draw from this many of the likeliest tokens.", nil, tonumber)
parser:option("--top-p", "Draw from the likeliest tokens that make up this probability.", nil, tonumber)
parser:option("--seed", "Seed of the draws.", "1", tonumber)
parser:option("--dtype", "The type of the weights.", "float32"):choices { "float32", "bfloat16", "auto" }
colors.add_flags(parser)
local args = parser:parse()

local function main()
  local tokenizer = moe.hf.tokenizer(args.model)
  local prompt = tokenizer:encode(args.prompt == "-" and io.read("*a") or args.prompt)
  local model = moe.hf.load(args.model, { dtype = args.dtype })
  local layer, layer_id = colors.choose_layer(model, args)
  local options = {
    max_new_tokens = args.max_new_tokens,
    temperature = args.temperature,
    top_k = args.top_k,
    top_p = args.top_p,
    seed = args.seed,
    tokenizer = tokenizer,
  }
  colors.write_stream(model, layer, prompt, options, 1)
  io.write("\n")
  if layer then io.write(colors.legend(layer, layer_id), "\n") end
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
