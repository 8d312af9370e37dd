local Layer = require "moe.models.decoder.layer"
local blocks = require "moe.models.decoder.blocks"
local calls = require "moe.nn.causal.call"
local check = require "moe.util.check"
local collect = require "moe.routing.collect"
local core = require "moe.core"
local head = require "moe.models.decoder.head"
local nested = require "moe.util.nested"
local nn = require "moe.nn"
local parameter = require "moe.nn.parameter"
local perplexity = require "moe.models.decoder.perplexity"
local policies = require "moe.routing.policy"
local recompute = require "moe.autograd.recompute"
local resolve = require "moe.models.decoder.resolve"
local schemas = require "moe.util.schemas"
local settings = require "moe.models.decoder.settings"
local start_generating = require "moe.models.decoder.generation"

---A causal language model, dense or with experts. The options are those of its family's config.json.
---@class moe.models.Decoder: moe.Module
---@field config table Its settings as it was built, with the defaults filled in.
---@field generation_config table The defaults of `generate` and `stream`.
---@field gradient_checkpointing boolean Whether backward runs each layer again, instead of keeping its activations.
---@field embed_tokens moe.nn.Embedding
---@field layers moe.models.DecoderLayer[]
---@field norm moe.nn.RMSNorm
---@field lm_head? moe.nn.Linear Absent where the embedding table serves.
---@overload fun(input_ids: moe.Tensor, options: table?): moe.Tensor, moe.Tensor
local Decoder = nn.Module:extend("Decoder")

local OWN_OPTIONS = check.merge(parameter.PLACE, { policy = { "any" } })
schemas.register(check.merge(OWN_OPTIONS, settings.OPTIONS), "moe.models.Decoder")

-- The options that are no part of a config, and the others.
local function split_options(options)
  local own, others = {}, {}
  for name, value in pairs(check.value("Decoder", "the options", "table", options or {})) do
    (OWN_OPTIONS[name] and own or others)[name] = value
  end
  return check.options("Decoder", OWN_OPTIONS, own), others
end

-- Unlike the option of nn.Embedding, this leaves the row's values alone, so a table that is loaded is never drawn.
local function padding_row(config)
  local id, rows = config.pad_token_id, config.vocab_size
  if not id or id >= -rows and id < rows then return id and id % rows or nil end
  check.warn(("Decoder: pad_token_id = %d names none of the %d rows of the embedding table"):format(id, rows))
end

local function new_layers(self, family, place, policy)
  local config, layers = self.config, {}
  local is_dense = settings.layer_set("Decoder", "mlp_only_layers", config.mlp_only_layers)
  for id = 0, config.num_hidden_layers - 1 do
    local kind = config.layer_types and config.layer_types[id + 1] or nil
    local layer = { id = id, type = kind, place = place, family = family, policy = not is_dense[id] and policy or nil }
    layer.rotary = config.rope_parameters and self.rotary[kind] or self.rotary
    layers[id + 1] = (family.layer or Layer)(config, layer)
    layers[id + 1]._built_as = id
  end
  return layers
end

function Decoder:init(options)
  local o, given = split_options(options)
  local place, config, family = { dtype = o.dtype, device = o.device }, resolve("Decoder", given)
  if o.policy and not config.num_experts then
    check.fail("Decoder: a %s model has no experts for a policy to choose from; see moe.upcycle", config.model_type)
  end
  self.config, self.generation_config, self.gradient_checkpointing = config, {}, false
  self._built_from = nested.copy(config)
  self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, check.merge(place, { std = 0.02 }))
  self.embed_tokens.padding_idx = padding_row(config)
  self.extra_inputs = family.extra_inputs and family.extra_inputs(config, place)
  self.rotary = blocks.rotary(config, place.device)
  self._shared_rotary = self.rotary
  self.layers = new_layers(self, family, place, o.policy or config.num_experts and blocks.policy(config))
  self.norm = blocks.norm(config, { place = place })
  local head_options = check.merge(place, { bias = config.lm_head_bias })
  if not config.tie_word_embeddings then
    self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, head_options)
  elseif config.lm_head_bias then
    self.lm_head_bias = parameter.placed(place, { config.vocab_size }, { constant = 0 })
  end
end

-- The layers get a `rotary` that has replaced the model's.
local function share_rotary(self)
  for _, module in self:named_modules() do
    if module.rotary == self._shared_rotary then module.rotary = self.rotary end
  end
  self._shared_rotary = self.rotary
end

local function last(tensor, count) return tensor:narrow(2, tensor:size(2) - count + 1, count) end

-- A layer may have a second result, with tensors for later layers.
local function run_layers(self, x, call, states)
  local repeats = self.gradient_checkpointing and core.grad_enabled()
  for _, layer in ipairs(self.layers) do
    if states then table.insert(states, x) end
    local shared
    if repeats then
      x, shared = recompute(layer, x, call)
    else
      x, shared = layer(x, call)
    end
    if type(shared) == "table" then call.shared = check.merge(call.shared or {}, shared) end
  end
  return x
end

local CALL = check.merge(calls.OPTIONS, {
  logits_to_keep = { "count" },
  labels = { "tensor" },
  shift_labels = { "tensor" },
  output_hidden_states = { "boolean", false },
})
schemas.register(CALL, "models.Decoder:forward")

---@class moe.DecoderOptions: moe.CausalOptions
---@field logits_to_keep? integer Gives the logits of only so many last positions.
---@field labels? moe.Tensor Of the input's shape: each position predicts the next label, unless that is -100.
---@field shift_labels? moe.Tensor In place of `labels`: each position predicts its own.
---@field output_hidden_states? boolean Adds a third result: each layer's input, and then the final norm's output.

---@param input_ids moe.Tensor [batch, positions]
---@param options? moe.DecoderOptions
---@return moe.Tensor logits [batch, positions, vocab_size]. With labels, their mean cross-entropy instead.
---@return moe.Tensor loss The sum of the routing losses, to be added to the task's.
---@return moe.Tensor[]? hidden_states
function Decoder:forward(input_ids, options)
  local o, config = check.options("Decoder", CALL, options), self.config
  if check.value("Decoder", "input_ids", "tensor", input_ids):dim() ~= 2 then
    check.fail("Decoder: input_ids must be [batch, positions], not %s", check.shape_text(input_ids:shape()))
  end
  if self.rotary ~= self._shared_rotary then share_rotary(self) end
  input_ids = input_ids:to(self.embed_tokens.weight.device)
  local call, count = calls.new("Decoder", input_ids, o), input_ids:size(2)
  local targets, x = head.targets(o, input_ids, call.documents), self.embed_tokens(input_ids)
  if config.embedding_multiplier ~= 1 then x = x * config.embedding_multiplier end
  call.routing = { token_ids = input_ids, mask = call.mask }
  call.extra_inputs = self.extra_inputs and self.extra_inputs(input_ids, x)
  local states = o.output_hidden_states and {} or nil
  local plans, hidden = collect(run_layers, self, x, call, states)
  if states then table.insert(states, self.norm(hidden)) end
  local function kept(all) return o.logits_to_keep and last(all, math.min(count, o.logits_to_keep)) or all end
  hidden = states and kept(states[#states]) or self.norm(kept(hidden))
  local result = targets and head.loss(self, hidden, targets) or head.logits(self, hidden)
  call:finish()
  if states then return result, plans.loss, states end
  return result, plans.loss
end

---An iterator that gives each next token as it comes, the end token included: int64 [batch]. With `return_logprobs`,
---their log-probabilities come second.
---@param input_ids moe.Tensor|integer[]|integer[][] [positions] or [batch, positions]. Lists may differ in length.
---@param options? moe.GenerationOptions The model's `generation_config` fills in what they leave out.
---@return fun(): moe.Tensor?, moe.Tensor?
function Decoder:stream(input_ids, options)
  local run = start_generating(self, input_ids, options)
  return function() return run:stream_next() end
end

---Continues prompts until each has an end token or a stop string, or `max_new_tokens` more.
---@param input_ids moe.Tensor|integer[]|integer[][] [positions] or [batch, positions]. Lists may differ in length.
---@param options? moe.GenerationOptions The model's `generation_config` fills in what they leave out.
---@return moe.Tensor ids [batch, positions]: the prompts with their new tokens.
---@return moe.Tensor? logprobs With `return_logprobs`: [batch, new tokens], and 0 after a row's end.
function Decoder:generate(input_ids, options) return start_generating(self, input_ids, options):finish() end

---The exponential of the mean loss on a text, in evaluation mode. The text is cut into windows of `length` tokens that
---see nothing of each other, and every token but the first is predicted once.
---@param ids moe.Tensor|integer[] [positions]
---@param options? { length: integer?, batch_size: integer? }
---@return number
function Decoder:perplexity(ids, options) return perplexity(self, ids, options) end

-- After surgery, the config takes the settings that the layers now have, if it has a place for them.
function Decoder:_follow_layers()
  for _, layer in ipairs(self.config.num_experts and self.layers or {}) do
    local routing = layer.mlp.experts and select(2, policies.describe(layer.mlp.policy))
    for _, config in ipairs(layer.mlp.experts and { self.config, self._built_from } or {}) do
      config.num_experts = layer.mlp.experts.num_experts
      config.num_experts_per_tok = routing and routing.top_k or config.num_experts_per_tok
    end
  end
end

function Decoder:summary() return self.config.model_type end

return Decoder --[[@as fun(options: table): moe.models.Decoder]]
