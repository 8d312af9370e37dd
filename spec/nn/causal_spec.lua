-- The blocks of causal models, each by itself. spec/models/families_spec.lua holds them to transformers.
local moe = require "moe"
local support = require "spec.support"

local close, raises, nn = support.close, support.raises, moe.nn
local on_each_device = support.on_each_device(it)

local function rotary() return nn.RotaryEmbedding { dim = 4, interleaved = true } end

local function attention(options)
  options.d_model, options.num_heads, options.num_kv_heads, options.rotary = 8, 2, 1, rotary()
  return nn.GroupedQueryAttention(options)
end

local BLOCKS = {
  ["gated attention with sinks and a window"] = function()
    return attention { head_dim = 6, gated = true, sinks = true, sliding_window = 3, qk_norm = "head" }
  end,
  ["attention in chunks"] = function() return attention { chunk_size = 3 } end,
  ["latent attention"] = function()
    local sizes = { kv_lora_rank = 6, qk_nope_head_dim = 2, qk_rope_head_dim = 4, v_head_dim = 3, q_lora_rank = 5 }
    sizes.d_model, sizes.num_heads, sizes.rotary = 8, 2, rotary()
    return nn.LatentAttention(sizes)
  end,
  ["a short convolution"] = function() return nn.ShortConv { d_model = 8 } end,
  ["Gated DeltaNet"] = function()
    return nn.GatedDeltaNet { d_model = 8, num_heads = 2, num_key_heads = 1, key_dim = 4 }
  end,
}

for name, new in pairs(BLOCKS) do
  on_each_device(name .. " gives the same through a cache, and after padding", function()
    local block, x, cache, steps = new(), moe.randn { 2, 7, 8 }, moe.models.KVCache(), {}
    local want, mask = moe.no_grad(block, x), moe.arange(9):ge(2):expand(2, 9)
    for i, step in ipairs(moe.cat({ moe.randn { 2, 2, 8 }, x }, 2):split({ 4, 1, 1, 2, 1 }, 2)) do
      local seen = mask:narrow(2, 1, cache.length + step:size(2))
      steps[i] = moe.no_grad(block, step, { past_key_values = cache, attention_mask = seen })
    end
    close(moe.cat(steps, 2):narrow(2, 3, 7), want, 1e-4)
  end)
end

it("latent attention caches only the latent vector and the rotary key", function()
  local block, cache = BLOCKS["latent attention"](), moe.models.KVCache()
  moe.no_grad(block, moe.randn { 1, 3, 8 }, { past_key_values = cache })
  local source, store = next(cache._stores)
  assert.same({ 1, 10, false }, { store:size(2), store:size(4), next(cache._stores, source) ~= nil })
end)

it(
  "heads too wide for the backward kernel give its result and true gradients, over several blocks of queries",
  function()
    local block = attention { head_dim = 260, sinks = true, sliding_window = 40, scale = 0.5 }
    local x, at = moe.randn { 1, 300, 8 }:requires_grad_(), moe.arange(300):unsqueeze(1)
    local options = { document_ids = at:ge(270):long(), attention_mask = at:ge(2) }
    local y, direction = block(x, options), moe.randn { 1, 300, 8 }
    close(y:detach(), moe.no_grad(block, x, options), 1e-4)
    y:square():sum():backward()
    local function loss_at(step) return moe.no_grad(block, x:detach() + step * direction, options):square():sum() end
    close((x.grad * direction):sum(), (loss_at(1e-2) - loss_at(-1e-2)) / 2e-2, 2e-2)
  end
)

it("position_ids move the rotary angles", function()
  local block, x = attention {}, moe.randn { 2, 4, 8 }
  local function at(rows) return moe.no_grad(block, x, { position_ids = moe.tensor(rows, { dtype = "int64" }) }) end
  local y = at { { 5, 6, 7, 8 }, { 0, 2, 4, 9 } }
  close(y[1], moe.no_grad(block, x)[1], 1e-4)
  close(y[2], at { { 1, 3, 5, 10 } }[2], 1e-4)
  assert.is_true((y[2] - moe.no_grad(block, x)[2]):abs():max():item() > 1e-3)
  raises("position_ids must have shape [2, 4] or [1, 4]", at, { { 1, 2 } })
end)

it("the blocks name what is wrong with their options", function()
  raises("not both", attention, { sliding_window = 2, chunk_size = 2 })
  raises("need qk_norm", attention, { norm_after_rotary = true })
  raises("does not divide", nn.GatedDeltaNet, { d_model = 8, num_heads = 3, num_key_heads = 2 })
  raises("'dynamic'", nn.RotaryEmbedding, { dim = 4, rope_scaling = { rope_type = "dynamic" } })
  raises("[batch, positions, d_model]", nn.ShortConv { d_model = 8 }, moe.ones { 2, 8 })
end)
