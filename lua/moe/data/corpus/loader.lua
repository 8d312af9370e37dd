local arguments = require "moe.util.arguments"
local check = require "moe.util.check"
local core = require "moe.core"
local corpora = require "moe.data.corpus"
local meshes = require "moe.distributed.mesh"
local permuted = require "moe.data.corpus.permutation"
local schemas = require "moe.util.schemas"

local OWNER, IGNORED = "CorpusLoader", -100

---Endless batches of packed documents. Each row is a run of one corpus, and the order of the rows depends on neither
---the batch size nor the ranks. Among ranks, each gets its share of every batch.
---@class moe.CorpusLoader
---@field tokens_done integer Served so far, on all ranks together.
---@field epochs_done number[] For each corpus, how many times it has been served, such as 0.25.
---@field package _sources moe.CorpusSource[]
---@field package _options table
---@field package _mesh? moe.Mesh
local CorpusLoader = {}
CorpusLoader.__index = CorpusLoader

---@class moe.CorpusSource
---@field corpus moe.Corpus
---@field rows integer In an epoch.
---@field share number
---@field served integer Rows.
---@field mixed integer Rows since the shares last changed.

local function count_done(self)
  self.tokens_done, self.epochs_done = 0, {}
  for i, source in ipairs(self._sources) do
    self.tokens_done = self.tokens_done + source.served * self._options.length
    self.epochs_done[i] = source.served / source.rows
  end
end

-- Each row comes from the source that is furthest behind its share. Returns the sources and their rows' numbers, and
-- how many each source has given.
local function choose_rows(sources, count)
  local chosen, taken, total = {}, {}, 0
  for i, source in ipairs(sources) do
    taken[i], total = 0, total + source.mixed
  end
  for row = 1, count do
    local best, largest = 0, -math.huge
    for i, source in ipairs(sources) do
      local lag = source.share * (total + row) - source.mixed - taken[i]
      if source.share > 0 and lag > largest then
        best, largest = i, lag
      end
    end
    chosen[row], taken[best] = { source = best, number = sources[best].served + taken[best] }, taken[best] + 1
  end
  return chosen, taken
end

-- A row has one token more than its length, which is its last label and the next row's first input.
local function read_row(self, row)
  local o, source = self._options, self._sources[row.source]
  local epoch, position = math.floor(row.number / source.rows), row.number % source.rows
  if o.shuffle then position = permuted(position, source.rows, { o.seed, row.source, epoch % 2 ^ 32 }) end
  return source.corpus:read(position * o.length + 1, o.length + 1)
end

local function read_rows(self, rows)
  local ids, starts = { core.zeros({ 0 }, "int64", "cpu", 0) }, { core.zeros({ 0 }, "bool", "cpu", 0) }
  for i, row in ipairs(rows) do
    ids[i], starts[i] = read_row(self, row)
  end
  local width = self._options.length + 1
  return core.cat(ids):view(#rows, width), core.cat(starts):view(#rows, width)
end

---The next batch, for a decoder's options of these names. All are int64 [rows, length], on the loader's device.
---@return moe.Tensor input_ids
---@return moe.Tensor shift_labels The token after each, or -100 where that is of another document.
---@return moe.Tensor document_ids From 1 in each row.
function CorpusLoader:next()
  local o, mesh, own = self._options, self._mesh, {}
  local rows, taken = choose_rows(self._sources, o.batch_size)
  local first, count = meshes.part(o.batch_size, mesh and mesh.batch_count or 1, mesh and mesh.batch_rank or 0)
  for i = 1, count do
    own[i] = rows[first + i - 1]
  end
  local ids, starts = read_rows(self, own)
  local is_last = starts:narrow(2, 2, o.length)
  local labels = core.where(is_last, IGNORED, ids:narrow(2, 2, o.length))
  local documents = is_last:long():cumsum(2) - is_last:long() + 1
  local batch = { ids:narrow(2, 1, o.length):contiguous():to(o.device), labels:to(o.device), documents:to(o.device) }
  for i, source in ipairs(self._sources) do
    source.served, source.mixed = source.served + taken[i], source.mixed + taken[i]
  end
  count_done(self)
  return batch[1], batch[2], batch[3]
end

---@return table
function CorpusLoader:state_dict()
  local o, sources = self._options, {}
  for i, source in ipairs(self._sources) do
    sources[i] =
      { checksum = source.corpus.checksum, share = source.share, served = source.served, mixed = source.mixed }
  end
  return { length = o.length, shuffle = o.shuffle, seed = o.seed, sources = sources }
end

---@param state table
function CorpusLoader:check_state_dict(state)
  check.value(OWNER, "the state", "table", state)
  check.value(OWNER, "the state's seed", "natural", state.seed)
  for _, name in ipairs { "length", "shuffle" } do
    if state[name] ~= self._options[name] then
      local text = "%s: the state is for %s = %s, but this has %s"
      check.fail(text, OWNER, name, check.describe(state[name]), check.describe(self._options[name]))
    end
  end
  if #check.value(OWNER, "the state's sources", "table", state.sources) ~= #self._sources then
    check.fail("%s: the state is for %d corpora, but this has %d", OWNER, #state.sources, #self._sources)
  end
  for i, source in ipairs(self._sources) do
    local saved = check.value(OWNER, "each of the state's sources", "table", state.sources[i])
    for _, name in ipairs { "served", "mixed" } do
      check.value(OWNER, "the state's " .. name, "natural", saved[name])
    end
    if saved.checksum ~= source.corpus.checksum then
      check.fail("%s: %s holds other tokens than corpus %d of the state", OWNER, source.corpus.path, i)
    end
  end
end

---The batch size and the weights may differ from those that the state was saved with.
---@param state table
function CorpusLoader:load_state_dict(state)
  self:check_state_dict(state)
  local has_same_shares = true
  for i, source in ipairs(self._sources) do
    has_same_shares = has_same_shares and state.sources[i].share == source.share
  end
  for i, source in ipairs(self._sources) do
    source.served, source.mixed = state.sources[i].served, has_same_shares and state.sources[i].mixed or 0
  end
  self._options.seed = state.seed % 2 ^ 32
  count_done(self)
end

arguments.limit(CorpusLoader)

local OPTIONS = {
  batch_size = { "count", required = true },
  length = { "count", required = true },
  weights = { "table" },
  shuffle = { "boolean", true },
  shard = { "boolean", true },
  seed = { "integer" },
  device = { "string" },
}
schemas.register(OPTIONS, "moe.data.CorpusLoader")

local function new_sources(list, o)
  if o.weights and #o.weights ~= #list then
    check.fail("%s: there are %d weights for %d corpora", OWNER, #o.weights, #list)
  end
  local sources, total = {}, 0
  for i = 1, math.max(1, #list) do
    local corpus = list[i]
    if not corpora.is_corpus(corpus) then
      check.fail("%s: expected what moe.data.Corpus gives, not %s", OWNER, check.describe(corpus))
    end
    local rows = math.floor((corpus.num_tokens - 1) / o.length)
    if rows < 1 then
      local text = "%s: %s has %d tokens, and a row of length %d takes one more than that length"
      check.fail(text, OWNER, corpus.path, corpus.num_tokens, o.length)
    end
    local weight = o.weights and check.value(OWNER, "each weight", "nonnegative", o.weights[i]) or rows
    sources[i], total = { corpus = corpus, rows = rows, share = weight, served = 0, mixed = 0 }, total + weight
  end
  check.value(OWNER, "the sum of the weights", "positive", total)
  for _, source in ipairs(sources) do
    source.share = source.share / total
  end
  corpora.check_same_tokenizer(OWNER, list)
  return sources
end

---@param sources moe.Corpus|moe.Corpus[]
---@param options table `batch_size` counts rows, for all ranks together unless `shard` is false. `weights` has each
---corpus's share of the rows, in any unit; by default its size.
---@return moe.CorpusLoader
return function(sources, options)
  local o = check.options(OWNER, OPTIONS, options)
  local list = corpora.is_corpus(sources) and { sources } or check.value(OWNER, "the corpora", "table", sources)
  o.seed, o.device = (o.seed or core.random_state()[1]) % 2 ^ 32, core.device_name(o.device)
  local self = { _sources = new_sources(list, o), _options = o, _mesh = o.shard and meshes.required(OWNER) or nil }
  count_done(self)
  return setmetatable(self, CorpusLoader)
end
