local Module = require "moe.nn.module"
local autograd = require "moe.autograd"
local bag = require "moe.embedding.bag"
local check = require "moe.util.check"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---Sums, means or maxima of rows, from a table that is all on its device and is standard normal at first.
---@class moe.nn.EmbeddingBag: moe.Module
---@field weight moe.Tensor [num_embeddings, embedding_dim]
---@field package _settings moe.BagOptions
---@overload fun(indices: moe.Tensor, offsets: moe.Tensor?, per_sample_weights: moe.Tensor?): moe.Tensor
local EmbeddingBag = Module:extend("EmbeddingBag")

local OPTIONS = check.merge(bag.OPTIONS, parameter.PLACE, {
  num_embeddings = { "count", required = true },
  embedding_dim = { "count", required = true },
})
schemas.register(OPTIONS, "moe.nn.EmbeddingBag")

---@param rows integer|table Or all the options, with `num_embeddings` and `embedding_dim`.
---@param width? integer
---@param options? moe.BagOptions
function EmbeddingBag:init(rows, width, options)
  local o = check.options("EmbeddingBag", OPTIONS, bag.constructor_options("EmbeddingBag", rows, width, options))
  self._settings = bag.settings("EmbeddingBag", o, o.num_embeddings)
  self.weight = parameter.marked(parameter.placed(o, { o.num_embeddings, o.embedding_dim }, { normal = 1 }), "is_table")
  if o.padding_idx then self.weight:detach():at(self._settings.padding_idx):zero_() end
end

local PRETRAINED = check.merge(bag.OPTIONS, { freeze = { "boolean", true } })

---A bag over a copy of `weight`, which is not trained unless `freeze` is false.
---@param weight moe.Tensor
---@param options? table
---@return moe.nn.EmbeddingBag
function EmbeddingBag.from_pretrained(weight, options)
  local o = check.options("from_pretrained", PRETRAINED, options)
  local self = setmetatable({}, EmbeddingBag --[[@as table]])
  self._settings = bag.settings("from_pretrained", o, (bag.sizes_of("from_pretrained", weight)))
  self.weight =
    parameter.marked(parameter.new(autograd.no_grad(weight.clone, weight)), "is_table"):requires_grad_(not o.freeze)
  return self
end

---@param indices moe.Tensor
---@param offsets? moe.Tensor
---@param per_sample_weights? moe.Tensor
---@return moe.Tensor
function EmbeddingBag:forward(indices, offsets, per_sample_weights)
  local call = { indices = indices, offsets = offsets, per_sample_weights = per_sample_weights }
  return bag.run(self.weight, self._settings, call)
end

function EmbeddingBag:summary()
  return ("%d x %d, %s"):format(self.weight:size(1), self.weight:size(2), self._settings.mode)
end

return EmbeddingBag --[[@as moe.BagClass]]
