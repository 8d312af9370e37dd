-- The time and the memory of a step.
local moe = require "moe"
local timing = require "timing"

local MIN_ROUNDS = 3

---@class bench.Stopwatch
---@field seconds number Spent on each measurement.
---@field repeats integer Calls between two waits for the device.
local Stopwatch = {}
Stopwatch.__index = Stopwatch

---@param step function
---@return number
function Stopwatch:best_ms(step)
  local function repeated()
    for _ = 1, self.repeats do
      step()
    end
  end
  return timing.best_ms({ repeated }, self.seconds, self.seconds > 0 and MIN_ROUNDS or 1) / self.repeats
end

---Times a step, and finds the most memory that one takes after the first. A graph holds its memory all the time.
---@param step function
---@param result? bench.GpuResult To add these to.
---@return bench.GpuResult
function Stopwatch:measure(step, result)
  result = result or {}
  step()
  collectgarbage()
  collectgarbage()
  moe.reset_peak_memory()
  step()
  result.peak_bytes = moe.memory().peak
  result.step_ms = self:best_ms(step)
  return result
end

---@return bench.Stopwatch
return function(seconds, repeats) return setmetatable({ seconds = seconds, repeats = repeats }, Stopwatch) end
