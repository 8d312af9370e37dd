-- How far a download or a load is, on standard error: as a bar on a terminal, and elsewhere as a line now and then.
local core = require "moe.core"
local variables = require "moe.hf.variables"

local MIN_SHOWN_BYTES = 2 ^ 20

---@param label string
---@param size? integer In bytes.
---@return fun(done: integer)
return function(label, size)
  if (size or 0) < MIN_SHOWN_BYTES or variables.is_on("HF_HUB_DISABLE_PROGRESS_BARS") then
    return function() end
  end
  local width, started, shown_at = core.terminal_width(2), core.clock(), -math.huge
  local first, shown
  return function(done)
    local now = core.clock()
    if done == shown or done < size and now - shown_at < (width and 0.1 or 5) then return end
    shown_at, first, shown = now, first or done, done
    local line = ("%s: %.0f of %.0f MB"):format(label:gsub("%c", " "), done / 1e6, size / 1e6)
    -- A resumed download starts with bytes that took no time.
    if done > first then line = ("%s, %.1f MB/s"):format(line, (done - first) / 1e6 / math.max(now - started, 1e-3)) end
    if not width then return io.stderr:write(line, "\n") end
    local filled = math.floor(24 * done / size)
    line = ("[%s%s] %s"):format(("#"):rep(filled), ("."):rep(24 - filled), line)
    io.stderr:write("\r", line:sub(1, width - 1), "\27[K", done == size and "\n" or "")
  end
end
