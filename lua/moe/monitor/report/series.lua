-- Values over the steps of a run, in bounded memory: each point is the mean of a run of neighbouring samples.

---@class moe.Series
---@field last number[] The latest sample.
---@field package _sums { count: integer, [integer]: number }[] Of the step, and then of each value.
---@field package _run integer How many samples a sum takes.
local Series = {}
Series.__index = Series

local MAX_POINTS = 400

jit.on(true, true) -- See moe/util/interpreted.lua.

-- Sums of each `run` neighbours.
local function merged(sums, run)
  local fewer = {}
  for i, sum in ipairs(sums) do
    local position = math.ceil(i / run)
    local total = fewer[position] or { count = 0 }
    for j = 1, #sum do
      total[j] = (total[j] or 0) + sum[j]
    end
    fewer[position], total.count = total, total.count + sum.count
  end
  return fewer
end

---@param step integer
---@param values number[]
function Series:add(step, values)
  local sum = self._sums[#self._sums]
  if not sum or sum.count == self._run then
    if #self._sums == MAX_POINTS then
      self._sums, self._run = merged(self._sums, 2), 2 * self._run
    end
    sum = { 0, count = 0 }
    table.insert(self._sums, sum)
  end
  sum[1], sum.count, self.last = sum[1] + step, sum.count + 1, values
  for j = 1, #values do
    sum[j + 1] = (sum[j + 1] or 0) + values[j]
  end
end

---At most `limit` points, each a step and then the values.
---@param limit integer
---@return number[][]
function Series:points(limit)
  local points = merged(self._sums, math.ceil(#self._sums / limit))
  for _, point in ipairs(points) do
    for j = 1, #point do
      point[j] = point[j] / point.count
    end
  end
  return points
end

---@return moe.Series
return function() return setmetatable({ last = {}, _sums = {}, _run = 1 }, Series) end
