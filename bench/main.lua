-- ./run bench: times each side in a process of its own, in turns, and compares the best times.
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local argparse = require "argparse"
local json = require "dkjson"
local moe = require "moe"
local timing = require "timing"
local workloads = require "workloads"

---@class bench.Request
---@field device string
---@field workloads bench.Workload[]
---@field seconds number How long to time each way of writing a workload.
---@field compile? boolean

---@class bench.Result
---@field ms table<string, number> The time of a step, for each way of writing it.
---@field parameters integer

---@class bench.Side
---@field command string[]
---@field name? string
---@field best table<string, { ms: number, way: string, parameters: integer }> By workload.

local MEMORY_TARGET_MB = 400

local fail, last_line_of = timing.fail, timing.last_line_of

---@param side bench.Side
---@param request bench.Request
local function take_turn(side, request)
  local answer = json.decode(last_line_of { side.command[1], side.command[2], json.encode(request) })
  side.name = answer.name
  for name, result in pairs(answer.results) do
    for way, ms in pairs(result.ms) do
      local best = side.best[name]
      if not best or ms < best.ms then side.best[name] = { ms = ms, way = way, parameters = result.parameters } end
    end
  end
end

---@param chosen bench.Workload[]
---@param ours bench.Side
---@param peer bench.Side
local function print_comparison(chosen, ours, peer)
  local ROW = "%-22s %12s %12s %7s  %s"
  local targets = {}
  print(ROW:format("workload", "luamoe ms", "PyTorch ms", "ratio", "PyTorch's best way"))
  for _, workload in ipairs(chosen) do
    local name, our, their = workload.name, ours.best[workload.name], peer.best[workload.name]
    local our_ms = ("%.3f"):format(our.ms)
    if not their then
      print(ROW:format(name, our_ms, "-", "-", "not measured"))
    elseif our.parameters ~= their.parameters then
      fail("%s has %d parameters here, but %d in PyTorch", name, our.parameters, their.parameters)
    else
      local ratio = their.ms / our.ms
      print(ROW:format(name, our_ms, ("%.3f"):format(their.ms), ("%.2f"):format(ratio), their.way))
      if workload.target then table.insert(targets, { name, ratio, workload.target }) end
    end
  end
  for _, target in ipairs(targets) do
    local message = "%s is %.2f times as fast as PyTorch; the target is at least %g"
    timing.verdict(target[2] >= target[3], message, unpack(target))
  end
end

---@param chosen bench.Workload[]
local function compare_speed(chosen, args)
  local request = { device = moe.default_device(), workloads = chosen, seconds = args.seconds, compile = args.compile }
  local python = args.alone and "" or last_line_of { folder .. "/../tools/find-pytorch", request.device }
  local ours = { command = { "luajit", folder .. "/ours.lua" }, best = {} }
  local peer = { command = { python, folder .. "/peer.py" }, best = {} }
  for round = 1, args.rounds do
    io.stderr:write(("bench: round %d of %d\n"):format(round, args.rounds))
    take_turn(ours, request)
    if python ~= "" then take_turn(peer, request) end
  end
  local device = args.label or request.device
  print(
    ("luamoe %s on %s; float32 unless a row names its type"):format(
      peer.name and "beside " .. peer.name or "alone",
      device
    )
  )
  print_comparison(chosen, ours, peer)
end

---The whole Fashion-MNIST example, on the CPU: a GPU's libraries alone would fill the target.
local function check_memory()
  local script, out = folder .. "/../examples/train.lua", last_line_of { "mktemp", "-d" }
  local bytes = last_line_of { "env", "MOE_DEVICE=cpu", "luajit", folder .. "/memory.lua", script, "--out", out }
  last_line_of { "rm", "-r", out }
  local peak, message =
    tonumber(bytes) / 1e6, "the Fashion-MNIST example peaks at %.0f MB resident; the target is under %d"
  timing.verdict(peak < MEMORY_TARGET_MB, message, peak, MEMORY_TARGET_MB)
end

local function matching(pattern, description)
  return function(text) return text:match(pattern) and tonumber(text), ("'%s' is not %s"):format(text, description) end
end

local parser = argparse("./run bench", "Times luamoe beside PyTorch, and fails if a target is missed.")
parser
  :argument(
    "workload",
    "small, fine, coarse, decode, vit, embedding, memory or TOKENS,D_MODEL,D_FF,EXPERTS,K. Add :bfloat16 to a layer."
  )
  :args("*")
parser:option("--rounds", "Turns for each side.", "3", matching("^[1-9]%d*$", "a positive whole number"))
parser:option("--seconds", "Time spent on each measurement.", "2", matching("^[%d.]+$", "a number of seconds"))
parser:flag("--compile", "Let PyTorch try torch.compile too.")
parser:flag("--alone", "Leave PyTorch out.")
parser:option("--label", "What the table calls the device.")
local args = parser:parse()

local timed, wants_memory = {}, false
for _, name in ipairs(#args.workload > 0 and args.workload or workloads.DEFAULT) do
  if name == "memory" then
    wants_memory = true
  else
    local workload, problem = workloads.parse(name)
    table.insert(timed, workload or parser:error(problem))
  end
end
if #timed > 0 then compare_speed(timed, args) end
if wants_memory then check_memory() end
timing.finish()
