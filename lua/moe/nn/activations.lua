-- What lies between a feed-forward layer's projections, as the options of MLP, Experts and MoE describe it.
local check = require "moe.util.check"

---A name, or a function of the hidden units: `function(gate, up)` for a gated layer, and else `function(h)`.
---@alias moe.Activation string|function|moe.Module

local activations = {}

local BY_NAME = {}

function BY_NAME.identity(x) return x end
function BY_NAME.relu(x) return x:relu() end
function BY_NAME.relu2(x) return x:relu():square() end
function BY_NAME.gelu(x) return x:gelu() end
function BY_NAME.silu(x) return x:silu() end

function BY_NAME.gelu_tanh(x)
  local wide = x:float()
  return (wide * (math.sqrt(8 / math.pi) * (wide + 0.044715 * wide * wide:square())):sigmoid()):to(x.dtype)
end

function BY_NAME.swiglu(x)
  local halves = x:chunk(2, -1)
  return halves[1] * halves[2]:silu()
end

-- Unlike `clamp`, these leave a value at the limit its whole gradient.
local function clamped_swiglu(gate, up, limit, alpha)
  gate = gate:masked_fill(gate:gt(limit), limit)
  up = up:masked_fill(up:gt(limit), limit):masked_fill(up:lt(-limit), -limit)
  return gate * (alpha * gate):sigmoid() * (up + 1)
end

---@type moe.Schema
activations.OPTIONS = {
  activation = {
    { "relu", "gelu", "silu", "swiglu", "identity", "relu2", "gelu_tanh", "clamped_swiglu", or_callable = true },
    "relu",
  },
  gated = { "boolean", false },
  swiglu_limit = { "positive" },
  swiglu_alpha = { "positive" },
}

---Fills in what "clamped_swiglu" implies, and refuses its options elsewhere.
---@param owner string
---@param o table The checked options, which this changes.
---@param given table The options as they were given.
function activations.complete(owner, o, given)
  if o.activation == "clamped_swiglu" then
    if given.gated == false then check.fail("%s: clamped_swiglu is always gated", owner) end
    o.gated, o.swiglu_limit, o.swiglu_alpha = true, o.swiglu_limit or 7, o.swiglu_alpha or 1.702
  elseif o.swiglu_limit or o.swiglu_alpha then
    check.fail("%s: swiglu_limit and swiglu_alpha need activation = 'clamped_swiglu'", owner)
  end
end

---The hidden units, from the projections' outputs.
---@param layer table With the fields `activation`, `swiglu_limit` and `swiglu_alpha`.
---@param gate moe.Tensor? Nil unless the layer is gated.
---@param up moe.Tensor
---@return moe.Tensor
function activations.apply(layer, gate, up)
  local activation = layer.activation
  if activation == "clamped_swiglu" then return clamped_swiglu(gate, up, layer.swiglu_limit, layer.swiglu_alpha) end
  if BY_NAME[activation] then return gate and BY_NAME[activation](gate) * up or BY_NAME[activation](up) end
  local hidden = activation(unpack(gate and { gate, up } or { up }))
  local got = check.is_tensor(hidden) and "shape " .. check.shape_text(hidden:shape()) or check.describe(hidden)
  local wanted = "shape " .. check.shape_text(up:shape())
  if got ~= wanted then check.fail("the activation returned %s for an input of %s", got, wanted) end
  return hidden:to(up.dtype)
end

---@param activation moe.Activation
---@param gated boolean
---@return string
function activations.describe(activation, gated)
  return (gated and "gated " or "") .. (type(activation) == "string" and activation or "custom activation")
end

return activations
