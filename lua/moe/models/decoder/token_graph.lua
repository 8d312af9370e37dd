-- A step of generation as one graph. All that changes from token to token lives on the device, so a replay takes
-- no argument and returns nothing. It lasts until the KV cache has to grow.
local check = require "moe.util.check"
local core = require "moe.core"
local captured_graph = require "moe.cuda_graph.captured_graph"
local sampling = require "moe.models.decoder.sampling"

---@class moe.TokenGraph
---@field steps_left integer
---@field package _graph moe.CapturedGraph
---@field package _tokens moe.Tensor [positions, batch]. Unfilled rows repeat a token, which leaves the penalty alone.
---@field package _last moe.Tensor int64 [1]: the last row that has been filled.
---@field package _keys? moe.Tensor With a seed: the random key of the step that follows each row.
---@field package _ended moe.Tensor bool [batch, 1]
---@field package _all_ended? moe.Tensor Unless nothing can end a row.
---@field package _logprobs? moe.Tensor [new tokens, batch]
local TokenGraph = {}
TokenGraph.__index = TokenGraph

-- The keys of `count` steps, of which the first has seen `seen` tokens.
local function random_keys(seed, seen, count, device)
  local keys = {}
  for i = 1, count do
    keys[i] = core.next_key(sampling.seed_at(seed, seen + i - 1), "cpu"):view(1)
  end
  return core.cat(keys):to(device)
end

local function step(self, run, first)
  local batch, tokens = self._tokens:size(2), self._tokens
  local input = tokens:index_select(1, self._last):view(batch, 1)
  local key = self._keys and self._keys:index_select(1, self._last - first)
  local ids, ended, logprobs = run:choose(input, nil, tokens:t(), self._ended, key)
  core.index_copy_(tokens, 1, self._last:add_(1), ids:view(1, batch))
  if logprobs then core.index_copy_(self._logprobs, 1, self._last - run.prompt:size(2), logprobs:view(1, batch)) end
  if self._all_ended then self._all_ended:copy_(self._ended:copy_(ended):all()) end
end

-- With the model's device as the default, since a graph holds the work of only one.
local function record(run, device, fn)
  local default = core.device_name()
  local function restore()
    core.set_default_device(default)
    run.cache._prompt_mask = nil
  end
  core.set_default_device(device)
  run.cache._prompt_mask = run.prompt_mask
  return check.finally(restore, pcall(captured_graph.new, fn, check.pack(), "", device))
end

---Captures the next step of a run. Nothing has run when it returns or raises.
---@param run moe.Generation
---@param steps integer How many replays there is to be room for.
---@return moe.TokenGraph
function TokenGraph.new(run, steps)
  local batch, seen = unpack(run.seen:shape())
  local device, seed = run.seen.device, sampling.draws(run.options) and run.options.seed
  local self = setmetatable({
    steps_left = steps,
    _tokens = core.cat { run.seen:t(), run.input:t():expand(steps, batch) },
    _last = core.full({ 1 }, "int64", device, seen - 1),
    _keys = seed and random_keys(seed, seen, steps, device) or nil,
    _ended = run.ended:clone(),
    _all_ended = run.all_ended and run.all_ended:clone(),
    _logprobs = run.logprobs and core.cat { run.logprobs, core.zeros({ steps, batch }, "float32", device, 0) },
  }, TokenGraph)
  self._graph = record(run, device, function() step(self, run, seen - 1) end)
  return self
end

---@return boolean
function TokenGraph:fits() return self.steps_left > 0 and self._graph:fit() == "fits" end

---Makes a token in one launch. The run's tensors become views, so it can go on by ordinary calls at any time.
---@param run moe.Generation
function TokenGraph:replay(run)
  self._graph:replay {}
  self.steps_left = self.steps_left - 1
  local seen = #self._tokens - self.steps_left
  run.seen, run.ended, run.all_ended = self._tokens:narrow(1, 1, seen):t(), self._ended, self._all_ended
  run.logprobs = self._logprobs and self._logprobs:narrow(1, 1, #self._logprobs - self.steps_left)
  -- The user gets this row, and a tape that saves it must not take the later rows for changes to it.
  run.input = core.alias(self._tokens[seen]):unsqueeze(2)
end

return TokenGraph
