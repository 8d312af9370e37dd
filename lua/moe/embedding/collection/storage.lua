-- Making a rank's parts of a collection's tables, and the caches that they share.
local Cached = require "moe.embedding.cached_embedding_bag"
local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local parameter = require "moe.nn.parameter"
local plans = require "moe.embedding.collection.plan"

local storage = {}

---One table of a collection.
---@class moe.nn.EmbeddingTable: moe.Module
---@field weight moe.Tensor This rank's part of [num_embeddings, embedding_dim], which may have no rows.
---@field package _summary string
local EmbeddingTable = Module:extend("EmbeddingTable")

function EmbeddingTable:summary() return self._summary end

-- A cached table that starts as zeros. It is private to its collection.
local CachedStack = Cached:extend("cached EmbeddingBagCollection")

function CachedStack:init(options)
  local random = core.random_state()
  self:_make_table(check.options("EmbeddingBagCollection", Cached._schema, options), nil, true)
  core.set_random_state(random) -- Or the tables' values would depend on how many stacks a rank has.
end

---@class moe.Stack
---@field layout moe.StackLayout
---@field weights moe.Tensor[] Of its shards.
---@field cache? moe.nn.CachedEmbeddingBag
---@field matrix moe.Tensor What is looked up: the cache's table, or the one shard.

---The options that only a cached collection has.
---@type moe.Schema
storage.CACHE_OPTIONS = {
  cache_ratio = { "fraction" },
  cache_bytes = { "count" },
  evict_strategy = { { "lfu", "dataset" } },
  warmup_ratio = { "fraction" },
  buffer_size = { "natural" },
  pin_weight = { "boolean" },
  path = { "string" },
}

local function check_frequencies(owner, configs, o, is_cached)
  local has_counts = configs[1].ids_freq_mapping ~= nil
  for _, config in ipairs(configs) do
    if (config.ids_freq_mapping ~= nil) ~= has_counts then
      check.fail(
        "%s: only one of '%s' and '%s' has an ids_freq_mapping; give all or none",
        owner,
        configs[1].name,
        config.name
      )
    end
  end
  if has_counts and not is_cached then check.fail("%s: ids_freq_mapping needs cache_ratio or cache_bytes", owner) end
  if not has_counts and (o.evict_strategy == "dataset" or (o.warmup_ratio or 0) > 0) then
    local option = o.evict_strategy == "dataset" and "evict_strategy 'dataset'" or "warmup_ratio"
    check.fail("%s: %s needs an ids_freq_mapping for each table", owner, option)
  end
end

---Checks the options of the cache, and returns whether there is one.
---@param owner string
---@param configs moe.TableConfig[]
---@param o table
---@return boolean
function storage.is_cached(owner, configs, o)
  local is_cached = (o.cache_ratio or o.cache_bytes) ~= nil
  if o.cache_ratio and o.cache_bytes then check.fail("%s: give cache_ratio or cache_bytes, not both", owner) end
  if o.cache_ratio == 0 then check.fail("%s: cache_ratio must be above 0; leave it out for no cache", owner) end
  for _, name in ipairs(is_cached and {} or check.sorted_keys(storage.CACHE_OPTIONS)) do
    if o[name] ~= nil then check.fail("%s: %s needs cache_ratio or cache_bytes", owner, name) end
  end
  -- A file's rows would depend on the plan, so none is kept.
  if o.path and core.path_kind(o.path) ~= "folder" then
    check.fail("%s: path must be a folder, and %s is none", owner, o.path)
  end
  check_frequencies(owner, configs, o, is_cached)
  return is_cached
end

local function cache_ratio_of(layouts, o)
  local bytes = 0
  for _, layout in ipairs(layouts) do
    bytes = bytes + layout.rows * layout.width * dtypes.traits[o.dtype].size
  end
  return o.cache_ratio or math.min(1, o.cache_bytes / bytes)
end

local function new_cache(layout, ratio, o)
  local counts = {}
  for i, shard in ipairs(layout.shards) do
    local all = shard.config.ids_freq_mapping --[[@as moe.Tensor?]]
    counts[i] = all and all:to("cpu"):flatten():narrow(1, shard.first_row + 1, shard.rows)
  end
  return CachedStack {
    num_embeddings = layout.rows,
    embedding_dim = layout.width,
    cache_ratio = ratio,
    evict_strategy = o.evict_strategy or "lfu",
    ids_freq_mapping = counts[1] and core.cat(counts),
    warmup_ratio = not counts[1] and 0 or o.warmup_ratio,
    buffer_size = o.buffer_size,
    pin_weight = o.pin_weight,
    path = o.path,
    dtype = o.dtype,
    device = o.device,
  }
end

local function slice_of(shard)
  if shard.split == "columns" then return { dim = 2, first = shard.first_column + 1, length = shard.columns } end
  return { dim = 1, first = shard.first_row + 1, length = shard.rows }
end

local function set_first_values(weight, shard)
  local config, values = shard.config, weight:detach()
  if config.weight then
    local rows = config.weight:detach():narrow(1, shard.first_row + 1, shard.rows)
    values:copy_(rows:narrow(2, shard.first_column + 1, shard.columns))
  elseif config.padding_idx then
    local row = config.padding_idx - shard.first_row
    if row >= 0 and row < shard.rows then values:at(row):zero_() end
  end
end

-- `home` is the shard's stack and first row there, unless it has no rows.
local function new_table(shard, home, group, o)
  local config, module = shard.config, EmbeddingTable()
  local whole, slice = { config.num_embeddings, config.embedding_dim }, slice_of(shard)
  local bound = config.weight and 0 or math.sqrt(1 / config.num_embeddings)
  if home and home.stack.cache then
    local placement = check.merge(slice, { whole = whole, group = group })
    module.weight = core.new_stacked_table(home.stack.cache.weight, home.first_row, placement, bound)
  else
    local fill = { uniform = bound, slice = slice, replicas = group, dtype = o.dtype, device = o.device }
    module.weight = parameter.new(whole, fill)
  end
  set_first_values(parameter.marked(module.weight, "is_table"), shard)
  local where = shard.split ~= "whole" and ", by " .. shard.split or ""
  module._summary = ("%d x %d, %s%s"):format(config.num_embeddings, config.embedding_dim, config.mode, where)
  return module
end

---A table that a rank has no part of is a parameter with no rows, so that all the ranks have the same list.
---@param configs moe.TableConfig[]
---@param plan moe.TablePlan
---@param layouts moe.StackLayout[] This rank's.
---@param mesh moe.Mesh
---@param o table
---@return table<string, moe.nn.EmbeddingTable>
---@return moe.Stack[]
function storage.make(configs, plan, layouts, mesh, o)
  local tables, stacks, homes = {}, {}, {}
  local ratio = (o.cache_ratio or o.cache_bytes) and cache_ratio_of(layouts, o)
  for s, layout in ipairs(layouts) do
    stacks[s] = { layout = layout, weights = {}, cache = ratio and new_cache(layout, ratio, o) }
    for i, shard in ipairs(layout.shards) do
      homes[shard.config] = { stack = stacks[s], first_row = layout.first_rows[i] }
    end
  end
  for _, config in ipairs(configs) do
    local home = homes[config]
    local module = new_table(plans.shard(plan, config, mesh.size, mesh.rank), home, mesh.self, o)
    tables[config.name] = module
    module.keeps_float32 = ratio and true -- `to` leaves a cached table's type alone, and so that of its empty parts.
    if home then
      table.insert(home.stack.weights, module.weight)
      home.stack.matrix = home.stack.cache and home.stack.cache.weight or module.weight
    end
    config.weight, config.ids_freq_mapping = nil, nil
  end
  return tables, stacks
end

return storage
