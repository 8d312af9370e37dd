local c = require "spec.support.cases"
local moe = require "moe"

local N, normal, float32 = c.N, c.normal, c.float32

local function constant(spec)
  spec.constant = true
  return spec
end

-- True at about one position in eleven.
local function starts_of(ids) return ids:eq(0) end

local function convolve(x, weight, bias, state, ids)
  return moe.causal_conv1d(x, weight, { bias = bias, activation = "silu", state = state, starts = starts_of(ids) })
end

local function conv_inputs(channels, width)
  local state = constant(normal(2, width - 1, channels))
  return { normal(2, N, channels), normal(channels, width), normal(channels), state, c.ids(11, 2, N) }
end

local function delta_inputs(batch, key_heads, heads, key_dim, value_dim, ...)
  local q, k, v =
    normal(batch, N, key_heads, key_dim), normal(batch, N, key_heads, key_dim), normal(batch, N, heads, value_dim)
  return { q, k, v, float32(c.positive(batch, N, heads)), c.positive(batch, N, heads), ... }
end

-- The decay is slow, so that a state matters to the end of the next chunk.
local function delta_rule(q, k, v, g, beta, state, ids)
  local options = { normalize = true, state = state, starts = ids and starts_of(ids) }
  return moe.gated_delta_rule(q, k, v, -g / 64, beta - 0.5, options)
end

return {
  { "causal_conv1d", { normal(2, N, 5), normal(5, 3) }, moe.causal_conv1d },
  { "causal_conv1d of an empty batch", { normal(N, 3, 5), normal(5, 2) }, moe.causal_conv1d, sizes = { 0, 1 } },
  { "causal_conv1d with all its options", conv_inputs(6, 4), convolve, sizes = { 0, 1, 2, 131 } },
  { "causal_conv1d of many channels", conv_inputs(276, 2), convolve, sizes = { 3 } },
  { "causal_conv1d of width 1", conv_inputs(3, 1), convolve, sizes = { 0, 3 } },
  { "causal_conv1d of width 16", conv_inputs(3, 16), convolve, sizes = { 0, 1, 5, 131 } },
  {
    "gated_delta_rule with a state and shared key heads",
    delta_inputs(2, 2, 4, 5, 3, float32(normal(2, 4, 5, 3))),
    delta_rule,
    sizes = { 0, 2 },
  },
  { "gated_delta_rule over three chunks", delta_inputs(1, 1, 2, 7, 9), delta_rule, sizes = { 131 } },
  {
    "gated_delta_rule with documents",
    delta_inputs(2, 1, 1, 4, 4, float32(normal(2, 1, 4, 4)), c.ids(11, 2, N)),
    delta_rule,
    sizes = { 9, 67 },
  },
  {
    "gated_delta_rule with wide heads",
    delta_inputs(1, 1, 1, 131, 67, float32(normal(1, 1, 131, 67))),
    delta_rule,
    sizes = { 1, 18 },
  },
  {
    "gated_delta_rule with a scale and no norm",
    delta_inputs(1, 1, 1, 8, 16),
    function(q, k, v, g, beta) return moe.gated_delta_rule(q, k / 4, v, -g, (beta - 0.5):float(), { scale = 0.7 }) end,
    sizes = { 1, 21 },
  },
}
