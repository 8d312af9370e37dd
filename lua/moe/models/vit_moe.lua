-- A vision transformer in which every second feed-forward layer is a mixture of experts.
local check = require "moe.util.check"
local nn = require "moe.nn"
local vision = require "moe.models.vision"

local ViTMoE = vision.Model:extend("ViTMoE")

function ViTMoE:init(options)
  local o = check.options("ViTMoE", vision.OPTIONS, options)
  if o.depth % 2 ~= 0 then check.fail("ViTMoE: depth must be even, not %d", o.depth) end
  self:build(o, function(id)
    if id % 2 == 0 then return vision.attention(o), nn.MLP(vision.feed_options(o)) end
    return vision.attention(o), nn.MoE(check.merge(vision.expert_options(o), { policy = o.policy }))
  end)
end

return ViTMoE --[[@as fun(options: table): moe.models.Vision]]
