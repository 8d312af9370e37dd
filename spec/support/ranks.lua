-- Starting scripts as several real processes.
local assert = require "luassert"
local support = require "spec.support"

local ranks = { TIMED_OUT = 124 }

-- Open MPI never frees what its plugins allocate, and unloads them before the leaks could be told from ours.
ranks.SETTINGS = "env -u MOE_THREADS ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 MOE_TIMEOUT=120"
  .. ' LUA_PATH="./?/init.lua;$LUA_PATH"'

-- Returns the job's output and status. `how` may have `device` and `env`.
function ranks.start(count, arguments, how)
  how = how or {}
  local device = how.device == "cuda" and support.emulator and "cuda-emulated" or how.device or "cpu"
  local command = "%s %s timeout 400 ./run -n %d --device %s %s </dev/null"
  return support.shell(command:format(ranks.SETTINGS, how.env or "", count, device, arguments))
end

-- Runs the tests of a file in spec/distributed/ranks on every rank. `arguments` follow its name.
function ranks.pass(count, name, arguments, how)
  local output, status = ranks.start(count, ("spec/distributed/ranks/%s.lua %s"):format(name, arguments or ""), how)
  assert(status == 0, output)
  assert(select(2, output:gsub("rank %d+: [1-9]%d* passed\n", "")) == count, output)
  return output
end

return ranks
