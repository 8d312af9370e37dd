-- Choosing the next tokens from their logits.
local core = require "moe.core"

local sampling = {}

local TINY = 1e-30 -- Above 0 even as a float32.

-- A token stays if the likelier ones fall short of `top_p`, so the likeliest always does.
local function nucleus(sorted, top_p)
  local probs = sorted:softmax(-1)
  return core.where((probs:cumsum(2) - probs):lt(top_p), sorted, -math.huge)
end

-- The largest logit under Gumbel noise is a draw from their softmax.
local function draw(logits, key)
  return (logits - (-core.rand(logits:shape(), "float32", logits.device, key or "shared"):log()):log()):argmax(2, true)
end

---Whether the options of `generate` ask for random numbers.
---@param o table
---@return boolean
function sampling.draws(o) return o.do_sample and o.temperature > 0 end

---The seed of one step's draw.
---@param seed integer That of `generate`.
---@param seen integer The positions so far.
---@return integer
function sampling.seed_at(seed, seen) return (seed * 1000003 + seen) % 2 ^ 53 end

-- The largest logit is 0 here, so a logit is the logarithm of its probability's share of the largest.
local function above_min_p(logits, min_p)
  return min_p > 0 and core.where(logits:lt(math.log(min_p)), -math.huge, logits) or logits
end

---Applies `repetition_penalty`.
---@param logits moe.Tensor float32 [batch, vocabulary]
---@param seen moe.Tensor [batch, positions]: the tokens so far.
---@param penalty number
---@return moe.Tensor
function sampling.penalize(logits, seen, penalty)
  if penalty == 1 then return logits end
  local scores = logits:gather(2, seen)
  return logits:scatter(2, seen, core.where(scores:lt(0), scores * penalty, scores / penalty))
end

-- In the order of transformers: the temperature, top-k, top-p, and then min-p. If the logits come back in another
-- order, their ids come with them.
local function filtered(logits, o)
  logits = (logits - logits:max(2, true)) / math.max(o.temperature, TINY)
  local vocabulary = logits:size(2)
  if o.top_k == 0 and o.top_p == 1 then return above_min_p(logits, o.min_p) end
  local sorted, ids = logits:topk(o.top_k > 0 and math.min(o.top_k, vocabulary) or vocabulary, 2)
  if o.top_p < 1 then sorted = nucleus(sorted, math.max(o.top_p, TINY)) end
  return above_min_p(sorted, o.min_p), ids
end

---@param logits moe.Tensor float32 [batch, vocabulary]
---@param o table The options of `generate`.
---@param key? integer|moe.Tensor A seed, or its key on the device. Without one, the stream of `moe.rand` is used.
---@param with_logprobs? boolean
---@return moe.Tensor ids [batch, 1]
---@return moe.Tensor? logprobs [batch, 1]: theirs, after the filters.
function sampling.choose(logits, o, key, with_logprobs)
  local draws, ids = sampling.draws(o), nil
  if draws then
    logits, ids = filtered(logits, o)
  end
  local chosen = draws and draw(logits, key) or logits:argmax(2, true)
  return ids and ids:gather(2, chosen) or chosen, with_logprobs and logits:log_softmax(2):gather(2, chosen) or nil
end

return sampling
