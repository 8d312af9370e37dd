-- Statistics of routing. They are worked out from the counts that a plan has anyway, and only when asked for.
local check = require "moe.util.check"

local stats = {}

---@class moe.RoutingStats
---@field routes integer Before dropping.
---@field load number[] Each expert's share of them; expert e is entry e + 1.
---@field dropped number The share that was dropped.
---@field entropy number Of the load, in nats: log(experts) when it is even.
---@field imbalance number The largest distance of a load from the mean load, over the mean load.

local function sum_of(plans, field)
  local total
  for _, plan in ipairs(plans) do
    if getmetatable(plan) ~= "moe.Plan" then check.fail("stats: expected a plan, got %s", check.describe(plan)) end
    total = total and total + plan[field] or plan[field]
  end
  return total or check.fail("stats: there are no plans")
end

---The statistics of some plans for the same experts, taken together. It waits for the device.
---@param plans moe.Plan[]
---@return moe.RoutingStats
function stats.of(plans)
  local demand = sum_of(check.value("stats", "the argument", "table", plans), "demand") --[[@as moe.Tensor]]
  local counts = sum_of(plans, "counts") --[[@as moe.Tensor]]
  local routes, load = demand:sum():item(), demand:totable()
  local result = { routes = routes, load = load, entropy = 0, imbalance = 0 }
  result.dropped = (routes - counts:sum():item()) / math.max(1, routes)
  for i = 1, routes > 0 and #load or 0 do
    load[i] = load[i] / routes
    result.entropy = result.entropy - (load[i] > 0 and load[i] * math.log(load[i]) or 0)
    result.imbalance = math.max(result.imbalance, math.abs(load[i] * #load - 1))
  end
  return result
end

local BARS, MAX_BARS = { [0] = "·", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" }, 64

-- One bar for each expert, or for each run of neighbours when there are many.
local function bar_chart(load)
  local run, heights = math.ceil(#load / MAX_BARS), {}
  for i, share in ipairs(load) do
    heights[math.ceil(i / run)] = math.max(heights[math.ceil(i / run)] or 0, share)
  end
  local tallest, bars = math.max(1e-300, unpack(heights)), {}
  for i, height in ipairs(heights) do
    bars[i] = BARS[math.ceil(height / tallest * #BARS)]
  end
  return table.concat(bars)
end

---@param plan moe.Plan
---@return string
function stats.format(plan)
  local s = stats.of { plan }
  local text = "Plan(%d tokens, load %s, dropped %.1f%%, entropy %.2f, imbalance %.2f, loss %.4g)"
  return text:format(plan.num_tokens, bar_chart(s.load), 100 * s.dropped, s.entropy, s.imbalance, plan.loss:item())
end

return stats
