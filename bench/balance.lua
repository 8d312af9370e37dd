-- The time of the load balancer's search, for log-normal loads:  ./run bench/balance.lua
local folder = arg[0]:match("^(.*)/") or "."
package.path = folder .. "/?.lua;" .. package.path

local moe = require "moe"
local timing = require "timing"

for _, case in ipairs { { experts = 256, ranks = 64, limit = 0.1 }, { experts = 2560, ranks = 640, limit = 2 } } do
  for _, sigma in ipairs { 0.3, 1 } do
    local draws = moe.randn({ case.ranks, case.experts / case.ranks }, { seed = 1, device = "cpu" })
    local loads = (1000 * (sigma * draws):exp()):floor():totable()
    local start = moe.clock()
    local _, before, after = moe.parallel.balance(loads)
    local seconds = moe.clock() - start
    local text = "%d experts on %d ranks go from an imbalance of %.2f to %.2f in %.3f s; the limit is %g"
    timing.verdict(seconds < case.limit, text, case.experts, case.ranks, before, after, seconds, case.limit)
  end
end
timing.finish()
