-- Runs each measurement in a process of its own, so that a crash or a hang loses no other.
local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"

local process = {}

local MAX_SHARES = 5
local TIMED_OUT, KILLED = 124, 137

local function after(prefix, words)
  for _, word in ipairs(words) do
    prefix[#prefix + 1] = word
  end
  return prefix
end

---A command with the host's own path of libraries. A bundle's could give PyTorch another cuBLAS than its own.
---@param words string[]
---@return string[]
function process.as_on_host(words)
  local path = os.getenv("MOE_HOST_LIBRARY_PATH")
  return path and after({ "env", "LD_LIBRARY_PATH=" .. path }, words) or words
end

---A command in which no fast path but those `allowed` is used, or checked. The user's own settings hold for those.
---@param allowed string[]
---@param names string[] Of all the paths.
---@param words string[]
---@return string[]
function process.with_only(allowed, names, words)
  local settings, is_allowed = { (os.getenv("MOE_FAST_PATHS") or ""):match(".+") }, {}
  for _, name in ipairs(allowed) do
    is_allowed[name] = true
  end
  for _, name in ipairs(names) do
    settings[#settings + 1] = not is_allowed[name] and name .. "=off" or nil
  end
  return after({ "env", "MOE_FAST_PATHS=" .. table.concat(settings, ",") }, words)
end

---Asks another process, so that this one holds none of the device's memory.
---@return string device The default one.
---@return string[] names Of its fast paths, none of which is run.
function process.survey()
  local script = [[local moe, names = require "moe", {}
    for name in pairs(moe.fast_paths()) do names[#names + 1] = name end
    table.sort(names)
    print(require("dkjson").encode { moe.default_device(), names })]]
  local answer = json.decode(timing.last_line_of { "env", "MOE_FAST_PATHS=all=off", "luajit", "-e", script })
  return answer[1], answer[2]
end

---A process may take several times its share of the time that is left, but one that hangs leaves some for the rest.
---@param deadline number By `moe.clock`.
---@param weight number
---@param later_weight number Of all the processes after it.
---@return number seconds
function process.time_limit(deadline, weight, later_weight)
  return (deadline - moe.clock()) * MAX_SHARES * weight / (MAX_SHARES * weight + later_weight)
end

---Runs a command that prints its results as lines of JSON. Its other output is passed on.
---@param words string[]
---@param seconds number
---@param receive fun(result: table) Called for each result as it comes.
---@return string? problem
function process.run(words, seconds, receive)
  if seconds < 0.001 then return "no time was left for it" end
  local command = after({ "timeout", "--foreground", "--kill-after=3", ("%.3f"):format(seconds) }, words)
  local pipe, status = assert(io.popen(timing.quoted(command) .. " </dev/null; printf '\\nstatus %d\\n' $?")), nil
  for line in pipe:lines() do
    status = tonumber(line:match("^status (%d+)$"))
    local result = line:find("^{") and json.decode(line)
    if result then
      receive(result)
    elseif not status and line ~= "" then
      print(line)
    end
  end
  pipe:close()
  if status == TIMED_OUT then return ("stopped after %.0f s"):format(seconds) end
  if status == KILLED then return ("killed, for lack of memory or after %.0f s"):format(seconds) end
  return status ~= 0 and ("ended with status %s"):format(status) or nil
end

return process
