local check = require "moe.util.check"
local common = require "moe.monitor.plot.common"
local text = require "moe.util.text"

local EIGHTHS = { [0] = "", "▏", "▎", "▍", "▌", "▋", "▊", "▉" }
local MAX_IDS = 64

local function bar(length)
  local eighths = math.ceil(8 * length)
  return ("█"):rep(math.floor(eighths / 8)) .. EIGHTHS[eighths % 8]
end

-- A few whole numbers, such as expert ids, get a bar each.
local function count(values, bins)
  local low, high = common.range("histogram", values)
  local finite, labels = values[values:isfinite()], {}
  local by_value = low == high or (not bins and high - low < MAX_IDS and finite:equal(finite:floor()))
  bins = by_value and high - low + 1 or bins or 10
  local step = by_value and 1 or (high - low) / bins
  for i = 1, bins do
    labels[i] = text.number(low + (i - 1) * step) .. (by_value and "" or " to " .. text.number(low + i * step))
  end
  return ((finite - low) / step):clamp(0, bins - 1):long():bincount(bins):totable(), labels
end

---@param values moe.Tensor|table
---@param o table The checked options of `moe.plot.histogram`.
---@return string
return function(values, o)
  local numbers = common.numbers("histogram", values):flatten()
  if (o.bins or 0) > 1000 then check.fail("histogram: bins must be at most 1000, not %d", o.bins) end
  local counts, labels = count(numbers, o.bins)
  local max_count, lines = math.max(unpack(counts)), {}
  local room = math.max(1, common.width(o) - common.align(labels) - #text.number(max_count) - 3)
  for i, label in ipairs(labels) do
    lines[i] = ("%s │%s %d"):format(label, bar(room * counts[i] / max_count), counts[i])
  end
  return common.finish(o, lines, numbers)
end
