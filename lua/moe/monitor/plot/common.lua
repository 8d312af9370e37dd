-- What the terminal's plots share.
local check = require "moe.util.check"
local core = require "moe.core"
local text = require "moe.util.text"

local common = {}

---Numbers, given as a tensor or as nested lists, as a float32 tensor on the CPU.
---@param owner string
---@param values any
---@return moe.Tensor
function common.numbers(owner, values)
  if type(values) == "table" and check.is_tensor(values[1]) then
    local rows = {}
    for i, row in ipairs(values) do
      rows[i] = common.numbers(owner, row):unsqueeze(1)
    end
    return core.cat(rows)
  end
  if type(values) == "table" then values = core.tensor(values, "float32", "cpu") end
  if not check.is_tensor(values) then
    check.fail("%s: the values must be a tensor or a list, not %s", owner, check.describe(values))
  end
  if values:numel() == 0 then check.fail("%s: there are no values", owner) end
  return values:detach():to("cpu", "float32")
end

---The least and the greatest finite value.
---@param owner string
---@param values moe.Tensor
---@return number
---@return number
function common.range(owner, values)
  local finite = values:isfinite()
  if not finite:any():item() then check.fail("%s: none of the values is finite", owner) end
  return values:where(finite, math.huge):min():item(), values:where(finite, -math.huge):max():item()
end

---@param o moe.PlotOptions
---@return integer
function common.width(o) return o.width or math.min(80, (core.terminal_width(1) or 81) - 1) end

---Whether to use colours: as asked, or else on a terminal whose user has not set NO_COLOR.
---@param asked boolean?
---@return boolean
function common.in_color(asked)
  if asked ~= nil then return asked end
  return core.terminal_width(1) ~= nil and os.getenv("TERM") ~= "dumb" and (os.getenv("NO_COLOR") or "") == ""
end

---Pads labels on the left to one width, and returns that width.
---@param labels string[]
---@return integer
function common.align(labels)
  local width = 0
  for _, label in ipairs(labels) do
    width = math.max(width, text.length(label))
  end
  for i, label in ipairs(labels) do
    labels[i] = (" "):rep(width - text.length(label)) .. label
  end
  return width
end

---The plot's lines under its title, with a note of the values that it cannot show.
---@param o moe.PlotOptions
---@param lines string[]
---@param values moe.Tensor
---@return string
function common.finish(o, lines, values)
  local missing = values:numel() - values:isfinite():sum():item()
  if missing > 0 then lines[#lines + 1] = ("not finite: %d of %d values"):format(missing, values:numel()) end
  return (o.title and text.printable(o.title) .. "\n" or "") .. table.concat(lines, "\n")
end

return common
