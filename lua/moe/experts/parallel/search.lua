-- The load balancer's search: swaps of experts between ranks that even out the ranks' loads.
local check = require "moe.util.check"
local greedy_search = require "moe.experts.parallel.greedy_search"
local schemas = require "moe.util.schemas"

jit.on(true, true) -- See moe/util/interpreted.lua.

local search = {}

-- A step of the beam search takes time in the square of the experts.
local MAX_EXPERTS_FOR_BEAM = 64

local MIN_GAIN, SAME_SLOT_PENALTY = 1e-9, 1e5

---@class moe.ExpertPlacement
---@field order integer[] The expert in each slot, rank after rank.
---@field excess number[] Each rank's mean load less the overall mean.
---@field rank_uses integer[] How many swaps have involved each rank.
---@field slot_uses integer[]
---@field score number
---@field imbalance number

local function rank_of(problem, slot) return math.ceil(slot / problem.held) end

local function measured(problem, placement)
  placement.excess, placement.imbalance = {}, 0
  for rank = 1, problem.ranks do
    local total = 0
    for slot = (rank - 1) * problem.held + 1, rank * problem.held do
      total = total + problem.loads[placement.order[slot] + 1]
    end
    placement.excess[rank] = total / problem.held - problem.mean
    placement.imbalance =
      math.max(placement.imbalance, problem.mean > 0 and math.abs(placement.excess[rank]) / problem.mean or 0)
  end
  return placement
end

local function swapped(problem, swap)
  local from = swap.from
  local placement = { order = check.merge(from.order), rank_uses = check.merge(from.rank_uses), score = swap.score }
  placement.slot_uses, placement.order[swap.a], placement.order[swap.b] =
    check.merge(from.slot_uses), from.order[swap.b], from.order[swap.a]
  for _, slot in ipairs { swap.a, swap.b } do
    local rank = rank_of(problem, slot)
    placement.slot_uses[slot], placement.rank_uses[rank] =
      (placement.slot_uses[slot] or 0) + 1, (placement.rank_uses[rank] or 0) + 1
  end
  return measured(problem, placement)
end

-- Swaps are dear, and more so between ranks that are busy with others.
local function penalty(problem, placement, slot)
  local same_slot, same_rank = placement.slot_uses[slot] or 0, placement.rank_uses[rank_of(problem, slot)] or 0
  return SAME_SLOT_PENALTY * same_slot + problem.group_swap_factor * (same_rank - same_slot)
end

local function keep_best(best, width, from, a, b, score)
  local place = #best + 1
  while place > 1 and best[place - 1].score < score do
    place = place - 1
  end
  if place > width then return end
  table.insert(best, place, { from = from, a = a, b = b, score = score })
  best[width + 1] = nil
end

-- The best placements that one more swap gives. A swap must lower the two ranks' sum of `cost`.
local function extended(problem, beam, cost)
  local best = {}
  for _, placement in ipairs(beam) do
    local order, excess = placement.order, placement.excess
    for a = 1, #order do
      for b = rank_of(problem, a) * problem.held + 1, #order do
        local first, second = excess[rank_of(problem, a)], excess[rank_of(problem, b)]
        local moved = (problem.loads[order[a] + 1] - problem.loads[order[b] + 1]) / problem.held
        local gain = cost(first) + cost(second) - cost(first - moved) - cost(second + moved)
        if gain > MIN_GAIN then
          local score = placement.score + gain - penalty(problem, placement, a) - penalty(problem, placement, b)
          keep_best(best, problem.beam_width, placement, a, b, score)
        end
      end
    end
  end
  for i, swap in ipairs(best) do
    best[i] = swapped(problem, swap)
  end
  return best
end

local function descend(problem, best, cost)
  local beam = { best }
  while best.imbalance > problem.tolerance and #beam > 0 do
    beam = extended(problem, beam, cost)
    for _, placement in ipairs(beam) do
      if placement.imbalance < best.imbalance - MIN_GAIN then best = placement end
    end
  end
  return best
end

local function square(excess) return excess * excess end

---@type moe.Schema
search.OPTIONS =
  { tolerance = { "nonnegative", 0.1 }, beam_width = { "count", 8 }, group_swap_factor = { "nonnegative", 0.4 } }
schemas.register(search.OPTIONS, "moe.parallel.balance", "moe.parallel.rebalance")

local function search_greedily(problem, start)
  for _, name in ipairs { "beam_width", "group_swap_factor" } do
    if problem[name] ~= search.OPTIONS[name][2] then
      check.warn(("%s has no effect on the balance of more than %d experts"):format(name, MAX_EXPERTS_FOR_BEAM))
    end
  end
  return measured(problem, { order = greedy_search(problem, start) })
end

---A search for a better placement. Imbalance is the largest distance of a rank's load from the mean, over the
---mean.
---@param loads number[] By expert id plus 1.
---@param order integer[] The expert in each slot, rank after rank.
---@param ranks integer
---@param o { tolerance: number, beam_width: integer, group_swap_factor: number }
---@return integer[] order The table that was given, if nothing should move.
---@return number imbalance_before
---@return number imbalance_after
function search.run(loads, order, ranks, o)
  local problem, largest = check.merge(o, { loads = {}, mean = 0, ranks = ranks, held = #order / ranks }), 0
  for _, load in ipairs(loads) do
    largest = math.max(largest, load)
  end
  for i, load in ipairs(loads) do
    problem.loads[i] = largest > 0 and load / largest or 0
    problem.mean = problem.mean + problem.loads[i] / #loads
  end
  local start = measured(problem, { order = order, rank_uses = {}, slot_uses = {}, score = 0 })
  -- A swap between two ranks on one side of the mean leaves their summed distance as it is, but not its square.
  local best = #order > MAX_EXPERTS_FOR_BEAM and search_greedily(problem, start)
    or descend(problem, descend(problem, start, math.abs), square)
  return best.order, start.imbalance, best.imbalance
end

return search
