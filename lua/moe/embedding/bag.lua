-- What every embedding bag shares: its options, and the steps of a call.
local check = require "moe.util.check"
local core = require "moe.core"
local limit_norms = require "moe.embedding.limit_norms"
local schemas = require "moe.util.schemas"

local bag = {}

---@class moe.BagOptions
---@field mode? "sum"|"mean"|"max"
---@field include_last_offset? boolean Whether the offsets end with the number of indices.
---@field padding_idx? integer An id that is left out of every bag. A negative one counts from the end.
---@field max_norm? number Rows that a call uses are scaled down to this norm, in the table itself.
---@field norm_type? number The p of that norm.
---@field scale_grad_by_freq? boolean Divide an id's gradient by the number of times that the call has it.
---@field sparse? boolean Whether a plain table's gradient is a list of rows.

---A class of bags, as the type checker should see it.
---@class moe.BagClass
---@field from_pretrained fun(weight: moe.Tensor, options: table?): any
---@field [string] any
---@overload fun(rows: integer|table, width: integer?, options: table?): any

---@type moe.Schema
bag.OPTIONS = {
  mode = { { "sum", "mean", "max" }, "mean" },
  include_last_offset = { "boolean", false },
  padding_idx = { "integer" },
  max_norm = { "positive" },
  norm_type = { "any", 2 },
  scale_grad_by_freq = { "boolean", false },
  sparse = { "boolean", false },
}

---Checks what the schema cannot, and returns the options that a call needs.
---@param owner string
---@param o table
---@param rows integer
---@return moe.BagOptions
function bag.settings(owner, o, rows)
  if o.norm_type ~= math.huge then check.value(owner, "norm_type", "positive", o.norm_type) end
  if o.mode == "max" and o.scale_grad_by_freq then check.fail("%s: mode 'max' has no scale_grad_by_freq", owner) end
  if o.padding_idx and (o.padding_idx < -rows or o.padding_idx >= rows) then
    check.fail("%s: padding_idx must be from %d to %d, not %d", owner, -rows, rows - 1, o.padding_idx)
  end
  local settings = {}
  for name in pairs(bag.OPTIONS) do
    settings[name] = o[name]
  end
  settings.padding_idx = o.padding_idx and o.padding_idx % rows
  return settings
end

---The option `ids_freq_mapping`, as a tensor.
---@param owner string
---@param o table
---@return moe.Tensor?
function bag.frequencies(owner, o)
  local counts = o.ids_freq_mapping
  if type(counts) == "table" then counts = core.tensor(counts, "int64", "cpu") end
  if counts ~= nil and check.value(owner, "ids_freq_mapping", "tensor", counts):numel() ~= o.num_embeddings then
    check.fail("%s: ids_freq_mapping must have %d counts, not %d", owner, o.num_embeddings, counts:numel())
  end
  return counts
end

---A constructor's arguments, which are one table or (rows, width, options), as one table.
---@param owner string
---@param rows integer|table
---@param width? integer
---@param options? table
---@return table
function bag.constructor_options(owner, rows, width, options)
  if type(rows) == "table" then return rows end
  check.value(owner, "the options", "table", options or {})
  return check.merge(options or {}, { num_embeddings = rows, embedding_dim = width })
end

---@param owner string
---@param weight any
---@return integer rows
---@return integer width
function bag.sizes_of(owner, weight)
  if check.value(owner, "the table", "tensor", weight):dim() ~= 2 then
    check.fail("%s: the table must be a matrix, not of shape %s", owner, check.shape_text(weight:shape()))
  end
  return weight:size(1), weight:size(2)
end

---@class moe.BagCall
---@field indices moe.Tensor
---@field offsets? moe.Tensor
---@field per_sample_weights? moe.Tensor
---@field lookup? userdata Of the indices, if they have been looked up already.
---@field uncounted? boolean Whether a cache leaves it out of its counts and statistics.
---@field group? table The ranks that hold the other columns.

---@param weight moe.Tensor
---@param settings moe.BagOptions
---@param call moe.BagCall
---@return moe.Tensor
function bag.run(weight, settings, call)
  local bounds = core.bags(weight, call.indices, call.offsets, call.per_sample_weights, settings)
  local lookup = call.lookup or core.look_up(weight, call.indices, not call.uncounted)
  if settings.max_norm then
    if not call.group and weight.requires_grad and core.job().size > 1 then
      check.warn(
        "max_norm changes only this rank's replica of a table; use ParallelCachedEmbeddingBag if batches differ"
      )
    end
    limit_norms(
      { { weight = weight, lookup = lookup, settings = settings, by_columns = call.group ~= nil } },
      call.group
    )
  end
  return core.embedding_bag(weight, lookup, bounds, call.per_sample_weights, settings)
end

local FUNCTIONAL = check.merge(bag.OPTIONS, { per_sample_weights = { "tensor" } })
schemas.register(FUNCTIONAL, "moe.embedding_bag")

---The sum, mean or largest of each bag's rows of `weight`. A bag is a row of 2-D indices, or the run of 1-D indices
---that starts at an offset.
---@param indices moe.Tensor
---@param weight moe.Tensor [rows, width]
---@param offsets? moe.Tensor
---@param options? table Those of `nn.EmbeddingBag`, and `per_sample_weights`.
---@return moe.Tensor
function bag.embedding_bag(indices, weight, offsets, options)
  local o = check.options("embedding_bag", FUNCTIONAL, options)
  local settings = bag.settings("embedding_bag", o, (bag.sizes_of("embedding_bag", weight)))
  return bag.run(weight, settings, { indices = indices, offsets = offsets, per_sample_weights = o.per_sample_weights })
end

return bag
