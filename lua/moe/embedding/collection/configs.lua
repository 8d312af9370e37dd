-- The description of a collection's tables.
local bag = require "moe.embedding.bag"
local check = require "moe.util.check"

---@class moe.TableConfig
---@field name string
---@field num_embeddings integer
---@field embedding_dim integer
---@field feature_names? string[] The features that look it up; by default one, of the table's own name.
---@field mode? "sum"|"mean"
---@field padding_idx? integer
---@field max_norm? number
---@field norm_type? number
---@field ids_freq_mapping? moe.Tensor|integer[]
---@field weight? moe.Tensor The whole table to start from.

---@type moe.Schema
local OPTIONS = {
  name = { "string", required = true },
  num_embeddings = { "count", required = true },
  embedding_dim = { "count", required = true },
  feature_names = { "table" },
  mode = { { "sum", "mean" }, "sum" },
  padding_idx = { "integer" },
  max_norm = { "positive" },
  norm_type = { "any", 2 },
  ids_freq_mapping = { "any" },
  weight = { "tensor" },
}

local function check_features(owner, names)
  local seen = {}
  if #names == 0 then check.fail("%s: feature_names must be a list of at least one name", owner) end
  for _, name in ipairs(names) do
    if seen[check.value(owner, "each of feature_names", "string", name)] then
      check.fail("%s: feature_names has '%s' twice", owner, name)
    end
    seen[name] = true
  end
  return { unpack(names) }
end

local function read(owner, given)
  local o = check.options(owner, OPTIONS, given)
  -- It becomes a part of a parameter's name.
  if not o.name:find("^%w[%w_%-]*$") then
    check.fail("%s: a name starts with a letter or a digit, and has only those, _ and -", owner)
  end
  o.feature_names = check_features(owner, o.feature_names or { o.name })
  o.padding_idx = bag.settings(owner, o, o.num_embeddings).padding_idx
  o.ids_freq_mapping = bag.frequencies(owner, o)
  local shape = check.shape_text { o.num_embeddings, o.embedding_dim }
  if o.weight and not (o.weight:is_floating_point() and check.shape_text(o.weight:shape()) == shape) then
    local text = "%s: weight must be floats of shape %s, not %s of shape %s"
    check.fail(text, owner, shape, o.weight.dtype, check.shape_text(o.weight:shape()))
  end
  return o
end

---Checks a list of tables, and returns a copy with the defaults filled in.
---@param owner string
---@param list any
---@return moe.TableConfig[]
return function(owner, list)
  local configs, seen = {}, {}
  if #check.value(owner, "tables", "table", list) == 0 or #check.sorted_keys(list) ~= #list then
    check.fail("%s: tables must be a list of at least one table, each with its name", owner)
  end
  for i, given in ipairs(list) do
    local name = check.value(owner, "each of tables", "table", given).name
    configs[i] = read(("%s: table %s"):format(owner, check.describe(name or i)), given)
    if seen[name] then check.fail("%s: there are two tables '%s'", owner, name) end
    seen[name] = true
  end
  return configs
end
