-- A chat on the terminal:  ./run examples/chat.lua --help
local argparse = require "argparse"
local moe = require "moe"

local colors = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "colors.lua")

local parser = argparse("chat.lua", "Chats with a language model. Each line is a message, and Ctrl-D ends the chat.")
parser:argument(
  "model",
  "A model's folder, or its name on the Hugging Face hub.",
  "ibm-granite/granite-3.1-1b-a400m-instruct"
)
parser:option("--system", "The system message.")
parser:option("--max-new-tokens", "Stop a reply after this many.", "512", tonumber)
parser:option("--temperature", "Draw the tokens at this temperature; 0 takes the likeliest.", nil, tonumber)
parser:option("--seed", "Seed of the draws.", "1", tonumber)
parser:option("--dtype", "The type of the weights.", "auto"):choices { "float32", "bfloat16", "auto" }
colors.add_flags(parser)
local args = parser:parse()

-- The cache holds the earlier turns, so the model reads only what is new.
local function reply(model, layer, tokenizer, cache, messages)
  local prompt = tokenizer:apply_chat_template(messages, { add_generation_prompt = true })
  local options = {
    max_new_tokens = args.max_new_tokens,
    temperature = args.temperature,
    seed = args.seed,
    tokenizer = tokenizer,
    past_key_values = cache,
  }
  local text = colors.write_stream(model, layer, prompt, options, #prompt + 1)
  io.write("\n")
  return text
end

local function ask()
  io.write("> ")
  io.flush()
  return io.read()
end

local function main()
  local tokenizer = moe.hf.tokenizer(args.model)
  if not tokenizer.chat_template then error(args.model .. " has no chat template; try examples/generate.lua", 0) end
  local model = moe.hf.load(args.model, { dtype = args.dtype })
  local layer, layer_id = colors.choose_layer(model, args)
  if layer then io.write(colors.legend(layer, layer_id), "\n") end
  local messages, cache = { args.system and { role = "system", content = args.system } }, moe.models.KVCache()
  for line in ask do
    if line:find("%S") then
      table.insert(messages, { role = "user", content = line })
      table.insert(messages, { role = "assistant", content = reply(model, layer, tokenizer, cache, messages) })
    end
  end
  io.write("\n")
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
