-- Layers. Calling a class makes a module, and calling a module runs its `forward`.
local norm = require "moe.nn.norm"
local simple = require "moe.nn.simple"

return {
  Module = require "moe.nn.module",
  Parameter = require("moe.nn.parameter").new,
  Sequential = simple.Sequential,
  Linear = require "moe.nn.linear",
  Embedding = require "moe.nn.embedding",
  EmbeddingBag = require "moe.embedding.embedding_bag",
  CachedEmbeddingBag = require "moe.embedding.cached_embedding_bag",
  ParallelCachedEmbeddingBag = require "moe.embedding.parallel_embedding_bag",
  EmbeddingBagCollection = require "moe.embedding.collection",
  KeyedJaggedTensor = require("moe.embedding.collection.features").new,
  LayerNorm = norm.LayerNorm,
  RMSNorm = norm.RMSNorm,
  Dropout = simple.Dropout,
  DropPath = simple.DropPath,
  ---`relu` as a module.
  ReLU = simple.ReLU,
  ---`gelu` as a module.
  GELU = simple.GELU,
  ---`silu` as a module.
  SiLU = simple.SiLU,
  ---`tanh` as a module.
  Tanh = simple.Tanh,
  ---`sigmoid` as a module.
  Sigmoid = simple.Sigmoid,
  MLP = require "moe.nn.mlp",
  SelfAttention = require "moe.nn.attention",
  RotaryEmbedding = require "moe.nn.causal.rotary",
  GroupedQueryAttention = require "moe.nn.causal.grouped_query_attention",
  LatentAttention = require "moe.nn.causal.latent_attention",
  CausalConv1d = require "moe.nn.causal.conv1d",
  ShortConv = require "moe.nn.causal.short_conv",
  GatedDeltaNet = require "moe.nn.causal.gated_delta_net",
  GroupedLinear = require "moe.experts.grouped_linear",
  MoE = require "moe.experts.layer",
}
