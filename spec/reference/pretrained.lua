-- Runs a recorded case on the checkpoint in its folder.
local moe = require "moe"

local function next_token_loss(logits, ids)
  local count = ids:size(2) - 1
  return moe.cross_entropy(logits:narrow(2, 1, count), ids:narrow(2, 2, count))
end

return function(case, options, folder)
  local model, ids = moe.hf.load(folder), case["in.input_ids"]
  if not ids then return { logits = moe.no_grad(model, case["in.pixel_values"]) } end
  local logits = model(ids)
  local out = { logits = logits, loss = next_token_loss(logits, ids):view(1) }
  local mask = case["in.attention_mask"]
  out.padded_logits = mask and moe.no_grad(model, ids, { attention_mask = mask }) * mask:unsqueeze(3)
  if options.router_layer then
    out.loss:backward()
    out.router_grad = model.layers[options.router_layer + 1].mlp.gate.weight.grad
  end
  local greedy = { max_new_tokens = options.new_tokens, do_sample = false, eos_token_id = {} }
  greedy.attention_mask = model.generation_config.pad_token_id and moe.ones_like(ids) -- A pad token is a token here.
  local continued = model:generate(ids, greedy)
  out.greedy = continued:narrow(2, ids:size(2) + 1, options.new_tokens):to("int32")
  return out
end
