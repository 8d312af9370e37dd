-- Layers and losses as functions. Each is also a function of `moe`.
local check = require "moe.util.check"
local core = require "moe.core"
local key_ranges = require "moe.tensor.key_ranges"
local schemas = require "moe.util.schemas"

---@class moe.functional
local functional = { cat = core.cat, where = core.where, linear = core.linear, einsum = require "moe.tensor.einsum" }

---Joins tensors of one shape along a new dimension.
---@param tensors moe.Tensor[]
---@param dim? integer
---@return moe.Tensor
function functional.stack(tensors, dim)
  local parts = {}
  for i, tensor in ipairs(check.value("stack", "the first argument", "table", tensors)) do
    parts[i] = check.value("stack", "each entry", "tensor", tensor):unsqueeze(dim or 1)
  end
  return core.cat(parts, dim)
end

---Over the last dimension.
---@param x moe.Tensor
---@param weight? moe.Tensor
---@param bias? moe.Tensor
---@param eps? number
---@return moe.Tensor
function functional.layer_norm(x, weight, bias, eps) return core.ops.layer_norm(x, weight, bias, eps or 1e-5) end

---Over the last dimension.
---@param x moe.Tensor
---@param weight? moe.Tensor
---@param eps? number
---@return moe.Tensor
function functional.rms_norm(x, weight, eps) return core.ops.rms_norm(x, weight, eps or 1e-6) end

---Zeroes each element with the chance `rate`, and scales the rest up to make up for it.
---@param x moe.Tensor
---@param rate number
---@param training? boolean True by default.
---@return moe.Tensor
function functional.dropout(x, rate, training)
  if training ~= nil then check.value("dropout", "training", "boolean", training) end
  return core.dropout(x, training == false and 0 or rate)
end

local EMBEDDING = { sparse = { "boolean", false } }
schemas.register(EMBEDDING, "moe.embedding")

---The rows of `weight` for `ids`. With `sparse`, the weight's gradient is a list of rows.
---@param ids moe.Tensor
---@param weight moe.Tensor
---@param options? { sparse: boolean? }
---@return moe.Tensor
function functional.embedding(ids, weight, options)
  return core.ops.embedding(ids, weight, check.options("embedding", EMBEDDING, options).sparse)
end

local ATTENTION = {
  mask = { "tensor" },
  causal = { "boolean", false },
  scale = { "number" },
  dropout = { "rate", 0 },
  sliding_window = { "count" },
  document_ids = { "tensor" },
  key_mask = { "tensor" },
  sinks = { "tensor" },
}
schemas.register(ATTENTION, "moe.attention")

---@class moe.AttentionOptions
---@field mask? moe.Tensor Broadcasts to [batch, heads, queries, keys]. Bool (true: may attend), or added to the scores.
---@field causal? boolean
---@field scale? number By default 1 / sqrt(head_dim).
---@field dropout? number
---@field sliding_window? integer With `causal`: a query sees so many keys at most, its own included.
---@field document_ids? moe.Tensor [batch, keys]. Each run of equal ids is a document, and attention stays within it.
---@field key_mask? moe.Tensor Bool [batch, keys]: false for padding. It takes the place of `mask`.
---@field sinks? moe.Tensor [heads]: one more score in each softmax, whose value is zeros. It gets a gradient.

local function check_for_each_key(name, tensor, k)
  local shape, wanted = check.shape_text(tensor:shape()), check.shape_text { #k, k:size(-2) }
  if shape ~= wanted then check.fail("attention: %s must have shape %s, not %s", name, wanted, shape) end
end

---softmax(q kᵀ * scale + mask) v, for tensors [batch, heads, positions, head_dim]. `k` and `v` may have fewer heads,
---and `v` a head_dim of its own. Under `causal` or `document_ids` the queries are the last positions of the keys'
---sequence.
---@param q moe.Tensor
---@param k moe.Tensor
---@param v moe.Tensor
---@param options? moe.AttentionOptions
---@return moe.Tensor
function functional.attention(q, k, v, options)
  local o = check.options("attention", ATTENTION, options)
  local mask, starts, ends = o.mask, nil, nil
  if o.document_ids then
    check_for_each_key("document_ids", o.document_ids, check.value("attention", "k", "tensor", k))
    starts, ends = key_ranges.of_documents("attention", o.document_ids, core.Tensor.size(q, -2))
  end
  if o.key_mask then
    if mask then check.fail("attention: give mask or key_mask, not both") end
    if o.key_mask.dtype ~= "bool" then check.fail("attention: key_mask must be bool, not %s", o.key_mask.dtype) end
    check_for_each_key("key_mask", o.key_mask, check.value("attention", "k", "tensor", k))
    mask, starts, ends = o.key_mask:unsqueeze(2):unsqueeze(2), key_ranges.without_padding(o.key_mask, starts, ends)
  end
  return core.ops.attention(q, k, v, mask, o.causal, o.scale, o.dropout, o.sliding_window, starts, ends, o.sinks)
end

local SDPA = {
  attn_mask = { "tensor" },
  is_causal = { "boolean", false },
  scale = { "number" },
  dropout_p = { "rate", 0 },
}
schemas.register(SDPA, "moe.scaled_dot_product_attention")

---`attention` under PyTorch's names. As there, `is_causal` takes the queries to be the first positions.
---@param q moe.Tensor
---@param k moe.Tensor
---@param v moe.Tensor
---@param options? { attn_mask: moe.Tensor?, is_causal: boolean?, scale: number?, dropout_p: number? }
---@return moe.Tensor
function functional.scaled_dot_product_attention(q, k, v, options)
  local o = check.options("scaled_dot_product_attention", SDPA, options)
  local queries, keys = core.Tensor.size(q, -2), core.Tensor.size(k, -2)
  if o.is_causal and o.attn_mask then
    check.fail("scaled_dot_product_attention: give attn_mask or is_causal, not both")
  end
  if o.is_causal and queries ~= keys then
    o.is_causal, o.attn_mask = false, core.ones({ queries, keys }, "bool", q.device, true):tril()
  end
  return core.ops.attention(q, k, v, o.attn_mask, o.is_causal, o.scale, o.dropout_p)
end

local ROTARY = { interleaved = { "boolean", false } }
schemas.register(ROTARY, "moe.rotary")

---Rotary positions: turns elements j and j + pairs of each head, or with `interleaved` 2j and 2j + 1, by the angle for
---its position and j. Elements past the pairs are copied.
---@param x moe.Tensor [batch, heads, positions, head_dim]
---@param cos moe.Tensor [positions, pairs] or [batch, positions, pairs], with at most head_dim / 2 pairs
---@param sin moe.Tensor
---@param options? { interleaved: boolean? }
---@return moe.Tensor
function functional.rotary(x, cos, sin, options)
  return core.ops.rotary(x, cos, sin, check.options("rotary", ROTARY, options).interleaved)
end

local ops_with_state = core.ops --[[@as table<string, fun(...): (moe.Tensor, moe.Tensor)>]]

local CAUSAL_CONV = { bias = { "tensor" }, activation = { { "silu" } }, state = { "tensor" }, starts = { "tensor" } }
schemas.register(CAUSAL_CONV, "moe.causal_conv1d")

---@class moe.CausalConvOptions
---@field bias? moe.Tensor [channels]
---@field activation? "silu"
---@field state? moe.Tensor [batch, width - 1, channels]: the inputs before `x`. Zeros by default.
---@field starts? moe.Tensor Bool [batch, positions]: true where a document begins, which sees nothing earlier.

---A depthwise convolution in which each position sees itself and the width - 1 before it. The second result is the
---`state` for the positions that follow, and has no gradient.
---@param x moe.Tensor [batch, positions, channels]
---@param weight moe.Tensor [channels, width], with a width of at most 16. The last column weighs the position itself
---@param options? moe.CausalConvOptions
---@return moe.Tensor output
---@return moe.Tensor state
function functional.causal_conv1d(x, weight, options)
  local o = check.options("causal_conv1d", CAUSAL_CONV, options)
  return ops_with_state.causal_conv1d(x, weight, o.bias, o.activation == "silu", o.state, o.starts)
end

local DELTA_RULE =
  { scale = { "number" }, state = { "tensor" }, starts = { "tensor" }, normalize = { "boolean", false } }
schemas.register(DELTA_RULE, "moe.gated_delta_rule")

---@class moe.DeltaRuleOptions
---@field scale? number By default 1 / sqrt(key_dim).
---@field state? moe.Tensor Float32 [batch, heads, key_dim, value_dim]. Zeros by default.
---@field starts? moe.Tensor Bool [batch, positions]: true where a document begins, with a state of zeros.
---@field normalize? boolean Divides q and k by their L2 norms.

---The linear attention of Gated DeltaNet. At each position a head's state S becomes exp(g) S, and then gains
---beta kᵀ (v - k S); the output is scale q S. The second result is the `state` for the positions that follow. Where
---beta and g are 0, the state stays exactly as it was.
---@param q moe.Tensor [batch, positions, key_heads, key_dim], with a key_dim of at most 256
---@param k moe.Tensor
---@param v moe.Tensor [batch, positions, heads, value_dim]. Neighbouring heads share a key head
---@param g moe.Tensor [batch, positions, heads]: the logarithm of the decay, at most 0
---@param beta moe.Tensor [batch, positions, heads]
---@param options? moe.DeltaRuleOptions
---@return moe.Tensor output
---@return moe.Tensor state
function functional.gated_delta_rule(q, k, v, g, beta, options)
  local o = check.options("gated_delta_rule", DELTA_RULE, options)
  return ops_with_state.gated_delta_rule(q, k, v, g, beta, o.scale, o.state, o.starts, o.normalize)
end

local REDUCTION = { reduction = { { "mean", "sum", "none" }, "mean" } }
schemas.register(REDUCTION, "moe.mse_loss", "moe.binary_cross_entropy_with_logits")
local CROSS_ENTROPY =
  check.merge(REDUCTION, { label_smoothing = { "fraction", 0 }, ignore_index = { "integer", -100 } })
schemas.register(CROSS_ENTROPY, "moe.cross_entropy")

-- A mean over nothing is 0, so that an empty batch adds nothing.
local function reduce(losses, reduction, count)
  if reduction == "none" then return losses end
  return reduction == "sum" and losses:sum() or losses:sum() / count()
end

local function count_labels(labels, ignored) return labels:ne(ignored):sum():maximum(1) end

-- A class with no chance adds nothing, even where its logit is masked with -inf.
local function weighted_logs(chances, logs)
  return chances * core.where(chances:eq(0):logical_and(logs:isinf()), 0, logs)
end

local function soft_cross_entropy(logits, labels, o, given)
  local shape = check.shape_text(check.value("cross_entropy", "the logits", "tensor", logits):shape())
  if shape ~= check.shape_text(labels:shape()) then
    local text =
      "cross_entropy: labels must be int64, int32 or uint8, not %s, unless they are probabilities of shape %s"
    check.fail(text, labels.dtype, shape)
  end
  if given and given.ignore_index then check.fail("cross_entropy: ignore_index cannot go with probabilities") end
  local chances = labels:float()
  if o.label_smoothing > 0 then chances = (1 - o.label_smoothing) * chances + o.label_smoothing / logits:size(-1) end
  local losses = -weighted_logs(chances, logits:float():log_softmax(-1)):sum(-1)
  return reduce(losses, o.reduction, function() return math.max(1, losses:numel()) end)
end

---For logits [..., classes], and labels that are ids [...] or probabilities [..., classes]. The result is float32.
---@param logits moe.Tensor
---@param labels moe.Tensor
---@param options? { label_smoothing: number?, ignore_index: integer?, reduction: string? }
---@return moe.Tensor
function functional.cross_entropy(logits, labels, options)
  local o = check.options("cross_entropy", CROSS_ENTROPY, options)
  if check.is_tensor(labels) and labels:is_floating_point() then
    return soft_cross_entropy(logits, labels, o, options)
  end
  local losses = core.ops.cross_entropy(logits, labels, o.label_smoothing, o.ignore_index)
  return reduce(losses, o.reduction, function() return count_labels(labels, o.ignore_index) end)
end

local LINEAR_CROSS_ENTROPY = check.merge(CROSS_ENTROPY, { bias = { "tensor" } })
schemas.register(LINEAR_CROSS_ENTROPY, "moe.linear_cross_entropy")

---`cross_entropy(linear(x, weight, bias), labels)`, which holds the logits of only a chunk of the tokens at a time.
---A mean or a sum makes its gradients at once, so call it under `no_grad` where no backward will follow.
---@param x moe.Tensor [..., features]
---@param weight moe.Tensor [classes, features]
---@param labels moe.Tensor [...]
---@param options? { bias: moe.Tensor?, label_smoothing: number?, ignore_index: integer?, reduction: string? }
---@return moe.Tensor
function functional.linear_cross_entropy(x, weight, labels, options)
  local o = check.options("linear_cross_entropy", LINEAR_CROSS_ENTROPY, options)
  check.value("linear_cross_entropy", "labels", "tensor", labels)
  local sum = o.reduction ~= "none"
  local loss = core.ops.linear_cross_entropy(x, weight, o.bias, labels, o.label_smoothing, o.ignore_index, sum)
  return o.reduction == "mean" and loss / count_labels(labels, o.ignore_index) or loss
end

local function elementwise_loss(name, loss, x, target, options)
  local o = check.options(name, REDUCTION, options)
  local shape = check.shape_text(check.value(name, "the input", "tensor", x):shape())
  local target_shape = check.shape_text(check.value(name, "the target", "tensor", target):shape())
  if shape ~= target_shape then
    check.fail("%s: the input has shape %s, but the target %s", name, shape, target_shape)
  end
  return reduce(loss(x:float(), target:float()), o.reduction, function() return math.max(1, x:numel()) end)
end

local function squared_error(x, target) return (x - target) ^ 2 end
local function logistic_loss(x, target) return x:softplus() - x * target end

---The mean squared error, in float32.
---@param input moe.Tensor
---@param target moe.Tensor
---@param options? { reduction: string? }
---@return moe.Tensor
function functional.mse_loss(input, target, options)
  return elementwise_loss("mse_loss", squared_error, input, target, options)
end

---The logistic loss of logits against targets from 0 to 1, in float32.
---@param logits moe.Tensor
---@param target moe.Tensor
---@param options? { reduction: string? }
---@return moe.Tensor
function functional.binary_cross_entropy_with_logits(logits, target, options)
  return elementwise_loss("binary_cross_entropy_with_logits", logistic_loss, logits, target, options)
end

local KL_DIV = { reduction = { { "mean", "batchmean", "sum", "none" }, "mean" }, log_target = { "boolean", false } }
schemas.register(KL_DIV, "moe.kl_div")

local function from_chances(logs, target)
  local own_logs = target:masked_fill(target:eq(0), 1):log()
  return weighted_logs(target, own_logs - logs)
end

local function from_logs(logs, target) return target:exp() * (target - logs):masked_fill(target:eq(-math.huge), 0) end

---target * (log(target) - input), in float32. "batchmean" divides the sum by the first size, and so gives the mean
---Kullback-Leibler divergence of rows; "mean" divides by the number of elements.
---@param input moe.Tensor Log-probabilities.
---@param target moe.Tensor Probabilities, or with `log_target` their logarithms.
---@param options? { reduction: string?, log_target: boolean? }
---@return moe.Tensor
function functional.kl_div(input, target, options)
  local o = check.options("kl_div", KL_DIV, options)
  local by_batch = o.reduction == "batchmean"
  local loss = elementwise_loss(
    "kl_div",
    o.log_target and from_logs or from_chances,
    input,
    target,
    { reduction = by_batch and "sum" or o.reduction }
  )
  return by_batch and loss / math.max(1, #input) or loss
end

return functional
