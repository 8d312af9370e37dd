-- What the tests of adapters share.
local moe = require "moe"

local lora = {}

-- Moves all that trains, since a new adapter changes nothing. The values do not depend on the sharding.
function lora.disturb(model)
  local count = 0
  for _, parameter in model:named_parameters() do
    if parameter.requires_grad then
      count = count + 1
      local place = parameter:placement()
      local noise = (moe.arange(moe.empty(place.whole):numel()):float() * 1.7 + count):sin():view(place.whole) * 0.2
      parameter:detach():add_(require("moe.distributed.slices").own(noise, place):to(parameter.dtype))
    end
  end
  return model
end

function lora.differ(a, b) return (a - b):abs():max():item() > 1e-3 end

-- Takes steps of an optimizer on one batch, and returns the last loss.
function lora.train(model, optimizer, ids, steps)
  local loss
  for _ = 1, steps do
    loss = optimizer:accumulate({ ids }, function(batch) return (model(batch, { labels = batch })) end)
    optimizer:step()
  end
  return loss:item()
end

return lora
