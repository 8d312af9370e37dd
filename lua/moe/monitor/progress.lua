local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

---A bar on a terminal, and a plain line now and then anywhere else. Among ranks, only rank 0 shows anything.
---@class moe.Progress
---@field package _options table
---@field package _width? integer The terminal's, if there is one.
---@field package _started number
---@field package _shown_at number
---@field package _items number
---@field package _drawn? boolean Whether a bar is on the current line.
local Progress = {}
Progress.__index = Progress

local is_shown = core.job().rank == 0

local BAR_WIDTH, REDRAW_SECONDS, LINE_SECONDS = 24, 0.1, 5

local function clock_text(seconds)
  seconds = math.ceil(seconds)
  local hours, rest = math.floor(seconds / 3600), ("%02d:%02d"):format(math.floor(seconds / 60) % 60, seconds % 60)
  return hours > 0 and hours .. ":" .. rest or rest
end

---Notes that `done` steps are finished. `status` is called only when something is shown, so it may wait for a device,
---but not for other ranks.
---@param done integer
---@param items number Handled since the last update.
---@param status? fun(): string
function Progress:update(done, items, status)
  check.value("update", "done", "natural", done)
  check.value("update", "items", "nonnegative", items)
  if status then check.value("update", "status", "callable", status) end
  if not is_shown then return end
  local o, now = self._options, core.clock()
  self._items = self._items + items
  if done < o.total and now - self._shown_at < (self._width and REDRAW_SECONDS or LINE_SECONDS) then return end
  self._shown_at = now
  local note, elapsed = status and tostring((status())) .. "  " or "", core.clock() - self._started
  local left = clock_text(elapsed / math.max(1, done - o.done) * math.max(0, o.total - done))
  local text = ("%s %d/%d  %s%.0f %s/s  %s left"):format(
    o.label,
    done,
    o.total,
    note,
    self._items / elapsed,
    o.unit,
    left
  )
  if self._width then
    local room = math.max(0, math.min(BAR_WIDTH, self._width - #text - 4))
    local filled = math.floor(room * math.min(1, done / o.total))
    local line = ("[%s%s] %s"):format(("#"):rep(filled), ("."):rep(room - filled), text)
    io.stdout:write("\r", line:sub(1, self._width - 1), "\27[K")
    self._drawn = true
  else
    io.stdout:write(text, "\n")
  end
  io.stdout:flush()
end

---Prints a line without breaking the bar.
---@param line string
function Progress:print(line)
  check.value("print", "the line", "string", line)
  if not is_shown then return end
  io.stdout:write(self._drawn and "\r\27[K" or "", line, "\n")
  io.stdout:flush()
  self._drawn = false
end

---Ends the bar's line.
function Progress:finish()
  if self._drawn then io.stdout:write("\n") end
  self._drawn = false
end

arguments.limit(Progress)

local OPTIONS = {
  total = { "count", required = true },
  done = { "natural", 0 },
  unit = { "string", "items" },
  label = { "string", "step" },
}
schemas.register(OPTIONS, "moe.Progress")

---@param options { total: integer, done: integer?, unit: string? } `done` is where a resumed run starts, and `label`
---names what it counts.
---@return moe.Progress
return function(options)
  local now = core.clock()
  local self = { _options = check.options("Progress", OPTIONS, options), _started = now, _shown_at = now, _items = 0 }
  self._width = os.getenv("TERM") ~= "dumb" and core.terminal_width(1) or nil
  return setmetatable(self, Progress)
end
