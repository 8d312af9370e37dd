-- Whole models in bfloat16 on a GPU, beside the CPU. fast_paths_spec.lua runs this again on other kinds of GPU.
local moe = require "moe"
local support = require "spec.support"

local classifier = dofile("examples/classifier.lua")

local STEPS = 10

-- Each makes a model on the CPU, and gives the function of it that is the loss of one fixed batch.
local MODELS = {
  ["the model of examples/train.lua"] = function()
    local images, labels = moe.randint(256, { 4, 1, 28, 28 }):to("uint8"), moe.arange(4)
    local classes = { "0", "1", "2", "3", "4", "5", "6", "7", "8", "9" }
    local model, normalize = classifier.build(classifier.recipe("vit_moe", "colossal_vit_top2", images, classes))
    images = normalize(images):to("bfloat16")
    return model,
      function(device)
        local logits, routing_loss = model(images:to(device))
        return moe.cross_entropy(logits, labels:to(device)) + routing_loss
      end
  end,

  ["a decoder"] = function()
    local ids = moe.randint(64, { 2, 25 })
    local model = moe.models.Decoder {
      model_type = "qwen3_moe",
      vocab_size = 64,
      hidden_size = 64,
      num_hidden_layers = 2,
      num_attention_heads = 2,
      num_key_value_heads = 1,
      head_dim = 64,
      intermediate_size = 32,
      moe_intermediate_size = 32,
      num_experts = 4,
      num_experts_per_tok = 2,
    }
    return model,
      function(device)
        local logits, routing_loss = model(ids:narrow(2, 1, 24):to(device))
        return moe.cross_entropy(logits, ids:narrow(2, 2, 24):to(device)) + routing_loss
      end
  end,
}

local function losses_on(device, make)
  moe.seed(1)
  local model, loss_on = support.on("cpu", make)
  model:to(device):to("bfloat16")
  local optimizer, losses = moe.optim.AdamW(model, { lr = 2e-3 }), {}
  for step = 1, STEPS do
    local loss = loss_on(device)
    optimizer:zero_grad()
    loss:backward()
    optimizer:step()
    losses[step] = loss:detach():to("cpu")
  end
  return moe.stack(losses)
end

-- The fast paths that every step should take, if the GPU has them.
local function expected_paths(paths)
  if paths.wgmma_experts.state == "unavailable" then return { "cutlass_experts", "cutlass_weight_gradients" } end
  return { "wgmma_experts", "cutlass_experts", "cudnn_attention", "cudnn_attention_backward" }
end

for _, device in ipairs(support.devices) do
  for name, make in pairs(device:find("^cuda") and MODELS or {}) do
    it(("ten bfloat16 steps of %s give the CPU's losses #%s"):format(name, device), function()
      local before, want = moe.fast_paths(device), losses_on("cpu", make)
      support.close(support.on(device, losses_on, device, make), want, 2 ^ -8) -- The rounding of one bfloat16.
      assert.is_true(want[STEPS]:item() < 0.8 * want[1]:item())

      local after = moe.fast_paths(device)
      for _, path in ipairs(expected_paths(after)) do
        local calls = after[path].calls - before[path].calls
        assert(after[path].state == "unavailable" or calls >= STEPS, ("%s ran %d times"):format(path, calls))
      end
    end)
  end
end
