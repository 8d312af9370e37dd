-- Counts and losses of a routing. Inside a policy, they leave its padding out.
local check = require "moe.util.check"
local context = require "moe.routing.context"
local core = require "moe.core"

local losses = {}

---The mean over the first dimension. It is 0 when there are no tokens.
---@param values moe.Tensor [tokens, ...]
---@return moe.Tensor
function losses.token_mean(values)
  local mask = context.current and context.current.mask
  check.value("token_mean", "the argument", "tensor", values)
  if mask then return context.without_padding(values, 0):sum(1) / mask:sum():maximum(1) end
  return #values > 0 and values:mean(1) or values:sum(1)
end

---How often each expert was chosen.
---@param experts moe.Tensor [tokens, k]
---@param num_experts integer
---@return moe.Tensor
function losses.counts(experts, num_experts)
  return context.without_padding(check.value("counts", "experts", "tensor", experts):long(), -1):bincount(num_experts)
end

local function shares(counts)
  counts = counts:float()
  return counts / counts:sum(-1, true):maximum(1)
end

-- Each token meets the shares of its own sequence, so a sequence weighs as much as it has tokens.
local function by_sequence(probs, experts, length)
  local sequences, num_experts = #probs / length, probs:size(-1)
  experts = context.without_padding(experts:long(), -1):reshape(sequences, length * experts:size(2))
  local first_ids = core.arange(sequences, probs.device):unsqueeze(2) * num_experts
  local counts = core.where(experts:ge(0), experts + first_ids, -1):bincount(sequences * num_experts)
  local products = probs:reshape(sequences, length, num_experts) * shares(counts:view(sequences, 1, num_experts))
  return losses.token_mean(products:sum(3):flatten())
end

local SCOPES = { "batch", "sequence", "step" }

---E * Σ f P over the E experts, where f is an expert's share of the choices and P its mean probability. Even routing
---gives 1. The gradient passes through P alone.
---@param probs moe.Tensor [tokens, experts]
---@param experts moe.Tensor [tokens, k]
---@param scope? "batch"|"sequence"|"step" Where f is counted: in this call, in each sequence, or on all ranks in
---the step so far.
---@return moe.Tensor
function losses.balance_loss(probs, experts, scope)
  local num_experts, ctx = check.value("balance_loss", "probs", "tensor", probs):size(-1), context.current
  if check.value("balance_loss", "the scope", SCOPES, scope or "batch") ~= "batch" and not ctx then
    check.fail("balance_loss: scope '%s' works only inside a policy", scope)
  end
  if ctx and scope == "sequence" then return num_experts * by_sequence(probs, experts, ctx.sequence_length) end
  local counts = losses.counts(experts, num_experts)
  if ctx and scope == "step" then
    ctx:accumulate("balance_loss", counts)
    counts = ctx:total("balance_loss")
  end
  return (losses.token_mean(probs) * (num_experts * shares(counts))):sum()
end

---The mean of logsumexp(logits)², which keeps logits small.
---@param logits moe.Tensor [tokens, experts]
---@return moe.Tensor
function losses.z_loss(logits)
  return losses.token_mean(check.value("z_loss", "logits", "tensor", logits):logsumexp(-1) ^ 2)
end

return losses
