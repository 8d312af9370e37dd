-- Continuing prompts, a token at a time.
local KVCache = require "moe.models.decoder.cache"
local StopStrings = require "moe.models.decoder.stop_strings"
local TokenGraph = require "moe.models.decoder.token_graph"
local autograd = require "moe.autograd"
local banned_tokens = require "moe.models.decoder.banned_tokens"
local cached_tokens = require "moe.models.decoder.cached_tokens"
local capturable = require "moe.models.decoder.capturable"
local check = require "moe.util.check"
local checked_arguments = require "moe.models.decoder.generation_options"
local core = require "moe.core"
local dispatch = require "moe.experts.dispatch"
local evaluate = require "moe.models.evaluate"
local forward_context = require "moe.autograd.forward_context"
local sampling = require "moe.models.decoder.sampling"

-- A capture costs more than several eager steps. So it is made only with some steps still to come, and no more are made
-- once changes to the model have wasted a few.
local MIN_REPLAYS, MAX_WASTED_GRAPHS = 4, 4

---One call of `generate` or `stream`.
---@class moe.Generation
---@field options table
---@field prompt moe.Tensor [batch, positions]
---@field prompt_mask? moe.Tensor
---@field end_ids? moe.Tensor
---@field vocabulary integer
---@field package _suppressed? moe.Tensor bool [vocabulary]
---@field cache moe.models.KVCache
---@field made integer The new tokens so far.
---@field input moe.Tensor What the model has yet to see: the prompt or its end, and then the last tokens, [batch, 1].
---@field seen moe.Tensor [batch, positions]: all tokens so far. Padding is replaced by the prompt's last token.
---@field ended moe.Tensor bool [batch, 1]
---@field all_ended? moe.Tensor Unless nothing can end a row.
---@field logprobs? moe.Tensor [made, batch], if they are wanted.
---@field package _stop_strings? moe.StopStrings
---@field package _record? moe.CachedTokens What the last step left in the user's cache.
---@field package _padding? moe.Tensor [batch, 1]: the positions before each prompt.
---@field package _model moe.models.Decoder
---@field package _modules moe.Module[]
---@field package _group? moe.Group The ranks that share the experts, and so must take the same number of steps.
---@field package _graph? moe.TokenGraph
---@field package _snapshot? moe.Snapshot The model as the graph knows it.
---@field package _graphs_to_spare integer
local Generation = {}
Generation.__index = Generation

local function goes_on(has_more, group)
  if not group then return has_more end
  return group:all_reduce(core.tensor({ has_more and 1 or 0 }, "int64", "cpu"), { purpose = "generating" }):item() > 0
end

---The prompts with their new tokens.
---@nodoc
---@return moe.Tensor [batch, positions]
function Generation:sequences()
  return core.cat({ self.prompt, self.seen:narrow(2, self.prompt:size(2) + 1, self.made) }, 2)
end

local function processed(self, logits)
  local shape = check.shape_text(logits:shape())
  for _, processor in ipairs(self.options.logits_processor) do
    local result = autograd.no_grad(processor, self:sequences(), logits)
    if result == nil then result = logits end
    local found = check.is_tensor(result) and check.shape_text(result:shape()) or check.describe(result)
    if found ~= shape then
      check.fail("generate: a logits_processor must return logits of shape %s, not %s", shape, found)
    end
    logits = result:detach():to(logits.device):float()
  end
  return logits
end

-- As in transformers, each row counts its positions from its first token. Some models see more than their differences.
local function positions_of(self, count)
  local cache = self.cache
  local indices = count == 1 and cache:position() or core.arange(count, self._padding.device) + cache.length
  return (indices - self._padding):maximum(0)
end

---The work of a step, in a graph or not. It changes only the cache.
---@nodoc
---@param input moe.Tensor
---@param mask? moe.Tensor
---@param seen moe.Tensor
---@param ended moe.Tensor
---@param key? integer|moe.Tensor See `sampling.choose`.
---@param banned? moe.Tensor bool [batch, vocabulary]
---@return moe.Tensor ids [batch, 1]
---@return moe.Tensor ended
---@return moe.Tensor? logprobs [batch, 1]
function Generation:choose(input, mask, seen, ended, key, banned)
  local call = { past_key_values = self.cache, logits_to_keep = 1, attention_mask = mask }
  call.position_ids = self._padding and positions_of(self, input:size(2))
  local logits = evaluate(self._modules, self._model, input, call):squeeze(2):float()
  local o = self.options
  local raw = o.return_logprobs and o.logprobs_mode == "raw" and logits:log_softmax(2)
  logits = sampling.penalize(logits, seen, o.repetition_penalty)
  if self._suppressed then logits = core.where(self._suppressed, -math.huge, logits) end
  if banned then logits = core.where(banned, -math.huge, logits) end
  if o.logits_processor[1] then logits = processed(self, logits) end
  local ids, logprobs = sampling.choose(logits, o, key, o.return_logprobs and not raw)
  if raw then logprobs = raw:gather(2, ids) end
  if not self.all_ended then return ids, ended, logprobs end
  if o.pad_token_id then ids = core.where(ended, o.pad_token_id, ids) end
  logprobs = logprobs and core.where(ended, 0, logprobs)
  return ids, self.end_ids and ended:logical_or(ids:eq(self.end_ids):any(2, true)) or ended, logprobs
end

local function ordinary_step(self)
  local mask, seed = self.prompt_mask, self.options.seed
  mask = mask and core.cat({ mask, core.ones({ #mask, self.made }, "bool", mask.device, true) }, 2)
  local key = seed and sampling.seed_at(seed, self.seen:size(2))
  local ids, ended, logprobs = self:choose(self.input, mask, self.seen, self.ended, key, banned_tokens.at_step(self))
  self.input, self.seen = ids, core.cat({ self.seen, ids }, 2)
  self.ended, self.all_ended = ended, self.all_ended and ended:all()
  self.logprobs = logprobs and core.cat { self.logprobs, logprobs:t() }
end

-- A capture that fails has changed nothing, and an ordinary step will raise whatever is really wrong.
local function new_graph(self, steps)
  core.synchronize() -- Raises the faults of earlier steps, which are not the capture's.
  local ok, result = pcall(TokenGraph.new, self, steps)
  if ok then return result end
  if tostring(result):find("interrupted") then error(result, 0) end
  check.warn(("generate: tokens are made without a graph, because: %s"):format(result))
end

-- The graph stops short of the step that grows the cache, or it would keep the old stores alive meanwhile.
local function try_capture(self)
  local steps = math.min(self.options.max_new_tokens - self.made, self.cache._capacity - self.cache.length - 1)
  if steps < MIN_REPLAYS or not self.cache:position() or banned_tokens.vary(self.options, self.made) then return end
  self._snapshot = capturable.snapshot(self._model)
  self._graph = capturable.allows(self._snapshot) and new_graph(self, steps) or nil
  if not self._graph then self._graphs_to_spare = 0 end
end

local function drop_unfit_graph(self, may_have_changed)
  local graph = self._graph
  if graph:fits() and (not may_have_changed or capturable.is_unchanged(self._snapshot)) then return end
  self._graph, self._graphs_to_spare = nil, self._graphs_to_spare - (graph.steps_left > 0 and 1 or 0)
end

-- In place, since a graph may be reading these tensors.
local function end_at_stop_strings(self)
  local stopped = self._stop_strings:push(self.input)
  if stopped then self.all_ended:copy_(self.ended:copy_(self.ended:logical_or(stopped)):all()) end
end

local function step(self, may_have_changed)
  if self._graph then drop_unfit_graph(self, may_have_changed) end
  -- An enclosing `collect` or `record` wants to see the plans.
  local is_watched, capacity, count = forward_context.current ~= nil, self.cache._capacity, self.input:size(2)
  if self._graph and not is_watched then
    self._graph:replay(self)
  else
    self._graph = nil
    ordinary_step(self)
  end
  self.made = self.made + 1
  if self._stop_strings then end_at_stop_strings(self) end
  if self._graph or is_watched or self._graphs_to_spare <= 0 then return end
  -- A step that had the shapes of the next was the warm-up for a capture.
  if count == 1 and self.cache._capacity == capacity then try_capture(self) end
end

-- The user's cache is cropped only at the first step, since it may change between `stream` and the loop.
local function step_with_users_cache(self, may_have_changed)
  local cache = self.cache
  if not self._record then
    cached_tokens.crop(self, self._model)
    self.input = self.prompt:narrow(2, cache.length + 1, self.prompt:size(2) - cache.length)
  elseif not cached_tokens.is_current(cache, self._record) then
    check.fail("generate: something else has used past_key_values since the last token")
  end
  step(self, may_have_changed)
  self._record = cached_tokens.record(self, self._model, self._record)
end

local function has_ended(self) return self.made > 0 and self.all_ended and self.all_ended:item() end

-- Makes the next tokens, which become `input`, or returns false. `may_have_changed` tells whether the caller may have
-- changed the model since the last step.
local function advance(self, may_have_changed)
  while true do
    local has_more = self.made < self.options.max_new_tokens and not has_ended(self)
    if not goes_on(has_more, self._group) then break end
    if has_more then
      local take_step = self.options.past_key_values and step_with_users_cache or step
      take_step(self, may_have_changed)
      return true
    end
    evaluate(self._modules, self._model, self.input:narrow(2, -1, 1)) -- Another rank needs this one's experts.
  end
  self._graph = nil
  return false
end

---@nodoc
---@return moe.Tensor? ids [batch]
---@return moe.Tensor? logprobs
function Generation:stream_next()
  if not advance(self, true) then return nil end
  local ids = self.input:view(#self.input)
  if not self.logprobs then return ids end
  return ids, core.alias(self.logprobs[self.made])
end

---@nodoc
---@return moe.Tensor ids
---@return moe.Tensor? logprobs
function Generation:finish()
  repeat
  until not advance(self, false)
  if not self.logprobs then return self:sequences() end
  return self:sequences(), self.logprobs:t():contiguous()
end

---@param model moe.models.Decoder
---@param input_ids moe.Tensor|integer[]|integer[][]
---@param options? moe.GenerationOptions
---@return moe.Generation
return function(model, input_ids, options)
  local prompt, o, vocabulary = checked_arguments(model, input_ids, options)
  local device, mask = prompt.device, o.attention_mask
  local has_graphs = device == "cpu" or core.can_capture(device)
  local self = setmetatable({
    options = o,
    prompt = prompt,
    prompt_mask = mask,
    _padding = mask and mask:cumsum(2):eq(0):sum(2, true),
    end_ids = #o.ends > 0 and core.tensor(o.ends, "int64", device) or nil,
    vocabulary = vocabulary,
    _suppressed = banned_tokens.always(o, vocabulary, device),
    _stop_strings = o.stop_strings[1] and StopStrings(o.stop_strings, o.tokenizer, prompt, mask),
    cache = o.past_key_values or KVCache(),
    made = 0,
    input = prompt,
    seen = mask and core.where(mask, prompt, prompt:narrow(2, -1, 1)) or prompt,
    ended = core.zeros({ #prompt, 1 }, "bool", device, false),
    all_ended = (o.ends[1] or o.stop_strings[1]) and core.zeros({}, "bool", device, false),
    logprobs = o.return_logprobs and core.zeros({ 0, #prompt }, "float32", device, 0) or nil,
    _model = model,
    _modules = {},
    _graphs_to_spare = has_graphs and not o.logits_processor[1] and MAX_WASTED_GRAPHS or 0,
  }, Generation)
  self.cache._expects_graph = has_graphs
  if not o.past_key_values then self.cache._max_capacity = prompt:size(2) + o.max_new_tokens end
  for _, module in model:named_modules() do
    local sharding = dispatch.sharding_of(module)
    self._modules[#self._modules + 1], self._group = module, self._group or sharding and sharding.peers
  end
  return self
end
