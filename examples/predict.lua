-- Labels images with a model that train.lua has saved:  ./run examples/predict.lua --help
local argparse = require "argparse"
local moe = require "moe"
local classifier = dofile(debug.getinfo(1, "S").source:match("^@(.-)[^/]*$") .. "classifier.lua")

local parser =
  argparse("predict.lua", "Prints each image's path, likeliest class and its probability, with tabs between.")
parser:argument("images", "PNG or JPEG files, or folders of them."):args("+")
parser:option("--run", "The --out of train.lua, or the checkpoint in it.", "runs/train"):argname("<dir>")
parser:option(
  "--top",
  "Print this many classes for each image.",
  "1",
  function(text) return tonumber(text:match("^[1-9]%d*$")) end
)
local args = parser:parse()

local function exists(path)
  local file = io.open(path)
  return file and file:close()
end

local function load(run)
  local checkpoint = exists(run .. "/checkpoint") and run .. "/checkpoint" or run
  local recipe = moe.load(checkpoint).recipe or error(checkpoint .. " was not saved by train.lua", 0)
  local model, normalize = classifier.build(recipe)
  moe.load(checkpoint, { model = model })
  return model:eval(), normalize, recipe
end

local function paths_in(argument)
  local paths = exists(argument .. "/.") and moe.data.list_images((argument:gsub("(.)/+$", "%1"))) or { argument }
  return paths[1] and paths or error(argument .. " has no PNG or JPEG files", 0)
end

-- One bad file does not stop the others, but it fails the run.
local failed = false
local function attempt(fn, ...)
  local ok, result = pcall(fn, ...)
  if ok then return result end
  io.stderr:write((tostring(result):gsub("^[^\n]-%.lua:%d+: ", "")), "\n")
  failed = true
end

attempt(function()
  local model, normalize, recipe = load(args.run)
  local options = { channels = recipe.picture[1], size = { recipe.picture[2], recipe.picture[3] } }

  -- One at a time, since under a capacity an image's routes would depend on the rest of its batch.
  local function label(path)
    local image = moe.data.read_image(path, options):unsqueeze(1):to(moe.default_device())
    local probabilities, ids =
      moe.no_grad(model, normalize(image))[1]:softmax(1):topk(math.min(args.top, #recipe.classes))
    local line = path
    for i, id in ipairs(ids:totable()) do
      line = ("%s\t%s\t%.3f"):format(line, recipe.classes[id + 1], probabilities[i]:item())
    end
    print(line)
  end

  for _, argument in ipairs(args.images) do
    for _, path in ipairs(attempt(paths_in, argument) or {}) do
      attempt(label, path)
    end
  end
end)
os.exit(failed and 1 or 0)
