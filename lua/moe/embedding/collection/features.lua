-- The input of a collection: for each key, a bag of ids for each example.
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

local features = {}

---The bags of several features, for the same examples, in one list of ids.
---@class moe.nn.KeyedJaggedTensor
---@field keys string[]
---@field values moe.Tensor int64 on the CPU: the ids, key after key, and within a key example after example.
---@field offsets moe.Tensor int64 on the CPU, [keys * batch_size + 1]: where each bag starts, and the last ends.
---@field weights? moe.Tensor One for each id.
---@field batch_size integer
---@field _positions table<string, integer> Of the keys.
---@field _unweighted table<string, true> Keys whose weights are only filled in.
local KeyedJaggedTensor = {}

function KeyedJaggedTensor:__tostring()
  local text = "KeyedJaggedTensor(%d keys, %d examples, %d ids%s)"
  return text:format(#self.keys, self.batch_size, #self.values, self.weights and ", weighted" or "")
end

---@type moe.Schema
local BAGS =
  { values = { "tensor", required = true }, lengths = { "tensor" }, offsets = { "tensor" }, weights = { "tensor" } }

local OPTIONS = check.merge(BAGS, { keys = { "table", required = true } })
schemas.register(OPTIONS, "moe.nn.KeyedJaggedTensor")

local function integers(owner, name, tensor)
  if not tensor.dtype:find("int") then check.fail("%s: the %s must be integers, not %s", owner, name, tensor.dtype) end
  return tensor:to("cpu"):long():flatten()
end

local function flat_weights(owner, weights, values)
  if not weights then return nil end
  local shape, wanted = check.shape_text(weights:shape()), check.shape_text(values:shape())
  if not weights:is_floating_point() or shape ~= wanted then
    check.fail("%s: the weights must be floats of shape %s, not %s of shape %s", owner, wanted, weights.dtype, shape)
  end
  return weights:flatten()
end

-- The order of the offsets is checked when they are used, where the feature is known.
local function offsets_of(owner, o)
  if (o.lengths ~= nil) == (o.offsets ~= nil) then check.fail("%s: give either lengths or offsets", owner) end
  if o.values:dim() ~= 1 then
    check.fail("%s: the values must have 1 dimension, not shape %s", owner, check.shape_text(o.values:shape()))
  end
  local offsets = o.lengths and core.offsets_of(integers(owner, "lengths", o.lengths))
    or integers(owner, "offsets", o.offsets)
  if #offsets > 0 and offsets[1]:item() == 0 and offsets[#offsets]:item() == #o.values then return offsets end
  if o.offsets then check.fail("%s: the offsets must run from 0 to the number of values, %d", owner, #o.values) end
  check.fail("%s: the lengths add up to %d, but there are %d values", owner, offsets[#offsets]:item(), #o.values)
end

local function assemble(keys, values, offsets, weights)
  local self = { keys = {}, values = values, offsets = offsets, weights = weights, _positions = {}, _unweighted = {} }
  for i, key in ipairs(keys) do
    if self._positions[check.value("KeyedJaggedTensor", "each key", "string", key)] then
      check.fail("KeyedJaggedTensor: there are two keys '%s'", key)
    end
    self.keys[i], self._positions[key] = key, i
  end
  self.batch_size = (#offsets - 1) / #keys
  if self.batch_size % 1 ~= 0 then
    check.fail("KeyedJaggedTensor: %d bags are not the same number for each of %d keys", #offsets - 1, #keys)
  end
  return setmetatable(self, KeyedJaggedTensor)
end

---The bags of several features, for an `EmbeddingBagCollection`. `values` has the ids of the first key's bags, then
---those of the next. `lengths` has the size of each bag in that order; or `offsets` its start, and at last the end.
---@param options { keys: string[], values: moe.Tensor, lengths: moe.Tensor?, offsets: moe.Tensor?, weights: any }
---@return moe.nn.KeyedJaggedTensor
function features.new(options)
  local owner = "KeyedJaggedTensor"
  local o = check.options(owner, OPTIONS, options)
  if #o.keys == 0 then check.fail("%s: keys must be a list of at least one name", owner) end
  local offsets = offsets_of(owner, o)
  return assemble(o.keys, integers(owner, "values", o.values), offsets, flat_weights(owner, o.weights, o.values))
end

-- One feature's ids, the lengths of its bags, and its weights.
local function read_feature(owner, given)
  if not check.is_tensor(given) and type(given) ~= "table" then
    check.fail("%s must be a tensor of ids or a table with values, not %s", owner, check.describe(given))
  end
  local o = check.is_tensor(given) and { values = given } or check.options(owner, BAGS, given)
  local ids, weights = integers(owner, "ids", o.values), flat_weights(owner, o.weights, o.values)
  if o.lengths or o.offsets then
    local offsets = offsets_of(owner, o)
    return ids, offsets:narrow(1, 2, #offsets - 1) - offsets:narrow(1, 1, #offsets - 1), weights
  end
  local shape = o.values:shape()
  if #shape ~= 1 and #shape ~= 2 then
    check.fail("%s: the ids must be [examples] or [examples, n], not %s", owner, check.shape_text(shape))
  end
  return ids, core.full({ shape[1] }, "int64", "cpu", shape[2] or 1), weights
end

local function from_map(owner, map, keys, device)
  local ids, lengths, weights, unweighted = {}, {}, {}, {}
  for i, key in ipairs(keys) do
    ids[i], lengths[i], weights[i] = read_feature(("%s: feature '%s'"):format(owner, key), map[key])
    if #lengths[i] ~= #lengths[1] then
      check.fail("%s: feature '%s' has %d examples, but '%s' has %d", owner, key, #lengths[i], keys[1], #lengths[1])
    end
  end
  local is_weighted = next(weights) ~= nil
  for i, key in ipairs(is_weighted and keys or {}) do
    unweighted[key] = not weights[i] or nil
    weights[i] = weights[i] and weights[i]:to(device, "float32") or core.full({ #ids[i] }, "float32", device, 1)
  end
  local joined =
    assemble(keys, core.cat(ids), core.offsets_of(core.cat(lengths)), is_weighted and core.cat(weights) or nil)
  joined._unweighted = unweighted
  return joined
end

---A collection's argument as one list of ids, which has at least these keys.
---@param owner string
---@param given any
---@param keys string[]
---@param device string For the weights.
---@return moe.nn.KeyedJaggedTensor
function features.read(owner, given, keys, device)
  if type(given) ~= "table" then
    check.fail("%s: expected a KeyedJaggedTensor or a table of features by name, not %s", owner, check.describe(given))
  end
  local is_joined = getmetatable(given) == KeyedJaggedTensor
  for _, key in ipairs(keys) do
    if (is_joined and given._positions or given)[key] == nil then
      check.fail("%s: feature '%s' is missing", owner, key)
    end
  end
  return is_joined and given or from_map(owner, given, keys, device)
end

return features
