-- Writing a language model's tokens to a terminal, in the colours of their experts. For chat.lua and generate.lua.
local moe = require "moe"

local colors = {}

-- Pale backgrounds among a terminal's 256 colours.
local PALETTE = { 217, 157, 153, 229, 183, 159, 223, 252, 211, 114, 111, 185, 177, 80, 215, 247 }

function colors.add_flags(parser)
  parser:flag("--color --colour", "Colour each token by the expert that weighs most for it.")
  parser:option(
    "--layer",
    "The id of the layer whose experts give the colours. (default: the middle one)",
    nil,
    tonumber
  )
end

-- A model's output must not drive the terminal.
local function plain(text) return (text:gsub("[%z\1-\8\11-\31\127]", ""):gsub("\194[\128-\159]", "")) end

local function colored(text, expert)
  if not expert then return text end
  return (text:gsub("[^\n]+", ("\27[30;48;5;%dm%%0\27[0m"):format(PALETTE[expert % #PALETTE + 1])))
end

-- The MoE layer that the flags ask for and its id, if they ask for colours.
function colors.choose_layer(model, args)
  if not (args.color or args.layer) then return nil end
  local ids = {}
  for i, layer in ipairs(model.layers) do
    if layer.mlp.experts and (args.layer or i - 1) == i - 1 then ids[#ids + 1] = i - 1 end
  end
  if #ids == 0 then
    error(args.layer and ("layer %s has no experts"):format(args.layer) or "the model has no experts", 0)
  end
  local id = ids[math.ceil(#ids / 2)]
  return model.layers[id + 1].mlp, id
end

function colors.legend(layer, id)
  local labels = {}
  for expert = 0, layer.experts.num_experts - 1 do
    labels[expert + 1] = colored(tostring(expert), expert)
  end
  return ("experts of layer %d: %s"):format(id, table.concat(labels, " "))
end

-- A token has an expert only once it has gone into the model, so each is shown a step late.
local function stream_with_experts(model, layer, ids, options, first, show)
  local cache, experts = options.past_key_values, {}
  local hook = layer:register_forward_hook(function(_, _, _, plan)
    for i, expert in ipairs(plan.experts:gather(2, plan.weights:argmax(2, true)):flatten():totable()) do
      experts[cache.length + i] = expert
    end
  end)
  local function catch_up()
    while first <= cache.length do
      show(ids[first], experts[first])
      first = first + 1
    end
  end
  for token in model:stream(ids, options) do
    ids[#ids + 1] = token:item()
    catch_up()
  end
  options.max_new_tokens = 1 -- The last token has yet to go in.
  model:generate(ids, options)
  catch_up()
  hook:remove()
end

-- Continues the list `ids`, writes its tokens from position `first` on as they come, and returns their text. With a
-- layer they are coloured.
function colors.write_stream(model, layer, ids, options, first)
  local decode, parts = options.tokenizer:decode_stream { skip_special_tokens = true }, {}
  local function show(id, expert)
    parts[#parts + 1] = decode(id)
    io.write(colored(plain(parts[#parts]), expert))
    io.flush()
  end
  options.num_return_sequences = 1
  if layer then
    options.past_key_values = options.past_key_values or moe.models.KVCache()
    stream_with_experts(model, layer, ids, options, first, show)
  else
    for position = first, #ids do
      show(ids[position])
    end
    for token in model:stream(ids, options) do
      show(token)
    end
  end
  show()
  return table.concat(parts)
end

return colors
