-- What counts as a finding in Lua: an error that the library did not mean to raise, or a slow input. Each kind is
-- reported once and the run goes on. Crashes, leaks and large allocations are left to libFuzzer and the sanitizers.
local core = require "moe.core"

local findings = {}

local MAX_SECONDS = 2 -- Of processor time, so that a busy machine makes no difference.

local is_ours = {}
for _, member in pairs(core) do
  for _, inner in pairs(type(member) == "table" and member or { member }) do
    is_ours[inner] = type(inner) == "function"
  end
end

local found, latest_error

---Notes a finding for the input that is being read.
---@param kind string
---@param details string
function findings.note(kind, details) found = found or { kind = kind, details = details } end

local function on_error(message)
  local raiser = debug.getinfo(2, "f").func
  local is_passed_on = raiser == error and latest_error and tostring(message):find(tostring(latest_error), 1, true)
  if not (is_ours[raiser] or is_passed_on) then
    local text = tostring(message)
    findings.note(text:match("^.-:%d+:") or text, debug.traceback(text, 2))
  end
  latest_error = message
  return message
end

-- The library catches some errors and rewords them, so each is judged where it is raised.
rawset(_G, "pcall", function(fn, ...) return xpcall(fn, on_error, ...) end)

local reported, count = {}, 0

---@param folder string Where an input with a new kind of finding goes.
---@param run fun(input: string)
---@param input string
function findings.judge(folder, run, input)
  local started = os.clock()
  found = nil
  local ran, message = pcall(run, input)
  if not ran then findings.note("the target", "the target has failed: " .. tostring(message)) end
  local seconds = os.clock() - started
  if seconds > MAX_SECONDS then findings.note("slow", ("%d bytes took %.1f s"):format(#input, seconds)) end
  if not found or reported[found.kind] then return end
  reported[found.kind], count = true, count + 1
  local path = ("%s/lua-%d-%d"):format(folder, os.time(), count)
  local file = assert(io.open(path, "wb"))
  file:write(input)
  file:close()
  io.stderr:write(("finding in %s: %s\n"):format(path, found.details))
end

return findings
