-- Runs the self-check of each fast path in a process of its own:  self_checks.lua SECONDS
package.path = arg[0]:match("^(.*)/") .. "/../?.lua;" .. package.path

local moe = require "moe"
local process = require "gpu.process"

local REPORT = [[print(require("dkjson").encode(require("moe").fast_paths()))]]

local deadline = moe.clock() + assert(tonumber(arg[1]), "give the seconds for all the checks")
local _, names = process.survey()
local passed = true
io.stdout:setvbuf("line")
for i, name in ipairs(names) do
  -- A backward path is checked on what its forward path has made.
  local allowed, path = { name, (name:gsub("_backward$", "")) }, nil
  local seconds = process.time_limit(deadline, 1, #names - i)
  local problem = process.run(
    process.with_only(allowed, names, { "luajit", "-e", REPORT }),
    seconds,
    function(paths) path = paths[name] end
  )
  path = not problem and path or { state = "failed", reason = problem }
  print(("  %-26s %s%s"):format(name, path.state, path.reason and ": " .. path.reason or ""))
  passed = passed and path.state ~= "failed"
end
os.exit(passed and 0 or 1)
