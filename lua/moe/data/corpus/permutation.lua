-- A shuffled order that is worked out for each position, so that it takes no time or memory to set up. Checkpoints hold
-- positions in it, so it must never change.
local bit = require "bit"

local ROUNDS = 8

-- The low 32 bits of a product, which a double could not hold whole.
local function multiply(a, b)
  local high, low = bit.rshift(a, 16) * b % 65536, bit.band(a, 65535) * b
  return bit.tobit(high * 65536 + low)
end

local function mix(x)
  x = multiply(bit.bxor(x, bit.rshift(x, 16)), 0x85ebca6b)
  x = multiply(bit.bxor(x, bit.rshift(x, 13)), 0xc2b2ae35)
  return bit.bxor(x, bit.rshift(x, 16))
end

---A Feistel network permutes the numbers below a power of 4. It is applied again until the result is in range.
---@param position integer From 0.
---@param count integer At most 2^52.
---@param seeds integer[] Each below 2^32.
---@return integer item From 0.
return function(position, count, seeds)
  local half, key = 4, 0
  while half * half < count do
    half = 2 * half
  end
  for _, seed in ipairs(seeds) do
    key = mix(bit.tobit(key + seed + 0x9e3779b9))
  end
  repeat
    local left, right = math.floor(position / half), position % half
    for round = 1, ROUNDS do
      left, right = right, (left + mix(bit.bxor(right, mix(bit.tobit(key + round))))) % half
    end
    position = left * half + right
  until position < count
  return position
end
