-- WideNet: a vision transformer whose blocks all use one attention layer and one set of experts. Each block keeps its
-- own norms and its own gate.
local Experts = require "moe.experts.stacked"
local check = require "moe.util.check"
local nn = require "moe.nn"
local schemas = require "moe.util.schemas"
local vision = require "moe.models.vision"

local Shared = nn.Module:extend("Shared")
Shared.saved_names = vision.expert_names("experts")

function Shared:init(o)
  self.attn = vision.attention(o)
  self.experts = Experts.new(vision.expert_options(o))
end

local WideNet = vision.Model:extend("WideNet")

local OPTIONS = check.merge(vision.OPTIONS, { d_ff = { "count", 4096 } })
schemas.register(OPTIONS, "moe.models.WideNet")

function WideNet:init(options)
  local o = check.options("WideNet", OPTIONS, options)
  self.shared = Shared(o)
  self:build(o, function()
    local layer = nn.MoE { d_model = o.d_model, experts = self.shared.experts, policy = o.policy, device = o.device }
    return self.shared.attn, layer
  end)
end

return WideNet --[[@as fun(options: table): moe.models.Vision]]
