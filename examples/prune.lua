-- Shows what fewer experts cost in perplexity:  ./run examples/prune.lua --help
local argparse = require "argparse"
local moe = require "moe"

local parser =
  argparse("prune.lua", "Prunes a language model's experts, and shows the trade between size and perplexity.")
parser:argument("model", "A model's folder, or its name on the Hugging Face hub.")
parser:argument("text", "A text file. Its first tokens rank the experts, and the next ones are tested.")
parser
  :option("--keep", "Numbers of experts to keep in each layer. (default: 3/4 and 1/2 of them)", nil, tonumber)
  :args("+")
parser:option("--by", "What ranks the experts.", "saliency"):choices { "saliency", "counts", "weights" }
parser:flag("--merge", "Average the other experts into those that stay.")
parser:option("--tokens", "The most tokens for ranking, and as many for testing.", "2048", tonumber)
parser:option("--length", "Tokens in each window.", "512", tonumber)
parser:option("--dtype", "The type of the weights.", "float32"):choices { "float32", "bfloat16", "auto" }
parser:option("--out", "Folder for the last model, which transformers can load."):argname("<dir>")
local args = parser:parse()

local function main()
  local tokenizer = moe.hf.tokenizer(args.model)
  local ids = moe.tensor(tokenizer:encode(moe.data.read_text(args.text)), { dtype = "int64" })
  local count = math.min(args.tokens, math.floor(#ids / 2))
  if count < 2 then error(("%s has %d tokens, and both parts need at least 2"):format(args.text, #ids), 0) end
  local ranking, testing, windows = ids:narrow(1, 1, count), ids:narrow(1, count + 1, count), { length = args.length }

  local model = moe.hf.load(args.model, { dtype = args.dtype })
  local usage = moe.surgery.usage(model, model.perplexity, model, ranking, windows)
  local function show()
    local line = "%7d  %13.1f  %10.4f"
    print(line:format(model.config.num_experts, model:num_parameters() / 1e6, model:perplexity(testing, windows)))
  end
  print("experts  parameters, M  perplexity")
  show()

  local all, shrink = model.config.num_experts, args.merge and moe.surgery.merge or moe.surgery.prune
  local least = model.config.num_experts_per_tok
  local function share(part) return math.max(least, math.ceil(part * all)) end
  for i, keep in ipairs(args.keep or { share(3 / 4), share(1 / 2) }) do
    if i > 1 then
      for _, parameter in ipairs(model:parameters()) do
        parameter:free() -- So that two models are never in memory.
      end
      model = moe.hf.load(args.model, { dtype = args.dtype })
    end
    shrink(model, usage, { num_experts = keep, by = args.by })
    show()
  end
  if args.out then moe.hf.save(args.out, model, { tokenizer = tokenizer }) end
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
