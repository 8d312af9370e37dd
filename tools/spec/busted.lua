-- Runs one share of the tests:  busted.lua INDEX COUNT PROGRESS_LOG [BUSTED ARGS]
-- A run that is not shared has "-" for its progress log. A helper among its arguments takes the place of ours.
local index, count = tonumber(table.remove(arg, 1)), tonumber(table.remove(arg, 1))
local log_path = table.remove(arg, 1)

-- By name and not by turn, which would give one share all the slow tests of a list that alternates devices.
local function is_ours(name)
  local hash = 0
  for i = 1, #name do
    hash = (hash * 131 + name:byte(i)) % 1000003
  end
  return hash % count == index
end

-- Notes each test's start and each failure as it happens, for a run that never reaches its report.
local function log_progress(busted)
  local log, full_name = assert(io.open(log_path, "w")), require "busted.outputHandlers.base"().getFullName
  local function note(...)
    log:write(...)
    log:flush()
    return nil, true
  end
  busted.subscribe({ "test", "start" }, function(test) return note("started: ", full_name(test), "\n") end)
  for _, kind in ipairs { "failure", "error" } do
    busted.subscribe({ kind }, function(test, _, message)
      local text = type(message) == "table" and message.message or message
      return note("failed: ", full_name(test), "\n  ", tostring(text):sub(1, 500), "\n")
    end)
  end
end

-- busted keeps only a test's last `finally`. This has it run them all, the last first.
local function keep_every_finally(test)
  local replace, cleanups = test.env.finally, {}
  local function clean_up()
    for i = #cleanups, 1, -1 do
      cleanups[i]()
    end
  end
  function test.env.finally(cleanup)
    table.insert(cleanups, cleanup)
    replace(clean_up)
  end
  return nil, true
end

-- A helper is the one hook that busted calls after it has started and before it reads the specs.
package.preload.share = function()
  local busted = require "busted"
  for _, kind in ipairs { "it", "pending" } do
    busted.subscribe({ "register", kind }, function(name) return nil, is_ours(name) end, { priority = 1 })
  end
  busted.subscribe({ "test", "start" }, keep_every_finally, { predicate = function(test) return test.env end })
  if log_path ~= "-" then log_progress(busted) end
end
table.insert(arg, 1, "--helper=share")
table.insert(arg, 1, "--ignore-lua")

require "busted.runner" { standalone = false }
