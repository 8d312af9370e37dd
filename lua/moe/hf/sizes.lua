-- How many weights a config.json asks for, worked out before any is allocated.
local check = require "moe.util.check"
local tree = require "moe.nn.tree"

local sizes = {}

local function elements_in(value, seen)
  if check.is_tensor(value) then return value:numel() end
  if seen[value] then return 0 end
  seen[value] = true
  local body, count = type(value) == "userdata" and debug.getfenv(value) or value, 0
  for _, key in ipairs(tree.keys(body)) do
    count = count + (tree.is_transient(value, key) and 0 or elements_in(body[key], seen))
  end
  return count
end

---@param built moe.Module One that has placeholders for its parameters.
---@return number
function sizes.of_model(built) return elements_in(built, {}) end

local function sides_of(path, options, name)
  local sides = type(options[name]) == "table" and options[name] or { options[name], options[name] }
  return check.value(path, name, "count", sides[1]), check.value(path, name, "count", sides[2])
end

---@param path string
---@param options table
---@return number
function sizes.of_vit(path, options)
  local height, width = sides_of(path, options, "image_size")
  local patch_height, patch_width = sides_of(path, options, "patch_size")
  local patches = options.num_channels * patch_height * patch_width + (height / patch_height) * (width / patch_width)
  local layer = 4 * options.hidden_size + 2 * options.intermediate_size
  return (patches + options.num_hidden_layers * layer + options.num_labels) * options.hidden_size
end

return sizes
