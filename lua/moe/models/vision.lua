-- The base of the vision MoE models. A subclass supplies each block's attention and feed-forward layer.
local Patches = require "moe.models.patches"
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local collect = require "moe.routing.collect"
local core = require "moe.core"
local nn = require "moe.nn"
local parameter = require "moe.nn.parameter"
local presets = require "moe.routing.presets"
local schemas = require "moe.util.schemas"
local shardings = require "moe.experts.parallel.sharding"

local vision = {}

vision.OPTIONS = check.merge(parameter.PLACE, {
  num_experts = { "count", required = true },
  capacity_factor = { "positive" },
  aux_weight = { "nonnegative" },
  policy = { "any" },
  img_size = { "any", 224 },
  patch_size = { "any", 16 },
  in_chans = { "count", 3 },
  num_classes = { "count", 1000 },
  depth = { "count", 12 },
  d_model = { "count", 768 },
  num_heads = { "count", 12 },
  d_kv = { "count", 64 },
  d_ff = { "count", 3072 },
  attention_drop = { "rate", 0 },
  drop_rate = { "rate", 0.1 },
  drop_path = { "rate", 0 },
})
schemas.register(vision.OPTIONS, "moe.models.ViTMoE")

---A copy of the model's settings for a feed-forward layer.
---@param o table
---@return table
function vision.feed_options(o)
  local feed =
    { d_model = o.d_model, d_ff = o.d_ff, activation = "gelu", bias = true, dtype = o.dtype, device = o.device }
  feed.dropout, feed.output_dropout = o.drop_rate, o.drop_rate
  return feed
end

---The same for experts. They follow the mesh, or are tensor-parallel if only `d_ff` divides evenly.
---@param o table
---@return table
function vision.expert_options(o)
  local group, mode = shardings.group(), shardings.mode_for(o.num_experts)
  if group and mode and o.d_ff % group.size ~= 0 then
    local text = "neither num_experts = %d nor d_ff = %d can be divided between %d ranks"
    check.fail(text, o.num_experts, o.d_ff, group.size)
  end
  return check.merge(vision.feed_options(o), { num_experts = o.num_experts, parallel = mode })
end

---@param o table
---@return moe.nn.SelfAttention
function vision.attention(o)
  local heads = { d_model = o.d_model, num_heads = o.num_heads, d_kv = o.d_kv, dropout = o.attention_drop }
  return nn.SelfAttention(check.merge(heads, { dtype = o.dtype, device = o.device }))
end

local function norm(o) return nn.LayerNorm(o.d_model, { eps = 1e-6, dtype = o.dtype, device = o.device }) end

---Saved names for experts at `path`: those of the MLP whose place they take.
---@param path string
---@return table<string, string>
function vision.expert_names(path)
  local names = {}
  for own, saved in pairs { w_up = "fc1.weight", b_up = "fc1.bias", w_down = "fc2.weight", b_down = "fc2.bias" } do
    names[path .. "." .. own] = "experts." .. saved
  end
  return names
end

local Block = nn.Module:extend("Block")
Block.saved_names = check.merge(vision.expert_names("moe.experts"), { ["moe.gate.weight"] = "router.weight" })

function Block:init(o, id, attention, feed)
  self.norm1, self.norm2 = norm(o), norm(o)
  self.attn = attention
  self[feed.gate and "moe" or "mlp"] = feed
  self.dropout = nn.Dropout(o.drop_rate)
  self.path = nn.DropPath(o.drop_path * id / math.max(1, o.depth - 1))
end

function Block:forward(x, routing)
  x = x + self.path(self.dropout(self.attn(self.norm1(x))))
  return x + self.path(((self.mlp or self.moe)(self.norm2(x), routing)))
end

---@class moe.models.Vision: moe.Module
---@field patch moe.models.Patches
---@field cls_token moe.Tensor
---@field pos_embed moe.Tensor
---@field blocks moe.Module[]
---@field norm moe.nn.LayerNorm
---@field head moe.nn.Linear
---@overload fun(images: moe.Tensor): moe.Tensor, moe.Tensor
local Vision = nn.Module:extend("Vision")
vision.Model = Vision

local function policy_of(name, o)
  if o.policy and (o.capacity_factor or o.aux_weight) then
    check.fail("%s: capacity_factor and aux_weight set up the default policy, so they cannot go with `policy`", name)
  end
  if o.policy then return o.policy end
  if not o.capacity_factor then check.fail("%s: give either capacity_factor or policy", name) end
  if o.num_experts < 2 then check.fail("%s: top-2 routing needs num_experts of at least 2", name) end
  return presets.colossal_vit_top2 { capacity_factor = o.capacity_factor, aux_loss_coef = o.aux_weight }
end

---@nodoc
---@param o table
---@param parts_of fun(id: integer): moe.Module, moe.Module A block's attention and feed-forward layer.
function Vision:build(o, parts_of)
  o.policy = policy_of(self.class_name, o)
  self.patch = Patches(o)
  local tokens = self.patch.rows * self.patch.columns + 1
  self.cls_token = parameter.placed(o, { o.d_model }, { constant = 0 })
  self.pos_embed = parameter.placed(o, { tokens, o.d_model }, { constant = 0 })
  self:register_buffer("positions", core.arange(tokens, o.device), false)
  self.dropout = nn.Dropout(o.drop_rate)
  self.blocks = {}
  for id = 0, o.depth - 1 do
    self.blocks[id + 1] = Block(o, id, parts_of(id))
  end
  self.norm = norm(o)
  self.head = nn.Linear(o.d_model, o.num_classes, { dtype = o.dtype, device = o.device })
  autograd.no_grad(function()
    self.head.weight:zero_()
    self.head.bias:zero_()
  end)
end

-- A patch has no id, so a policy that asks for one gets its position.
local function run_blocks(self, x)
  local routing = { token_ids = self.positions:expand(#x, -1) }
  for _, block in ipairs(self.blocks) do
    x = block(x, routing)
  end
  return x
end

---@param images moe.Tensor [batch, channels, height, width]
---@return moe.Tensor logits [batch, classes]
---@return moe.Tensor loss The sum of the routing losses, to be added to the task's.
function Vision:forward(images)
  local patches = self.patch(images)
  local x = core.cat({ self.cls_token:expand(#patches, 1, -1), patches }, 2) + self.pos_embed
  local plans, features = collect(run_blocks, self, self.dropout(x))
  return self.head(self.norm(features):mean(2)), plans.loss
end

return vision
