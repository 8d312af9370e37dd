-- The frequencies of rotary positions, and the ways to stretch them over a longer context than was trained on.
local check = require "moe.util.check"
local core = require "moe.core"

local rope_types = {}

local function pair_ids(dim) return core.arange(dim / 2, "cpu") end
local function plain(dim, theta) return 1 / theta ^ (pair_ids(dim) * 2 / dim) end

-- `kept` is 1 where a frequency stays, and 0 where it is slowed by the whole factor.
local function blend(frequencies, kept, factor) return frequencies * (kept + (1 - kept) / factor) end

---YaRN's correction of the size of the scores.
---@param factor number
---@param mscale number
---@return number
function rope_types.yarn_mscale(factor, mscale) return factor > 1 and 0.1 * mscale * math.log(factor) + 1 or 1 end

local function yarn_attention_factor(o)
  if o.attention_factor then return o.attention_factor end
  if o.mscale == 0 or o.mscale_all_dim == 0 then return rope_types.yarn_mscale(o.factor, 1) end
  return rope_types.yarn_mscale(o.factor, o.mscale) / rope_types.yarn_mscale(o.factor, o.mscale_all_dim)
end

local FACTOR, LENGTH = { "positive", required = true }, { "count", required = true }

-- Each has its options, and a function that gives the frequencies and perhaps a factor for the cosines and sines.
local TYPES = {}

TYPES.linear = { { factor = FACTOR }, function(dim, theta, o) return plain(dim, theta) / o.factor end }

-- Slows the long waves, leaves the short ones, and blends those between.
TYPES.llama3 = {
  { factor = FACTOR, low_freq_factor = FACTOR, high_freq_factor = FACTOR, original_max_position_embeddings = LENGTH },
  function(dim, theta, o)
    local frequencies, span = plain(dim, theta), o.high_freq_factor - o.low_freq_factor
    if span < 0 then check.fail("rope_scaling: high_freq_factor must not be below low_freq_factor") end
    local turns = frequencies * (o.original_max_position_embeddings / (2 * math.pi))
    local kept = span > 0 and ((turns - o.low_freq_factor) / span):clamp(0, 1) or turns:ge(o.low_freq_factor):float()
    return blend(frequencies, kept, o.factor)
  end,
}

-- The same, but the blend runs over the pairs that turn between beta_fast and beta_slow times in the trained context.
TYPES.yarn = {
  {
    factor = FACTOR,
    original_max_position_embeddings = LENGTH,
    beta_fast = { "positive", 32 },
    beta_slow = { "positive", 1 },
    attention_factor = { "positive" },
    mscale = { "nonnegative", 0 },
    mscale_all_dim = { "nonnegative", 0 },
    truncate = { "boolean", true },
  },
  function(dim, theta, o)
    local function pair_with(turns, round)
      local pair = dim * math.log(o.original_max_position_embeddings / (turns * 2 * math.pi)) / (2 * math.log(theta))
      return o.truncate and round(pair) or pair
    end
    local low = math.max(pair_with(o.beta_fast, math.floor), 0)
    local high = math.min(pair_with(o.beta_slow, math.ceil), dim - 1)
    local slowed = ((pair_ids(dim) - low) / (high == low and 0.001 or high - low)):clamp(0, 1)
    return blend(plain(dim, theta), 1 - slowed, o.factor), yarn_attention_factor(o)
  end,
}

-- Only the fastest pairs turn, at the frequencies that they have in a whole head.
TYPES.proportional = {
  { factor = { "positive", 1 }, partial_rotary_factor = { "fraction", 1 } },
  function(dim, theta, o)
    return core.where(pair_ids(dim):lt(math.floor(o.partial_rotary_factor * dim / 2)), plain(dim, theta) / o.factor, 0)
  end,
}

-- NTK-aware scaling: a larger base, which slows the slowest pair by `alpha`.
TYPES.ntk_alpha = {
  { alpha = FACTOR },
  function(dim, theta, o) return plain(dim, theta * o.alpha ^ (dim / math.max(dim - 2, 1))) end,
}

---@param rope_type any
---@return moe.Schema? options Nil if there is no such type.
function rope_types.options(rope_type) return TYPES[rope_type] and TYPES[rope_type][1] end

---@param dim integer
---@param theta number
---@param scaling? table
---@return moe.Tensor frequencies [dim / 2], on the CPU.
---@return number attention_factor
function rope_types.frequencies(dim, theta, scaling)
  if not scaling then return plain(dim, theta), 1 end
  local name = check.value("rope_scaling", "rope_type", check.sorted_keys(TYPES), scaling.rope_type)
  local schema, compute = unpack(TYPES[name])
  local o = check.options("rope_scaling", check.merge(schema, { rope_type = { "string" } }), scaling)
  local frequencies, factor = compute(dim, theta, o)
  return frequencies, factor or 1
end

return rope_types
