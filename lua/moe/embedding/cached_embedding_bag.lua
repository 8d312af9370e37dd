local Module = require "moe.nn.module"
local bag = require "moe.embedding.bag"
local check = require "moe.util.check"
local core = require "moe.core"
local dtypes = require "moe.tensor.dtypes"
local forward_context = require "moe.autograd.forward_context"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"
local stats = require "moe.embedding.stats"

---An embedding bag whose table is in host memory or a file, with a cache of the rows in use on the device. The cache
---changes its speed, and never a result.
---@class moe.nn.CachedEmbeddingBag: moe.Module
---@field weight moe.Tensor The table, on the CPU. Reading it gives the current rows, and changing it is noticed.
---@field num_embeddings integer
---@field embedding_dim integer
---@field cache_rows integer
---@field package _settings moe.BagOptions
---@field package _prepared table<moe.Tensor, { lookup: userdata, version: integer }>
---@field package _cache_op boolean
---@field package _result_dtype? string
---@overload fun(indices: moe.Tensor, offsets: moe.Tensor?, per_sample_weights: moe.Tensor?): moe.Tensor
local Cached = Module:extend("CachedEmbeddingBag")

local attach = Cached:adopt(core.CachedEmbeddingBag_metatable)
local methods = core.CachedEmbeddingBag

local function weak_keys() return setmetatable({}, { __mode = "k" }) end

---@class moe.CachedBagOptions: moe.BagOptions
---@field cache_ratio? number The share of the rows that the cache holds; 0.01 unless `cache_rows` is given.
---@field evict_strategy? "dataset"|"lfu" Evict the rarest by `ids_freq_mapping`, or the least used since loading.
---@field ids_freq_mapping? moe.Tensor|integer[] How often each id occurs in the data.
---@field warmup_ratio? number The share of the cache that starts out holding the commonest ids.
---@field buffer_size? integer The most rows in one transfer, or 0 for no limit.
---@field pin_weight? boolean Page-lock the table, so that a GPU gathers its rows itself.
---@field path? string A file or a folder to keep the table in, and not in memory.
---@field reuse? boolean Take the values from the file, if it exists.
---@field device? string Where the cache is.

---@type moe.Schema
local OPTIONS = check.merge(bag.OPTIONS, {
  num_embeddings = { "count", required = true },
  embedding_dim = { "count", required = true },
  cache_ratio = { "fraction" },
  cache_rows = { "count" },
  evict_strategy = { { "dataset", "lfu" }, "dataset" },
  ids_freq_mapping = { "any" },
  warmup_ratio = { "fraction", 0.7 },
  buffer_size = { "natural", 50000 },
  pin_weight = { "boolean", false },
  path = { "string" },
  reuse = { "boolean", false },
  dtype = { dtypes.floats },
  device = { "string" },
  _weight = { "tensor" },
})
schemas.register(OPTIONS, "moe.nn.CachedEmbeddingBag")

Cached._schema = OPTIONS

local function rows_to_cache(owner, o)
  if o.cache_rows and o.cache_ratio then check.fail("%s: give cache_ratio or cache_rows, not both", owner) end
  if o.cache_ratio == 0 then check.fail("%s: cache_ratio must be above 0", owner) end
  if (o.cache_rows or 0) > o.num_embeddings then
    check.fail("%s: cache_rows must be at most num_embeddings, %d, not %d", owner, o.num_embeddings, o.cache_rows)
  end
  return o.cache_rows or math.max(1, math.floor(o.num_embeddings * (o.cache_ratio or 0.01)))
end

local function own_path(path)
  local job = core.job()
  if not path or job.size == 1 or core.path_kind(path) == "folder" then return path end
  return ("%s.%d-of-%d"):format(path, job.rank, job.size)
end

-- Or the table would start from random values, beside the files of the one that was meant.
local function check_same_ranks(owner, path)
  if core.path_kind(own_path(path)) then return end
  local folder, name = path:match("^(.-)([^/]*)$")
  for _, file in ipairs(core.list_folder(folder .. ".") or {}) do
    local ranks = file == name and "1" or file:sub(1, #name) == name and file:match("^%.%d+%-of%-(%d+)$", #name + 1)
    if ranks and tonumber(ranks) ~= core.job().size then
      check.fail("%s: %s was written by %s ranks; only a checkpoint loads on another number", owner, path, ranks)
    end
  end
end

-- A table's memory is outside the pools, so it gives the collector no reason to run.
local COLLECT_BEFORE_ELEMENTS = 2 ^ 24

---Makes the table from checked options.
---@param o table
---@param columns? { first: integer, length: integer, group: moe.Group } This rank's, if not all.
---@param as_zeros? boolean
function Cached:_make_table(o, columns, as_zeros)
  local owner, body = self.class_name, debug.getfenv(self)
  local settings, cache_rows = bag.settings(owner, o, o.num_embeddings), rows_to_cache(owner, o)
  if o.reuse and not o.path then check.fail("%s: reuse needs a path", owner) end
  if o.reuse then check_same_ranks(owner, o.path) end
  local request = check.merge(o, columns or { first = 1, length = o.embedding_dim }, {
    whole = { o.num_embeddings, o.embedding_dim },
    dtype = o.dtype or (o._weight and o._weight:is_floating_point() and o._weight.dtype or "float32"),
    bound = as_zeros and 0 or 1 / o.num_embeddings,
    padding_idx = settings.padding_idx,
    cache_rows = cache_rows,
    warm_rows = math.ceil(cache_rows * o.warmup_ratio),
    ids_freq_mapping = bag.frequencies(owner, o),
    path = own_path(o.path),
  })
  if o.path or o.num_embeddings * o.embedding_dim >= COLLECT_BEFORE_ELEMENTS then collectgarbage() end
  body.weight = parameter.marked(core.new_table(request, self), "is_table")
  body.num_embeddings, body.embedding_dim, body.cache_rows = o.num_embeddings, o.embedding_dim, cache_rows
  self._settings, self._prepared, self._cache_op = settings, weak_keys(), true
end

function Cached._allocate(class)
  return attach(core.empty_bag(), { { "weight" }, { "num_embeddings" }, { "embedding_dim" }, { "cache_rows" } }, class)
end

---@param rows integer|table Or all the options, with `num_embeddings` and `embedding_dim`.
---@param width? integer
---@param options? moe.CachedBagOptions
function Cached:init(rows, width, options)
  local owner = self.class_name
  self:_make_table(check.options(owner, OPTIONS, bag.constructor_options(owner, rows, width, options)))
end

---@param class any
---@param weight moe.Tensor
---@param options? table
---@return any
function Cached._over_copy(class, weight, options)
  local o = check.merge({ buffer_size = 0 }, check.value("from_pretrained", "the options", "table", options or {}))
  local frozen = o.freeze == nil or check.value("from_pretrained", "freeze", "boolean", o.freeze)
  o.freeze, o._weight, o.num_embeddings, o.embedding_dim = nil, weight, bag.sizes_of("from_pretrained", weight)
  return class(o):requires_grad_(not frozen)
end

---A bag over a copy of `weight`, which is not trained unless `freeze` is false.
---@param weight moe.Tensor
---@param options? table Those of a new bag, and `freeze`.
---@return moe.nn.CachedEmbeddingBag
function Cached.from_pretrained(weight, options) return Cached:_over_copy(weight, options) end

---Brings a batch's rows into the cache ahead of its call, and returns the indices to call with. See `set_cache_op`.
---@param indices moe.Tensor
---@return moe.Tensor
function Cached:prepare_ids(indices)
  local lookup, prepared = core.look_up(self.weight, indices, true), indices:detach()
  self._prepared[prepared] = { lookup = lookup, version = prepared:version() }
  return prepared
end

---With false, calls leave counting to `prepare_ids`, and rows that it has brought are kept until they have been used.
---A call still loads any row that it finds missing.
---@param enabled boolean
function Cached:set_cache_op(enabled)
  self._cache_op = check.value("set_cache_op", "the argument", "boolean", enabled)
  methods.set_prefetching(self, not enabled)
end

---Runs a call on this rank's columns.
---@param call moe.BagCall
---@return moe.Tensor
function Cached:_run(call)
  local prepared = self._prepared[call.indices]
  call.lookup = prepared and prepared.version == call.indices:version() and prepared.lookup or nil
  call.uncounted = not self._cache_op or forward_context.is_recomputing()
  local bags = bag.run(self.weight, self._settings, call)
  return self._result_dtype and bags:to(self._result_dtype) or bags
end

---@param indices moe.Tensor On the CPU, they are looked up while the device is still busy with earlier work.
---@param offsets? moe.Tensor
---@param per_sample_weights? moe.Tensor
---@return moe.Tensor
function Cached:forward(indices, offsets, per_sample_weights)
  return self:_run { indices = indices, offsets = offsets, per_sample_weights = per_sample_weights }
end

---Writes the changed rows back to the table, empties the cache and forgets its counts. Training may go on.
function Cached:flush() methods.flush(self) end

---What the cache has done since it was made, or since `reset_stats`.
---@return moe.CacheStats
function Cached:stats() return stats.complete(methods.stats(self)) end

---Sets the statistics to zero.
function Cached:reset_stats() methods.reset_stats(self) end

---Prints the statistics.
function Cached:print_comm_stats_() print(self:stats()) end

---The bytes in an element of the table.
---@return integer
function Cached:element_size() return dtypes.traits[self.weight.dtype].size end

-- Module:to leaves the table alone. A device is where the cache goes, and a type is that of the results.
function Cached:_follow(target, is_dtype)
  if is_dtype then
    self._result_dtype = target
  else
    core.move_cache(self.weight, target)
    self._prepared = weak_keys()
  end
end

function Cached:summary()
  local text, device = "%d x %d, %s, %d rows cached on %s", core.cache_device(self.weight)
  return text:format(self.num_embeddings, self.embedding_dim, self._settings.mode, self.cache_rows, device)
end

return Cached --[[@as moe.BagClass]]
