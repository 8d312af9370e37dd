-- How a benchmark knows that what it timed was right. Each function writes its finding into a result.
local checks = {}

-- bfloat16 rounds to 0.4%, a few times over. A wrong tile, row or expert is off by far more.
local MAX_ERROR = 0.02

---@param result bench.GpuResult
---@param is_right boolean
---@param finding string
---@return bench.GpuResult
function checks.note(result, is_right, finding)
  result.check, result.problem = finding, not is_right and finding or nil
  return result
end

---Compares tensors, by the norm of their difference, with what plain float32 operations made.
---@param result bench.GpuResult
---@param compared { [1]: string, [2]: moe.Tensor, [3]: moe.Tensor }[] A name, what was got and what is wanted.
---@return bench.GpuResult
function checks.compare(result, compared)
  local worst, worst_name = -1, nil
  for _, entry in ipairs(compared) do
    local name, got, wanted = entry[1], entry[2]:detach():float(), entry[3]:detach():float()
    local off = ((got - wanted):norm() / wanted:norm()):item()
    off = off ~= off and math.huge or off
    if off > worst then
      worst, worst_name = off, name
    end
  end
  return checks.note(result, worst < MAX_ERROR, ("off by %.2f%% in %s"):format(100 * worst, worst_name))
end

---Takes a few steps on one batch, which must lower its loss.
---@param step fun(): moe.Tensor
---@return bench.GpuResult
function checks.learns(step)
  local losses = {}
  for i = 1, 3 do
    losses[i] = step():item()
  end
  local first, last = losses[1], losses[#losses]
  return checks.note({ loss = last }, last < first, ("loss %.3f to %.3f"):format(first, last))
end

return checks
