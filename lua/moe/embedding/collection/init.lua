local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local exchange = require "moe.embedding.collection.exchange"
local forward_context = require "moe.autograd.forward_context"
local lay_out = require "moe.embedding.collection.layout"
local limit_norms = require "moe.embedding.limit_norms"
local meshes = require "moe.distributed.mesh"
local messages = require "moe.distributed.messages"
local parameter = require "moe.nn.parameter"
local plans = require "moe.embedding.collection.plan"
local propagate_errors = require "moe.distributed.propagate_errors"
local read_configs = require "moe.embedding.collection.configs"
local read_features = require("moe.embedding.collection.features").read
local schemas = require "moe.util.schemas"
local stats = require "moe.embedding.stats"
local storage = require "moe.embedding.collection.storage"

---Many embedding bags as one, of any sizes and widths. They may share a cache, and among ranks each is placed whole,
---by rows or by columns. Every rank passes its own examples, and gets their bags.
---@class moe.nn.EmbeddingBagCollection: moe.Module
---@field embedding_bags table<string, moe.nn.EmbeddingTable> By name; each has this rank's part of its `weight`.
---@field plan moe.TablePlan Where each table is. It prints as a table, and can be given to another collection.
---@field output_dim integer The sum of the features' widths.
---@field package _configs moe.TableConfig[]
---@field package _layout moe.CollectionLayout
---@field package _stacks moe.Stack[]
---@field package _group moe.Group
---@field package _is_cached boolean
---@field package _targets table<string, moe.Tensor> The layout's, by device.
---@field package _result_dtype? string
---@overload fun(features: moe.nn.KeyedJaggedTensor|table): moe.Tensor
local Collection = Module:extend("EmbeddingBagCollection")

local OWNER = Collection.class_name

---@type moe.Schema
local PLAN = { tables = { "table", required = true }, plan = { "table" }, dtype = parameter.PLACE.dtype }

local OPTIONS = check.merge(PLAN, parameter.PLACE, storage.CACHE_OPTIONS)
schemas.register(OPTIONS, "moe.nn.EmbeddingBagCollection")

local function plan_of(configs, o, ranks)
  return plans.make(OWNER, configs, { ranks = ranks, plan = o.plan, element_bytes = dtypes.traits[o.dtype].size })
end

-- Each rank works out from its own options what the others hold, so a difference would go unnoticed.
local function check_agreement(group, configs, plan, is_cached)
  local own = { is_cached and "a cache" or "no cache" }
  for i, c in ipairs(configs) do
    own[i + 1] = ("table '%s' (%d x %d, %s, features %s, padding_idx %s, max_norm %s of type %s, placed %s)"):format(
      c.name,
      c.num_embeddings,
      c.embedding_dim,
      c.mode,
      table.concat(c.feature_names, " "),
      c.padding_idx,
      c.max_norm,
      c.norm_type,
      plan[c.name]
    )
  end
  local all = messages.gather(group, own, "the check of a collection's tables")
  for r, theirs in ipairs(all) do
    for i = 1, math.max(#theirs, #all[1]) do
      if theirs[i] ~= all[1][i] then
        check.fail(
          "%s: rank 0 has %s, but rank %d has %s",
          OWNER,
          all[1][i] or "no more",
          r - 1,
          theirs[i] or "no more"
        )
      end
    end
  end
end

local function build(self, options)
  local o, mesh = check.options(OWNER, OPTIONS, options), meshes.required(OWNER)
  local configs = read_configs(OWNER, o.tables)
  local plan, is_cached = plan_of(configs, o, mesh.size), storage.is_cached(OWNER, configs, o)
  check_agreement(mesh.world, configs, plan, is_cached)
  local layout = lay_out(configs, plan, mesh.size, is_cached)
  self.embedding_bags, self._stacks = storage.make(configs, plan, layout.stacks[mesh.rank + 1], mesh, o)
  self.plan, self.output_dim = plan, layout.width
  self._configs, self._layout, self._group, self._is_cached, self._targets = configs, layout, mesh.world, is_cached, {}
end

---`tables` is a list, in which each has a `name`, `num_embeddings` and `embedding_dim`, and may have `feature_names`,
---`mode`, `padding_idx`, `max_norm`, `norm_type`, `ids_freq_mapping` and a `weight` to start from. `plan` places some
---of them by name: "whole", "rows", "columns", or a rank. Without `cache_ratio` or `cache_bytes` there is no cache.
---@param options table
function Collection:init(options) propagate_errors(build, self, options) end

---The plan that a collection with these options would have on so many ranks. Nothing is allocated.
---@param options table
---@param ranks integer
---@return moe.TablePlan
function Collection.make_plan(options, ranks)
  local o = check.options(OWNER, OPTIONS, options)
  return plan_of(read_configs(OWNER, o.tables), o, check.value("make_plan", "the number of ranks", "count", ranks))
end

local function check_weights(self, features)
  for _, config in ipairs(features.weights and self._configs or {}) do
    for _, name in ipairs(config.mode == "mean" and config.feature_names or {}) do
      if not features._unweighted[name] then
        check.fail("%s: feature '%s' has weights, which need mode 'sum' in table '%s'", OWNER, name, config.name)
      end
    end
  end
end

-- In the order of the tables, which is the same on every rank.
local function rows_with_max_norm(self, lookups)
  local by_config, list = {}, {}
  for s, stack in ipairs(self._stacks) do
    for i, shard in ipairs(stack.layout.shards) do
      by_config[shard.config] = shard.config.max_norm
        and {
          weight = stack.matrix,
          lookup = stack.cache and core.lookup_in_table(stack.matrix, stack.weights[i], lookups[s]) or lookups[s],
          settings = shard.config,
          by_columns = shard.split == "columns" and self._group.size > 1,
        }
    end
  end
  for _, config in ipairs(self._configs) do
    list[#list + 1] = by_config[config]
  end
  return list
end

local SUMS = { mode = "sum", include_last_offset = true }

-- For each stack, [the examples of all ranks, the stack's slices * its width].
local function pool(self, arrival)
  local lookups, pooled = {}, {}
  for s, stack in ipairs(self._stacks) do
    lookups[s] = core.look_up(stack.matrix, arrival.bags[s].rows, not forward_context.is_recomputing())
  end
  limit_norms(rows_with_max_norm(self, lookups), self._group)
  for s, stack in ipairs(self._stacks) do
    local bags = arrival.bags[s]
    pooled[s] = core.stacked_bags(stack.matrix, stack.weights, {
      lookup = lookups[s],
      bounds = core.bags(stack.matrix, bags.rows, core.offsets_of(bags.lengths), bags.weights, SUMS),
      weights = bags.weights,
      features = #stack.layout.slices,
      batch_sizes = arrival.examples,
    })
  end
  return pooled
end

-- The tables that this rank has no part of still get a gradient, of no rows, so that all ranks count the same steps
-- for them. And the backward pass must reach the exchange of weights even on a rank that holds nothing.
local function ties(self, arrival)
  local parts, examples = {}, 0
  for _, config in ipairs(self._configs) do
    local weight = self.embedding_bags[config.name].weight
    parts[#parts + 1] = #weight == 0 and weight:flatten() or nil
  end
  if #parts == 0 then return nil end
  for _, count in ipairs(arrival.examples) do
    examples = examples + count
  end
  if #self._stacks == 0 and arrival.weights then parts[#parts + 1] = arrival.weights:to(parts[1].dtype) end
  return core.cat(parts):view(examples, 0)
end

local function device_of(self)
  local weight = self.embedding_bags[self._configs[1].name].weight
  return core.cache_device(weight) or weight.device
end

local function run(self, given)
  local layout, device = self._layout, device_of(self)
  local features = read_features(OWNER, given, layout.keys, device)
  check_weights(self, features)
  local arrival = exchange.dispatch(self._group, layout, features, device)
  local pooled = pool(self, arrival)
  pooled[#pooled + 1] = ties(self, arrival)
  self._targets[device] = self._targets[device] or layout.targets and core.tensor(layout.targets, "int64", device)
  local bags = exchange.combine(self._group, layout, pooled, arrival.examples, self._targets[device])
  return self._result_dtype and bags:to(self._result_dtype) or bags
end

---The bags of each example, side by side: [examples, output_dim], in the order of the tables and of their features.
---All ranks call it.
---@param features moe.nn.KeyedJaggedTensor|table Or by name: ids [examples] or [examples, n], or a table with `values`
---and any of `lengths`, `offsets` and `weights`.
---@return moe.Tensor
function Collection:forward(features) return propagate_errors(run, self, features) end

---Cuts a call's result into views by feature. One that several tables use is named "feature@table".
---@param bags moe.Tensor
---@return table<string, moe.Tensor>
function Collection:split(bags)
  if check.value("split", "the argument", "tensor", bags):dim() == 0 or bags:size(-1) ~= self.output_dim then
    check.fail("split: expected %d columns, not shape %s", self.output_dim, check.shape_text(bags:shape()))
  end
  local widths, by_name = {}, {}
  for i, output in ipairs(self._layout.outputs) do
    widths[i] = output.width
  end
  for i, part in ipairs(bags:split(widths, -1)) do
    by_name[self._layout.outputs[i].name] = part
  end
  return by_name
end

local function each_cache(self, method)
  local results = {}
  for s, stack in ipairs(self._is_cached and self._stacks or {}) do
    results[s] = core.CachedEmbeddingBag[method](stack.cache)
  end
  return results
end

---What this rank's cache has done since it was made, or since `reset_stats`. Nil if there is no cache.
---@return moe.CacheStats?
function Collection:stats() return self._is_cached and stats.joint(each_cache(self, "stats")) or nil end

---Sets the statistics to zero.
function Collection:reset_stats() each_cache(self, "reset_stats") end

---Writes the changed rows back to the tables, empties the cache and forgets its counts. Training may go on.
function Collection:flush() each_cache(self, "flush") end

-- As for a cached bag: a device is where the cache goes, and a type is that of the results.
function Collection:_follow(target, is_dtype)
  if not self._is_cached then return end
  if is_dtype then
    self._result_dtype = target
    return
  end
  for _, stack in ipairs(self._stacks) do
    for _, weight in ipairs(stack.weights) do
      core.move_cache(weight, target)
    end
  end
end

function Collection:summary()
  local rows = 0
  for _, stack in ipairs(self._is_cached and self._stacks or {}) do
    rows = rows + stack.cache.cache_rows
  end
  local cache = self._is_cached and (", %d rows cached on %s"):format(rows, device_of(self)) or ""
  return ("%d tables%s"):format(#self._configs, cache)
end

return Collection --[[@as fun(options: table): moe.nn.EmbeddingBagCollection]]
