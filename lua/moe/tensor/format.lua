-- tostring(tensor): aligned rows, with the middle of a large tensor left out.
local check = require "moe.util.check"
local core = require "moe.core"
local is_readable = require("moe.tensor.stored_weights").is_readable

local ABRIDGE_ABOVE, MAX_SHOWN, LINE_WIDTH = 1000, 256, 80

-- How many positions to show at each end of a dimension: fewer for a tensor of many dimensions.
local function edge_of(shape)
  for edge = 3, 2, -1 do
    local shown = 1
    for _, size in ipairs(shape) do
      shown = shown * math.min(size, 2 * edge)
    end
    if shown <= MAX_SHOWN then return edge end
  end
  return 1
end

-- Only the edges leave the device. Returns nested tables, and for each dimension its edge if it was cut.
local function visible_values(tensor)
  local cut, edge = {}, edge_of(tensor:shape())
  for d, size in ipairs(tensor:shape()) do
    cut[d] = tensor:numel() > ABRIDGE_ABOVE and size > 2 * edge and edge
  end
  local function edges(part, d)
    if d > #cut then return part end
    if not cut[d] then return edges(part, d + 1) end
    return core.cat({ edges(part:narrow(d, 1, edge), d + 1), edges(part:narrow(d, -edge, edge), d + 1) }, d)
  end
  return edges(tensor:detach(), 1):totable(), cut
end

local function each_value(values, visit)
  if type(values) ~= "table" then return visit(values) end
  for _, value in ipairs(values) do
    each_value(value, visit)
  end
end

-- One notation and one width for all the values, so that columns line up.
local function value_printer(values, is_float)
  local pattern, width = is_float and "%.4f" or "%.0f", 0
  local largest = 0
  each_value(values, function(value)
    if is_float and math.abs(value) < math.huge then largest = math.max(largest, math.abs(value)) end
  end)
  if largest >= 1e6 or (largest > 0 and largest < 1e-3) then pattern = "%.4e" end
  local function text(value) return type(value) == "boolean" and tostring(value) or pattern:format(value) end
  each_value(values, function(value) width = math.max(width, #text(value)) end)
  return function(value) return (" "):rep(width - #text(value)) .. text(value) end
end

local function nested_text(values, cut, depth, print_value)
  if type(values) ~= "table" then return print_value(values) end
  local parts, indent = {}, (" "):rep(depth)
  for i, value in ipairs(values) do
    if cut[depth] and i == cut[depth] + 1 then parts[#parts + 1] = "..." end
    parts[#parts + 1] = nested_text(value, cut, depth + 1, print_value)
  end
  if depth < #cut then return "[" .. table.concat(parts, "," .. ("\n"):rep(#cut - depth) .. indent) .. "]" end
  local lines, per_line = {}, math.max(1, math.floor((LINE_WIDTH - depth) / (#parts[1] + 2)))
  for first = 1, #parts, per_line do
    lines[#lines + 1] = table.concat(parts, ", ", first, math.min(#parts, first + per_line - 1))
  end
  return "[" .. table.concat(lines, ",\n" .. indent) .. "]"
end

---@param tensor moe.Tensor
---@return string
return function(tensor)
  if not pcall(tensor.dim, tensor) then return "freed tensor" end
  local facts = ("%s %s on %s"):format(tensor.dtype, check.shape_text(tensor:shape()), tensor.device)
  if tensor.requires_grad then facts = facts .. ", requires_grad" end
  if core.is_cached(tensor) then facts = facts .. ", in an expert cache" end
  if not is_readable(tensor) then return ("%s weight (%s)"):format(core.encoding(tensor) or "frozen", facts) end
  if tensor:numel() == 0 then return ("[] (%s)"):format(facts) end
  local values, cut = visible_values(tensor)
  local text = nested_text(values, cut, 1, value_printer(values, tensor:is_floating_point()))
  return ("%s%s(%s)"):format(text, text:find("\n") and "\n" or " ", facts)
end
