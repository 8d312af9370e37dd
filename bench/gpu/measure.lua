-- One of our ways on one workload:  measure.lua REQUEST. bench/gpu.lua writes the request and reads the answer.
package.path = arg[0]:match("^(.*)/") .. "/../?.lua;" .. package.path

local Stopwatch = require "gpu.stopwatch"
local json = require "dkjson"
local moe = require "moe"

local request = json.decode(arg[1])
---@type bench.GpuKind
local kind = require("gpu." .. request.kind)
local way = kind.WAYS[request.way]

local function paths_taken()
  local names = {}
  for name, path in pairs(moe.fast_paths()) do
    names[#names + 1] = path.calls > 0 and name or nil
  end
  table.sort(names)
  return names[1] and table.concat(names, ", ")
end

---@return bench.GpuResult
local function measure()
  local needed = way.needs and (moe.fast_paths()[way.needs] or { state = "absent from this device" })
  if needed and needed.state ~= "passed" and needed.state ~= "forced_on" then
    return { skipped = ("%s is %s%s"):format(way.needs, needed.state, needed.reason and ": " .. needed.reason or "") }
  end
  moe.set_expert_gemm(way.gemm or "auto")
  moe.use_deterministic_algorithms(not way.nondeterministic)
  moe.seed(0)
  local result = kind.measure(request.sizes, way, Stopwatch(request.seconds, request.repeats))
  result.paths = paths_taken()
  return result
end

local ok, result = pcall(measure)
result = ok and result or { problem = tostring(result):match("[^\n]*") }
result.way = way.name
print(json.encode(result))
