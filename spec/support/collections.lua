-- Collections of embedding bags, and the separate plain bags that they must agree with.
local moe = require "moe"

local collections = {}

local int64 = { dtype = "int64", device = "cpu" }

-- No size divides by 2, 3 or 4, and `flag` has fewer rows than there are ranks. Two tables look `tag` up.
local TABLES = {
  { name = "user", num_embeddings = 23, embedding_dim = 7, max_norm = 2, feature_names = { "user", "friend" } },
  { name = "item", num_embeddings = 11, embedding_dim = 5, mode = "mean", max_norm = 1.5, padding_idx = 9 },
  { name = "flag", num_embeddings = 1, embedding_dim = 7 },
  { name = "tag", num_embeddings = 13, embedding_dim = 7, mode = "mean", max_norm = 1, norm_type = math.huge },
  { name = "topic", num_embeddings = 13, embedding_dim = 5, feature_names = { "tag" } },
}
local LIMITS = { { "user", 23 }, { "friend", 23 }, { "item", 11 }, { "flag", 1 }, { "tag", 13 } }

local function merged(...) return require("moe.util.check").merge(...) end

-- The same values whenever it is called.
function collections.tables()
  local tables = {}
  for i, config in ipairs(TABLES) do
    tables[i] = merged(config, { weight = moe.randn({ config.num_embeddings, config.embedding_dim }, { seed = i }) })
  end
  tables[2].weight:at(9):fill_(0.25) -- The padding. A separate bag would scale a longer one, which no bag has.
  return tables
end

function collections.new(options)
  return moe.nn.EmbeddingBagCollection(merged({ tables = collections.tables() }, options or {}))
end

-- A plan that places every table in the same way.
function collections.all(place)
  local plan = {}
  for _, config in ipairs(TABLES) do
    plan[config.name] = place
  end
  return plan
end

-- Bags of 0 to 3 ids. With `weighted`, those of `friend` have weights.
function collections.batch(examples, seed, weighted)
  local features = {}
  for i, feature in ipairs(LIMITS) do
    local lengths = moe.randint(4, { examples }, merged(int64, { seed = 100 * seed + i }))
    local values = moe.randint(feature[2], { lengths:sum():item() }, merged(int64, { seed = 100 * seed + 10 + i }))
    features[feature[1]] = { values = values, lengths = lengths }
  end
  if weighted then
    features.friend.weights = moe.randn({ #features.friend.values }, { seed = seed, requires_grad = true })
  end
  return features
end

-- The batches of several ranks as one.
function collections.joined(batches)
  local features = {}
  for name in pairs(batches[1]) do
    local values, lengths, weights, is_weighted = {}, {}, {}, false
    for i, batch in ipairs(batches) do
      values[i], lengths[i] = batch[name].values, batch[name].lengths
      weights[i], is_weighted =
        batch[name].weights or moe.ones { #values[i] }, is_weighted or batch[name].weights ~= nil
    end
    features[name] =
      { values = moe.cat(values), lengths = moe.cat(lengths), weights = is_weighted and moe.cat(weights) or nil }
  end
  return features
end

local Separate = moe.nn.Module:extend("SeparateBags")

function Separate:init()
  self.embedding_bags = {}
  for _, c in ipairs(collections.tables()) do
    local options = { mode = c.mode or "sum", sparse = true, freeze = false, include_last_offset = true }
    options.max_norm, options.norm_type, options.padding_idx = c.max_norm, c.norm_type, c.padding_idx
    self.embedding_bags[c.name] = moe.nn.EmbeddingBag.from_pretrained(c.weight, options)
  end
end

-- A table's features go in one call, so that max_norm scales a row once.
function Separate:forward(features)
  local parts = {}
  for _, config in ipairs(TABLES) do
    local names, batches = config.feature_names or { config.name }, {}
    for i, name in ipairs(names) do
      batches[i] = { all = features[name] }
    end
    local all, examples = collections.joined(batches).all, #features.user.lengths
    local offsets = moe.cat({ moe.zeros({ 1 }, int64), all.lengths }):cumsum(1)
    local bags = self.embedding_bags[config.name](all.values, offsets, all.weights)
    for i = 1, #names do
      parts[#parts + 1] = bags:narrow(1, (i - 1) * examples + 1, examples)
    end
  end
  return moe.cat(parts, 2)
end

collections.separate = Separate

return collections
