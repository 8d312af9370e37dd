-- What the benchmarks share.
local moe = require "moe"

local timing = { all_met = true }

---Prints whether a target is met, and remembers a miss.
---@param met boolean
---@param message string
---@param ... any
function timing.verdict(met, message, ...)
  print(("%s: %s"):format(met and "met" or "MISSED", message:format(...)))
  timing.all_met = timing.all_met and met
end

---Ends the program, badly if a target was missed.
function timing.finish() os.exit(timing.all_met and 0 or 1) end

---@param message string
---@param ... any
function timing.fail(message, ...)
  io.stderr:write("bench: ", message:format(...), "\n")
  os.exit(1)
end

---@param words string[]
---@return string command For the shell.
function timing.quoted(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = "'" .. word:gsub("'", [['\'']]) .. "'"
  end
  return table.concat(quoted, " ")
end

---Runs a program, and returns the last line of its output.
---@param words string[]
---@return string
function timing.last_line_of(words)
  local pipe = assert(io.popen(timing.quoted(words) .. "; echo $?"))
  local line, status = ("\n\n" .. pipe:read("*a")):match("\n([^\n]*)\n(%d+)\n$")
  pipe:close()
  if status ~= "0" then timing.fail("%s failed", table.concat(words, " "):sub(1, 200)) end
  return line
end

---It sorts the list.
---@param list number[]
---@return number
function timing.median(list)
  table.sort(list)
  return (list[math.floor((#list + 1) / 2)] + list[math.ceil((#list + 1) / 2)]) / 2
end

---Each function's best time in ms. They take turns, so that the machine's noise falls on all alike.
---@param steps function[]
---@param seconds number
---@param min_rounds? integer 5 by default.
---@return number ...
function timing.best_ms(steps, seconds, min_rounds)
  local best, rounds, deadline = {}, 0, moe.clock() + seconds
  while rounds < (min_rounds or 5) or moe.clock() < deadline do
    rounds = rounds + 1
    for i, step in ipairs(steps) do
      collectgarbage()
      local started = moe.clock()
      step()
      moe.synchronize()
      best[i] = math.min(best[i] or math.huge, 1e3 * (moe.clock() - started))
    end
  end
  return unpack(best)
end

---A workload's layer, with the peer's scale of weights.
---@param sizes bench.Layer
---@param more? table Other options of the layer.
---@return moe.nn.MoE
function timing.layer(sizes, more)
  local options = { d_model = sizes.d_model, d_ff = sizes.d_ff, num_experts = sizes.experts, gated = true }
  options.activation, options.policy = "silu", moe.policy.topk { top_k = sizes.top_k, norm_topk_prob = true }
  for name, value in pairs(more or {}) do
    options[name] = value
  end
  local layer = moe.nn.MoE(options)
  moe.no_grad(function()
    for _, parameter in ipairs(layer:parameters()) do
      parameter:copy_(0.02 * moe.randn(parameter:shape()))
    end
  end)
  return layer
end

---A function that runs both passes of a layer on `x`.
---@param layer moe.nn.MoE
---@param x moe.Tensor
---@return fun()
function timing.passes(layer, x)
  x = x:detach():requires_grad_()
  return function()
    layer:zero_grad()
    x.grad = nil
    layer(x):sum():backward()
  end
end

---A whole training step of the Fashion-MNIST example's model, with dropless routing.
---@param batch integer
---@return fun(images: moe.Tensor): moe.Tensor step It returns the loss.
---@return moe.Tensor images
---@return moe.Module model
function timing.vit_step(batch)
  local model = moe.models.ViTMoE {
    img_size = 28,
    in_chans = 1,
    num_classes = 10,
    patch_size = 7,
    d_model = 64,
    num_heads = 4,
    d_kv = 16,
    d_ff = 128,
    depth = 4,
    drop_rate = 0,
    num_experts = 8,
    policy = moe.policy.topk { top_k = 2, norm_topk_prob = false, aux_loss_coef = 0.01, aux_divide_by_k = true },
  }
  local optimizer = moe.optim.AdamW(model, { lr = 1e-4 })
  local labels = moe.randint(10, { batch })

  local function step(images)
    optimizer:zero_grad()
    local logits, routing_loss = model(images)
    local loss = moe.cross_entropy(logits, labels) + routing_loss
    loss:backward()
    optimizer:step()
    return loss
  end
  return step, moe.randn { batch, 1, 28, 28 }, model
end

return timing
