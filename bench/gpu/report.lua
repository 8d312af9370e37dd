-- Prints the GPU benchmark's tables, and judges its results.
local timing = require "timing"

---@class bench.GpuResult
---@field way? string
---@field is_peer? boolean
---@field forward_ms? number
---@field step_ms? number Both passes, a whole training step, or one token.
---@field peak_bytes? number Weights and gradients included.
---@field check? string What the result was compared with, and how far off it was.
---@field paths? string The fast paths that ran.
---@field loss? number After a few steps from one seed, so all our ways must agree on it.
---@field parameters? integer Both sides must agree on it.
---@field skipped? string
---@field problem? string

local report = {}

local ROW = "  %-34s %10s %10s %17s %8s  %s"
local MAX_LOSS_DIFFERENCE = 0.01

local function print_row(...) print((ROW:format(...):gsub("%s+$", ""))) end

local function figure(format, value) return value and format:format(value) or "-" end

---@param workload bench.GpuWorkload
function report.heading(workload)
  print(("\n%s: %s"):format(workload.name, workload.kind.describe(workload.sizes)))
  print_row("way", "forward ms", "step ms", workload.kind.RATE, "peak MB", "check; fast paths")
end

local function disagreement(result, other)
  if result.parameters and other.parameters and result.parameters ~= other.parameters then
    return ("%d parameters, but %d in '%s'"):format(result.parameters, other.parameters, other.way)
  end
  if result.loss and other.loss and math.abs(result.loss / other.loss - 1) > MAX_LOSS_DIFFERENCE then
    return ("a loss of %.4f, but %.4f in '%s'"):format(result.loss, other.loss, other.way)
  end
end

---Prints a result, after setting its `problem` if it disagrees with one before it.
---@param workload bench.GpuWorkload
---@param result bench.GpuResult
---@param earlier bench.GpuResult[]
function report.row(workload, result, earlier)
  for _, other in ipairs(earlier) do
    result.problem = result.problem or disagreement(result, other)
  end
  local remark = result.problem and "FAILED: " .. result.problem or result.skipped and "skipped: " .. result.skipped
  if not result.step_ms then return print(("  %-34s %s"):format(result.way, remark)) end
  print_row(
    result.way,
    figure("%.3f", result.forward_ms),
    figure("%.3f", result.step_ms),
    workload.kind.rate(workload.sizes, result),
    figure("%.0f", result.peak_bytes and result.peak_bytes / 1e6),
    (remark or result.check or "") .. (result.paths and "; " .. result.paths or "")
  )
end

---@param workload bench.GpuWorkload
function report.published(workload)
  for _, system in ipairs(workload.published or {}) do
    print_row(system[1] .. ", published, H100", "-", "-", system[2], "-", "")
  end
end

local function is_measured(result) return result ~= nil and result.step_ms ~= nil and not result.problem end

-- A layer by the default way, which is the first result, against PyTorch and against its aim.
local function judge(workload, results)
  local ours, peer = results[1], results[2]
  if not is_measured(ours) then return timing.verdict(false, "%s has no right result to judge", workload.name) end
  if is_measured(peer) and peer.is_peer then
    local forward, step = peer.forward_ms / ours.forward_ms, peer.step_ms / ours.step_ms
    local text = "%s beats PyTorch's grouped_mm: %.2f times as fast forward, and %.2f in both passes"
    timing.verdict(forward > 1 and step > 1, text, workload.name, forward, step)
  else
    print(("not judged: %s has no result from PyTorch's grouped_mm"):format(workload.name))
  end
  local forward, backward = workload.kind.tflops(workload.sizes, ours)
  local text, aim = "%s reaches %d / %d TFLOP/s, the aim for an H100: it makes %.0f / %.0f", workload.aim
  timing.verdict(forward >= aim[1] and backward >= aim[2], text, workload.name, aim[1], aim[2], forward, backward)
end

---Prints the verdicts on speed, and what has failed.
---@param chosen bench.GpuWorkload[]
---@param results table<string, bench.GpuResult[]>
---@return boolean passed Whether every way ran and was right, however slowly.
function report.conclude(chosen, results)
  local failures = {}
  for _, workload in ipairs(chosen) do
    if workload.aim then judge(workload, results[workload.name]) end
    for _, result in ipairs(results[workload.name]) do
      failures[#failures + 1] = result.problem and ("%s (%s)"):format(workload.name, result.way)
    end
  end
  print(#failures == 0 and "Every result passed its check." or "FAILED: " .. table.concat(failures, ", "))
  return #failures == 0
end

return report
