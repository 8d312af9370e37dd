-- The GPU benchmark:  ./run bench/gpu.lua [WORKLOAD...]
-- Each way of running a workload, PyTorch's too, has a process and a time limit of its own, and is printed at once.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local catalog = require "gpu.catalog"
local json = require "dkjson"
local moe = require "moe"
local process = require "gpu.process"
local report = require "gpu.report"
local timing = require "timing"

local PEER_WEIGHT = 3 -- PyTorch takes longer to start, and tries all its ways in one process.

local parser = argparse("./run bench/gpu.lua", "Times and checks luamoe's ways on a GPU, beside PyTorch.")
parser:argument("workload", table.concat(catalog.NAMES, ", ") .. " or TOKENS,D_MODEL,D_FF,EXPERTS,K."):args("*")
parser:option("--seconds", "Time spent on each measurement.", "1", tonumber)
parser:option("--repeats", "Calls between two waits for the device.", "4", tonumber)
parser:option("--batch", "Images in a step of the ViT.", nil, tonumber)
parser:option("--layers", "Layers of the decoders, for a GPU with under 80 GB.", nil, tonumber)
parser:option("--time-limit", "Seconds for the whole run.", "3600", tonumber)
parser:flag("--tiny", "Shrink the workloads to what the emulator can run.")
parser:flag("--alone", "Leave PyTorch out.")
parser:option("--peer-device", "PyTorch's device, if it is not ours.")
parser:option("--label", "What the report calls the device.")
local args = parser:parse()
local deadline = moe.clock() + args.time_limit

---@type bench.GpuWorkload[]
local chosen = {}
for i, name in ipairs(#args.workload > 0 and args.workload or catalog.NAMES) do
  local workload, problem = catalog.find(name, args)
  chosen[i] = workload or parser:error(problem)
end

local device, path_names = process.survey()
local peer_device = args.peer_device or device
local python = args.alone and ""
  or timing.last_line_of(process.as_on_host { folder .. "/../tools/find-pytorch", peer_device })

local weight_left = 0
for _, workload in ipairs(chosen) do
  weight_left = weight_left + #workload.kind.WAYS + (python ~= "" and PEER_WEIGHT or 0)
end

---@param workload bench.GpuWorkload
local function run_workload(workload)
  local results = {}
  local function record(result)
    results[#results + 1] = result
    report.row(workload, result, results)
  end
  local function run(name, words, weight, request)
    request.kind, request.sizes = workload.kind_name, workload.sizes
    request.seconds, request.repeats = args.seconds, args.repeats
    words[#words + 1] = json.encode(request)
    weight_left = weight_left - weight
    local problem = process.run(words, process.time_limit(deadline, weight, weight_left), record)
    if problem then record { way = name, problem = problem } end
  end

  report.heading(workload)
  for i, way in ipairs(workload.kind.WAYS) do
    local ours = process.with_only(way.paths or {}, path_names, { "luajit", folder .. "/gpu/measure.lua" })
    run(way.name, ours, 1, { way = i })
    if i == 1 and python ~= "" then -- The default and PyTorch say the most, so they come first.
      run("PyTorch", process.as_on_host { python, folder .. "/gpu_peer.py" }, PEER_WEIGHT, { device = peer_device })
    end
  end
  report.published(workload)
  return results
end

io.stdout:setvbuf("line")
print(("On %s%s."):format(args.label or device, args.tiny and ", at tiny sizes" or ""))
local results = {}
for _, workload in ipairs(chosen) do
  results[workload.name] = run_workload(workload)
end
print(args.tiny and "\nAt tiny sizes, these verdicts on speed mean nothing:" or "")
os.exit(report.conclude(chosen, results) and 0 or 1)
