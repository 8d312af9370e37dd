-- The load balancer's search for many experts: the rank that is furthest from the mean makes its best swap, again and
-- again. A swap is found in one pass over the slots, where the beam search tries every pair of them.
jit.on(true, true) -- See moe/util/interpreted.lua.

local MIN_GAIN = 1e-12

-- A search that has begun goes on to this share of the tolerance, or the next small drift would call for another.
local MARGIN = 0.25

-- The swap with one of this rank's slots that lowers the sum of the squared excesses most.
local function best_swap(shares, excess, held, rank)
  local own, most, best_a, best_b = excess[rank], MIN_GAIN, nil, nil
  for a = (rank - 1) * held + 1, rank * held do
    local share = shares[a]
    for other = 1, #excess do
      local gap = own - excess[other]
      if gap * gap / 4 > most then -- No swap with that rank gains more than this.
        for b = (other - 1) * held + 1, other * held do
          local moved = share - shares[b]
          if moved * (gap - moved) > most then
            most, best_a, best_b = moved * (gap - moved), a, b
          end
        end
      end
    end
  end
  return best_a, best_b
end

-- Of the ranks that are not `stuck`, the furthest from the mean. Then the furthest distance of all.
local function furthest(excess, stuck)
  local chosen, chosen_distance, largest = nil, 0, 0
  for rank = 1, #excess do
    local distance = math.abs(excess[rank])
    largest = math.max(largest, distance)
    if distance > chosen_distance and not stuck[rank] then
      chosen, chosen_distance = rank, distance
    end
  end
  return chosen, largest
end

local function swap(list, a, b)
  list[a], list[b] = list[b], list[a]
end

-- Lists swaps until no rank has one that helps, and gives how many of them lead to the most even placement.
local function find_swaps(shares, excess, held, allowed)
  local swaps, stuck, has_moved, best_count, best = {}, {}, false, 0, math.huge
  while true do
    local rank, largest = furthest(excess, stuck)
    if largest < best - MIN_GAIN then
      best_count, best = #swaps, largest
    end
    if largest <= allowed or not (rank or has_moved) then return swaps, best_count end
    local a, b
    if rank then
      a, b = best_swap(shares, excess, held, rank)
      stuck[rank] = not a
    else
      stuck, has_moved = {}, false -- The others' swaps may have freed those that were stuck.
    end
    if rank and a then
      local other, moved = math.ceil(b / held), shares[a] - shares[b]
      excess[rank], excess[other], stuck[other], has_moved = excess[rank] - moved, excess[other] + moved, false, true
      swap(shares, a, b)
      swaps[#swaps + 1] = { a, b }
    end
  end
end

---@param problem { loads: number[], held: integer, mean: number, tolerance: number }
---@param start moe.ExpertPlacement
---@return integer[] order That of `start`, if nothing should move.
return function(problem, start)
  if start.imbalance <= problem.tolerance then return start.order end
  local shares, excess, order = {}, {}, {}
  for slot, id in ipairs(start.order) do
    shares[slot], order[slot] = problem.loads[id + 1] / problem.held, id
  end
  for rank, value in ipairs(start.excess) do
    excess[rank] = value
  end
  local swaps, count = find_swaps(shares, excess, problem.held, MARGIN * problem.tolerance * problem.mean)
  for i = 1, count do
    swap(order, unpack(swaps[i]))
  end
  return count > 0 and order or start.order
end
