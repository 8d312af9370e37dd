-- Whole models. Each returns its logits and the sum of its routing losses.
return {
  ViTMoE = require "moe.models.vit_moe",
  WideNet = require "moe.models.widenet",
  ViT = require("moe.models.vit").new,
  Decoder = require "moe.models.decoder",
  register_family = require("moe.models.decoder.families").register,
  KVCache = require "moe.models.decoder.cache",
}
