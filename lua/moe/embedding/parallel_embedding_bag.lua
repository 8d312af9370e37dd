local Cached = require "moe.embedding.cached_embedding_bag"
local schemas = require "moe.util.schemas"
local Function = require("moe.autograd").Function
local bag = require "moe.embedding.bag"
local check = require "moe.util.check"
local core = require "moe.core"
local meshes = require "moe.distributed.mesh"
local messages = require "moe.distributed.messages"
local propagate_errors = require "moe.distributed.propagate_errors"

---A cached embedding bag whose columns are split over the ranks. Every rank passes the same batch, and gets its share
---of the bags at full width; with `gather_inputs`, each passes its own batch and gets its own bags.
---@class moe.nn.ParallelCachedEmbeddingBag: moe.nn.CachedEmbeddingBag
---@field package _group moe.Group
---@field package _gathers boolean
---@field package _call_schema moe.Schema
---@overload fun(indices: moe.Tensor, offsets: moe.Tensor?, weights: moe.Tensor?, options: table?): moe.Tensor
local Parallel = Cached:extend("ParallelCachedEmbeddingBag")

local OWNER = Parallel.class_name

---@type moe.Schema
local EXCHANGE = { shape_hook = { "callable" }, scatter_dim = { "integer", 1 }, gather_dim = { "integer", -1 } }

local OPTIONS = check.merge(Cached._schema, EXCHANGE, { gather_inputs = { "boolean", false } })
schemas.register(OPTIONS, "moe.nn.ParallelCachedEmbeddingBag")

---@param rows integer|table Or all the options, with `num_embeddings` and `embedding_dim`.
---@param width? integer Over all the ranks.
---@param options? moe.CachedBagOptions
function Parallel:init(rows, width, options)
  local o = check.options(OWNER, OPTIONS, bag.constructor_options(OWNER, rows, width, options))
  local mesh = meshes.required(OWNER)
  if o.embedding_dim < mesh.size then
    check.fail("%s: embedding_dim is %d, but each of the %d ranks needs a column", OWNER, o.embedding_dim, mesh.size)
  end
  local first, length = meshes.part(o.embedding_dim, mesh.size, mesh.rank)
  propagate_errors(self._make_table, self, o, { first = first, length = length, group = mesh.self })
  self._group, self._gathers = mesh.world, o.gather_inputs
  self._call_schema = { per_sample_weights = { "tensor" } }
  for name, rule in pairs(EXCHANGE) do
    self._call_schema[name] = { rule[1], o[name] }
  end
end

---A bag over this rank's columns of `weight`, which are not trained unless `freeze` is false.
---@param weight moe.Tensor The whole table.
---@param options? table Those of a new bag, and `freeze`.
---@return moe.nn.ParallelCachedEmbeddingBag
function Parallel.from_pretrained(weight, options) return Parallel:_over_copy(weight, options) end

local function position(dim, count, name)
  if dim == 0 or math.abs(dim) > count then
    check.fail("%s: %s must be from 1 to %d or from -%d to -1, not %d", OWNER, name, count, count, dim)
  end
  return dim > 0 and dim or count + 1 + dim
end

local function product(sizes)
  local count = 1
  for _, size in ipairs(sizes) do
    count = count * size
  end
  return count
end

-- Sends pieces[r] to rank r, and joins along `dim` those that arrive, whose shapes are given.
local function swap_pieces(group, pieces, shapes, dim)
  local sizes = { send_sizes = {}, receive_sizes = {}, purpose = "the bags of an embedding table" }
  for r, piece in ipairs(pieces) do
    pieces[r], sizes.send_sizes[r], sizes.receive_sizes[r] = piece:flatten(), piece:numel(), product(shapes[r])
  end
  pieces = group:all_to_all(core.cat(pieces), sizes):split(sizes.receive_sizes)
  for r, piece in ipairs(pieces) do
    pieces[r] = piece:view(shapes[r])
  end
  return core.cat(pieces, dim)
end

-- Each rank's shape of [bags, its columns].
local function shapes_by_rank(self, bags)
  local shapes = {}
  for r, columns in ipairs(meshes.lengths(self.embedding_dim, self._group.size)) do
    shapes[r] = { bags, columns }
  end
  return shapes
end

-- ---- One batch for all

local function fingerprint(tensor, dtype)
  if not check.is_tensor(tensor) then return type(tensor) end
  local checksum = core.crc32(0, (core.encode(tensor:detach():to(dtype))))
  return ("%s %.0f %s"):format(check.shape_text(tensor:shape()), checksum, tensor.requires_grad)
end

local function check_same_call(group, call, o)
  local calls = messages.gather(group, {
    indices = fingerprint(call.indices, "int64"),
    offsets = fingerprint(call.offsets, "int64"),
    per_sample_weights = fingerprint(call.per_sample_weights, "float32"),
    options = ("%d %d %s"):format(o.scatter_dim, o.gather_dim, o.shape_hook ~= nil),
  }, "the check of an embedding table's batch")
  for r, theirs in ipairs(calls) do
    for _, name in ipairs(check.sorted_keys(theirs)) do
      if theirs[name] ~= calls[1][name] then
        local text = "%s: ranks 0 and %d passed different %s; give all the same batch, or set gather_inputs = true"
        check.fail(text, OWNER, r - 1, name)
      end
    end
  end
end

-- Each rank's columns give a part of the weights' gradient. It ends as that of the mean of the ranks' losses.
local shared_weights = Function {
  name = "per_sample_weights",
  forward = function(ctx, weights, group)
    ctx.group = group
    return weights:clone()
  end,
  backward = function(ctx, grad) return ctx.group:all_reduce(grad, { op = "mean" }) end,
}

local function run_shared(self, call, o)
  local group, weights = self._group, call.per_sample_weights
  check_same_call(group, call, o)
  position(o.scatter_dim, o.shape_hook and 8 or 2, "scatter_dim")
  position(o.gather_dim, o.shape_hook and 8 or 2, "gather_dim")
  if group.size > 1 and check.is_tensor(weights) then call.per_sample_weights = shared_weights(weights, group) end
  local bags = self:_run(call)
  local shapes = shapes_by_rank(self, #bags)
  if o.shape_hook then
    bags = check.value(OWNER, "the result of shape_hook", "tensor", o.shape_hook(bags))
    shapes = messages.gather(group, bags:shape(), "the shapes of an embedding table's bags")
  end
  local scatter, gather =
    position(o.scatter_dim, bags:dim(), "scatter_dim"), position(o.gather_dim, bags:dim(), "gather_dim")
  if group.size == 1 then return bags end
  for _, shape in ipairs(shapes) do
    shape[scatter] = select(2, meshes.part(shape[scatter], group.size, group.rank))
  end
  return swap_pieces(group, bags:split(meshes.lengths(bags:size(scatter), group.size), scatter), shapes, gather)
end

-- ---- A batch for each

local function gather_flat(group, tensor, purpose)
  return group:all_gather(tensor:flatten(), { ragged = true, purpose = purpose })
end

local function gather_ids(group, indices)
  check.value(OWNER, "the indices", "tensor", indices)
  if not indices.dtype:find("int") then check.fail("%s: the indices must be integers, not %s", OWNER, indices.dtype) end
  return gather_flat(group, indices:to("cpu"):long(), "an embedding table's indices")
end

local function run_gathered(self, call, o)
  local group, weights = self._group, call.per_sample_weights
  if o.scatter_dim ~= 1 or o.gather_dim ~= -1 then
    check.fail("%s: with gather_inputs each rank gets its own bags, so there is no scatter_dim or gather_dim", OWNER)
  end
  local bounds = core.bags(self.weight, call.indices, call.offsets, weights, self._settings):to("cpu"):long()
  local count = #bounds - 1
  local counts, weighted = {}, 0
  for r, theirs in ipairs(messages.gather(group, { count, weights and 1 or 0 }, "the sizes of the batches")) do
    counts[r], weighted = theirs[1], weighted + theirs[2]
  end
  if weighted % group.size ~= 0 then check.fail("%s: only some ranks passed per_sample_weights", OWNER) end

  local sizes = group:all_gather(bounds:narrow(1, 2, count) - bounds:narrow(1, 1, count), { sizes = counts })
  local offsets = core.cat({ bounds:narrow(1, 1, 1), sizes }):cumsum(1)
  call.offsets = self._settings.include_last_offset and offsets or offsets:narrow(1, 1, #sizes)
  call.indices = gather_ids(group, call.indices)
  call.per_sample_weights = weights and gather_flat(group, weights:float(), "an embedding table's weights")
  local bags = swap_pieces(group, self:_run(call):split(counts), shapes_by_rank(self, count), 2)
  return o.shape_hook and o.shape_hook(bags) or bags
end

---As for one rank. With `gather_inputs`, all the ranks must call it.
---@param indices moe.Tensor
---@return moe.Tensor
function Parallel:prepare_ids(indices)
  if not self._gathers then return Cached.prepare_ids(self, indices) end
  propagate_errors(function() Cached.prepare_ids(self, gather_ids(self._group, indices)) end)
  return indices
end

---`shape_hook` reshapes [bags, columns]. Its result is cut along `scatter_dim`, and the pieces that a rank gets are
---joined along `gather_dim`. Each defaults to the constructor's.
---@param indices moe.Tensor
---@param offsets? moe.Tensor
---@param per_sample_weights? moe.Tensor|table The options may stand here.
---@param options? { shape_hook: function?, scatter_dim: integer?, gather_dim: integer?, per_sample_weights: any }
---@return moe.Tensor
function Parallel:forward(indices, offsets, per_sample_weights, options)
  if type(per_sample_weights) == "table" and options == nil then
    per_sample_weights, options = nil, per_sample_weights
  end
  return propagate_errors(function()
    local o = check.options(OWNER, self._call_schema, options)
    local call =
      { indices = indices, offsets = offsets, per_sample_weights = per_sample_weights or o.per_sample_weights }
    call.group = self._group.size > 1 and self._group or nil
    return (self._gathers and run_gathered or run_shared)(self, call, o)
  end)
end

return Parallel --[[@as moe.BagClass]]
