-- From a decoder's last hidden states to its logits, or straight to its loss.
local check = require "moe.util.check"
local core = require "moe.core"
local functional = require "moe.tensor.functional"
local is_plain_linear = require "moe.nn.is_plain_linear"
local recompute = require "moe.autograd.recompute"

local head = {}

local IGNORED, MAX_LOGITS = -100, 2 ^ 25

local function unscaled(model, x)
  local scaling = model.config.logits_scaling
  return scaling == 1 and x or x / scaling
end

---@param model moe.models.Decoder
---@param hidden moe.Tensor [batch, positions, hidden_size]
---@return moe.Tensor
function head.logits(model, hidden)
  local logits = model.lm_head and model.lm_head(hidden)
    or core.linear(hidden, model.embed_tokens.weight, model.lm_head_bias)
  local cap = model.config.final_logit_softcapping
  return cap and (unscaled(model, logits) / cap):tanh() * cap or unscaled(model, logits)
end

-- Each position gets the value of the next, and the last gets `filler`.
local function shifted(values, filler)
  local batch, count = unpack(values:shape())
  return core.cat({ values, core.full({ batch, 1 }, values.dtype, values.device, filler) }, 2):narrow(2, 2, count)
end

---What each position is to predict, or nil if the call asks for no loss.
---@param o moe.DecoderOptions
---@param input_ids moe.Tensor
---@param documents? moe.Tensor
---@return moe.Tensor?
function head.targets(o, input_ids, documents)
  local name, given = o.labels and "labels" or "shift_labels", o.labels or o.shift_labels
  if not given then return nil end
  if o.labels and o.shift_labels then check.fail("Decoder: give labels or shift_labels, not both") end
  if o.logits_to_keep then check.fail("Decoder: logits_to_keep cannot go with %s, which give no logits", name) end
  if given:is_floating_point() then check.fail("Decoder: %s must be token ids, not %s", name, given.dtype) end
  local shape, wanted = check.shape_text(given:shape()), check.shape_text(input_ids:shape())
  if shape ~= wanted then check.fail("Decoder: %s must have shape %s, not %s", name, wanted, shape) end
  given = given:to(input_ids.device):long()
  if not o.labels then return given end
  if not documents then return shifted(given, IGNORED) end
  -- A document's last position cannot know how the next one begins.
  local count, ids = input_ids:size(2), documents:long()
  ids = ids:narrow(2, ids:size(2) - count + 1, count)
  return core.where(ids:eq(shifted(ids, 0)), shifted(given, IGNORED), IGNORED)
end

-- The fused loss cannot cap the logits. So they are made a few positions at a time, and again in the backward pass.
local function capped_loss(model, hidden, targets)
  local function summed(states, labels)
    return functional.cross_entropy(head.logits(model, states), labels, { reduction = "sum" })
  end
  local step, total = math.ceil(MAX_LOGITS / #model.embed_tokens.weight), 0
  local labels = targets:flatten():split(step)
  for i, states in ipairs(hidden:flatten(1, 2):split(step)) do
    total = total + recompute(summed, states, labels[i])
  end
  return total / targets:ne(IGNORED):sum()
end

---The mean cross-entropy over the targets that are not ignored.
---@param model moe.models.Decoder
---@param hidden moe.Tensor [batch, positions, hidden_size]
---@param targets moe.Tensor [batch, positions]
---@return moe.Tensor
function head.loss(model, hidden, targets)
  if model.config.final_logit_softcapping then return capped_loss(model, hidden, targets) end
  local layer = model.lm_head
  if layer and not is_plain_linear(layer) then return functional.cross_entropy(head.logits(model, hidden), targets) end
  local weight, bias = (layer or model.embed_tokens).weight, layer and layer.bias or model.lm_head_bias
  return functional.linear_cross_entropy(
    unscaled(model, hidden),
    weight,
    targets,
    { bias = bias and unscaled(model, bias) }
  )
end

return head
