-- What one run of a template may spend. A template calls none of the user's code, so runs never nest.
local check = require "moe.util.check"
local text = require "moe.util.text"

local limits = { MAX_STEPS = 2 ^ 23, line = 1 }

local MAX_SECONDS, MAX_DEPTH, MAX_BYTES = 10, 500, 2 ^ 24
local BYTES_PER_STEP, STEPS_PER_CLOCK = 32, 2 ^ 12

local origin, steps, depth, next_clock, deadline = "", 0, 0, 0, 0

---Stops the run. The cause may quote a template, so it must not drive the terminal.
---@param format string
---@param ... any
---@return any never So that it can follow an `or`.
function limits.fail(format, ...)
  local cause = text.printable(format:format(...)):gsub("\194[\128-\159]", " ")
  return check.fail("%s: %s", origin:gsub("{line}", tostring(limits.line)), cause)
end

---Starts a run.
---@param name string What its errors start with. In it, {line} stands for the template's line.
function limits.reset(name)
  origin = name
  steps, depth, next_clock, deadline, limits.line = 0, 0, STEPS_PER_CLOCK, os.clock() + MAX_SECONDS, 1
end

---Pays for work before it is done. Every allocation is paid for, so this bounds memory too.
---@param count number
function limits.spend(count)
  steps = steps + count
  if steps < next_clock then return end
  if steps > limits.MAX_STEPS then limits.fail("it takes more than the limit of %d steps", limits.MAX_STEPS) end
  if os.clock() > deadline then limits.fail("it takes more than the limit of %d seconds", MAX_SECONDS) end
  next_clock = steps + STEPS_PER_CLOCK
end

---Pays for making or scanning a string.
---@param bytes number
function limits.spend_bytes(bytes)
  if bytes > MAX_BYTES then limits.fail("a text is longer than the limit of 16 MiB") end
  limits.spend(1 + bytes / BYTES_PER_STEP)
end

---@param parts string[]
---@param separator? string
---@return string
function limits.concat(parts, separator)
  local bytes = #(separator or "") * math.max(0, #parts - 1)
  for i = 1, #parts do
    bytes = bytes + #parts[i]
  end
  limits.spend(#parts)
  limits.spend_bytes(bytes)
  return table.concat(parts, separator)
end

---A function that recurses calls this first, and returns through `leave`.
function limits.enter()
  depth = depth + 1
  if depth > MAX_DEPTH then limits.fail("it nests deeper than the limit of %d levels", MAX_DEPTH) end
  limits.spend(1)
end

---@param ... any
---@return any ...
function limits.leave(...)
  depth = depth - 1
  return ...
end

return limits
