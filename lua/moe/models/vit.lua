local Patches = require "moe.models.patches"
local check = require "moe.util.check"
local collect = require "moe.routing.collect"
local core = require "moe.core"
local image_processor = require "moe.models.image_processor"
local nested = require "moe.util.nested"
local nn = require "moe.nn"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

local Layer = nn.Module:extend("ViTLayer")

function Layer:init(config, place)
  local norm, width = check.merge(place, { eps = config.layer_norm_eps }), config.hidden_size
  local heads =
    { d_model = width, num_heads = config.num_attention_heads, dropout = config.attention_probs_dropout_prob }
  local feed = { d_model = width, d_ff = config.intermediate_size, output_dropout = config.hidden_dropout_prob }
  self.layernorm_before = nn.LayerNorm(width, norm)
  self.attention = nn.SelfAttention(check.merge(place, heads))
  self.dropout = nn.Dropout(config.hidden_dropout_prob)
  self.layernorm_after = nn.LayerNorm(width, norm)
  self.mlp = nn.MLP(check.merge(place, feed, { activation = config.hidden_act }))
  if not config.qkv_bias then self.attention.qkv.bias = nil end
end

function Layer:forward(x)
  x = x + self.dropout(self.attention(self.layernorm_before(x)))
  return x + self.mlp(self.layernorm_after(x))
end

---The dense vision transformer of transformers, which classifies by its first token. The options are those of its
---config.json.
---@class moe.models.ViT: moe.Module
---@field config table Its settings as it was built, with the defaults filled in.
---@field preprocessor_config table What `preprocess` follows.
---@field id2label table<integer, string> The classes' names, if they have any.
---@field layers moe.Module[]
---@field classifier moe.nn.Linear
---@overload fun(pixel_values: moe.Tensor): moe.Tensor, moe.Tensor
local ViT = nn.Module:extend("ViT")

local OPTIONS = check.merge(parameter.PLACE, {
  num_labels = { "count", 2 },
  image_size = { "any", 224 },
  patch_size = { "any", 16 },
  num_channels = { "count", 3 },
  hidden_size = { "count", 768 },
  intermediate_size = { "count", 3072 },
  num_hidden_layers = { "count", 12 },
  num_attention_heads = { "count", 12 },
  hidden_act = { { "gelu", "relu", "silu" }, "gelu" },
  qkv_bias = { "boolean", true },
  layer_norm_eps = { "nonnegative", 1e-12 },
  hidden_dropout_prob = { "rate", 0 },
  attention_probs_dropout_prob = { "rate", 0 },
})
schemas.register(OPTIONS, "moe.models.ViT")

function ViT:init(options)
  local config = check.options("ViT", OPTIONS, options)
  local place, width = { dtype = config.dtype, device = config.device }, config.hidden_size
  local patches = { img_size = config.image_size, patch_size = config.patch_size, in_chans = config.num_channels }
  config.model_type, config.dtype, config.device = "vit", nil, nil
  self.config, self.preprocessor_config, self.id2label = config, {}, {}
  self._built_from = nested.copy(config)
  self.patches = Patches(check.merge(place, patches, { d_model = width }))
  self.cls_token = parameter.placed(place, { 1, 1, width }, { normal = 0.02 })
  local tokens = self.patches.rows * self.patches.columns + 1
  self.position_embeddings = parameter.placed(place, { 1, tokens, width }, { normal = 0.02 })
  self.dropout = nn.Dropout(config.hidden_dropout_prob)
  self.layers = {}
  for i = 1, config.num_hidden_layers do
    self.layers[i] = Layer(config, place)
  end
  self.layernorm = nn.LayerNorm(width, check.merge(place, { eps = config.layer_norm_eps }))
  self.classifier = nn.Linear(width, config.num_labels, place)
end

local function run_layers(self, x)
  for _, layer in ipairs(self.layers) do
    x = layer(x)
  end
  return x
end

---@param pixel_values moe.Tensor [batch, channels, height, width]
---@return moe.Tensor logits [batch, classes]
---@return moe.Tensor loss The sum of the routing losses, which is 0 until the model is upcycled.
function ViT:forward(pixel_values)
  local patches = self.patches(pixel_values)
  local x = core.cat({ self.cls_token:expand(#patches, 1, -1), patches }, 2) + self.position_embeddings
  local plans, features = collect(run_layers, self, self.dropout(x))
  return self.classifier(self.layernorm(features:select(2, 1))), plans.loss
end

---Reads an image, and resizes, crops and normalizes it as `preprocessor_config` says.
---@param path string A PNG or JPEG file.
---@return moe.Tensor pixel_values [1, channels, height, width]
function ViT:preprocess(path)
  local channels, height, width = unpack(self.patches.picture)
  local settings = image_processor.with_size(self.preprocessor_config, height, width)
  return image_processor.apply(settings, path, channels):to(self.cls_token.device):unsqueeze(1)
end

return {
  new = ViT --[[@as fun(options: table?): moe.models.ViT]],
  OPTIONS = OPTIONS,
}
