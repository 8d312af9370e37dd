-- Learning-rate schedules. A schedule gives the factor on the rate for step 1, 2, ...; its optimizer advances it.
local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local schemas = require "moe.util.schemas"

---@class moe.Schedule
---@field position integer The steps taken so far.
---@field package _shape fun(step: integer): number
---@operator call(integer): number
local Schedule = {}
Schedule.__index = Schedule

function Schedule:__call(step) return self._shape(step) end

---The factor for the next step.
---@return number
function Schedule:factor() return check.value("schedule", "the factor", "nonnegative", self(self.position + 1)) end

---@return { position: integer }
function Schedule:state_dict() return { position = self.position } end

---@param state { position: integer }
function Schedule.check_state_dict(_, state)
  check.value("schedule", "the position", "natural", check.value("schedule", "the state", "table", state).position)
end

---@param state { position: integer }
function Schedule:load_state_dict(state)
  self:check_state_dict(state)
  self.position = state.position
end

arguments.limit(Schedule)

local schedule = {}

---A schedule from any function of the step.
---@param shape moe.Schedule|fun(step: integer): number
---@return moe.Schedule
function schedule.from(shape)
  if getmetatable(shape) == Schedule then
    return shape --[[@as moe.Schedule]]
  end
  return setmetatable({ position = 0, _shape = check.value("schedule", "the argument", "callable", shape) }, Schedule)
end

local WARMUP = { warmup = { "natural", 0 } }
schemas.register(WARMUP, "moe.optim.schedule.constant", "moe.optim.schedule.inverse_sqrt")
local DECAY = check.merge(WARMUP, { steps = { "count", required = true }, min_factor = { "fraction", 0 } })
schemas.register(DECAY, "moe.optim.schedule.cosine", "moe.optim.schedule.linear")

local function after_warmup(warmup, shape)
  return schedule.from(function(step)
    if type(step) ~= "number" then check.fail("schedule: the step must be a number, not %s", check.describe(step)) end
    return step <= warmup and step / warmup or shape(step)
  end)
end

-- `fall` maps the share of the decay that has passed, from 0 to 1, to a factor from 1 to 0.
local function decay(name, fall, options)
  local o = check.options(name, DECAY, options)
  return after_warmup(o.warmup, function(step)
    local passed = math.min(1, (step - 1 - o.warmup) / math.max(1, o.steps - o.warmup))
    return o.min_factor + (1 - o.min_factor) * fall(passed)
  end)
end

---Rises in a line over `warmup` steps, then stays at 1.
---@param options? { warmup: integer? }
---@return moe.Schedule
function schedule.constant(options)
  return after_warmup(check.options("constant", WARMUP, options).warmup, function() return 1 end)
end

---After the warm-up, falls along half a cosine to reach `min_factor` when `steps` steps are done.
---@param options { steps: integer, warmup: integer?, min_factor: number? }
---@return moe.Schedule
function schedule.cosine(options)
  return decay("cosine", function(passed) return (1 + math.cos(math.pi * passed)) / 2 end, options)
end

---The same, in a line.
---@param options { steps: integer, warmup: integer?, min_factor: number? }
---@return moe.Schedule
function schedule.linear(options)
  return decay("linear", function(passed) return 1 - passed end, options)
end

---After the warm-up, falls as 1/√step.
---@param options? { warmup: integer? }
---@return moe.Schedule
function schedule.inverse_sqrt(options)
  local warmup = check.options("inverse_sqrt", WARMUP, options).warmup
  return after_warmup(warmup, function(step) return math.sqrt(math.max(1, warmup) / step) end)
end

return schedule
