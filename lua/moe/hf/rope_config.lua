-- The rotary settings of a config.json. transformers 4 has rope_theta and rope_scaling, and transformers 5 has both in
-- rope_parameters. False stands for null.
local check = require "moe.util.check"
local config_keys = require "moe.hf.config_keys"
local rope_types = require "moe.nn.causal.rope_types"

local refuse = config_keys.refuse

-- `rope` has neither the base nor the share of a head that turns.
local function scaling_of(path, name, rope, stored, family)
  local kind, scaling = rope.rope_type or rope.type or "default", {}
  local options = kind == "default" and {} or rope_types.options(kind) or refuse(path, name .. " with rope_type", kind)
  ---@cast options -nil
  for _, key in ipairs(check.sorted_keys(rope)) do
    if options[key] and (rope[key] or options[key][1] == "boolean") then
      scaling[key] = rope[key]
    elseif rope[key] and key ~= "rope_type" and key ~= "type" then
      refuse(path, ("%s.%s"):format(name, key))
    end
  end
  if options.original_max_position_embeddings then
    local longest = stored.max_position_embeddings or family.settings.max_position_embeddings
    local trained = stored.original_max_position_embeddings or rope.original_max_position_embeddings or longest
    scaling.original_max_position_embeddings = trained
    if kind == "yarn" and rope.factor == false then
      scaling.factor = (tonumber(longest) or 0) / (tonumber(trained) or 1)
    end
  end
  scaling.rope_type = kind
  return scaling
end

local function read_one(path, name, rope, stored, family)
  rope = check.merge(check.value(path, name, "table", rope))
  local theta, share = rope.rope_theta or stored.rope_theta, rope.partial_rotary_factor or stored.partial_rotary_factor
  local is_proportional = (rope.rope_type or rope.type) == "proportional"
  rope.rope_theta, rope.partial_rotary_factor = nil, is_proportional and share or nil
  if is_proportional then share = nil end
  if (share or 1) ~= 1 and family.settings.partial_rotary_factor == nil then
    refuse(path, "partial_rotary_factor", share)
  end
  return scaling_of(path, name, rope, stored, family), theta, share
end

local function read_by_layer_type(path, stored, family)
  if stored.rope_scaling then refuse(path, "rope_scaling") end
  if not stored.rope_parameters then return end
  local by_type, given = {}, check.value(path, "rope_parameters", "table", stored.rope_parameters)
  for _, kind in ipairs(family.layer_types) do
    if given[kind] then
      local scaling, theta = read_one(path, "rope_parameters." .. kind, given[kind], stored, family)
      -- transformers looks for this one outside the layer types.
      if scaling.truncate == false then refuse(path, ("rope_parameters.%s.truncate"):format(kind), false) end
      by_type[kind] = check.merge(scaling, { rope_theta = check.value(path, "rope_theta", "positive", theta) })
    end
  end
  stored.rope_parameters = by_type
end

---Gives `stored` the decoder's own spelling of these settings.
---@param path string
---@param stored table
---@param family moe.Family
return function(path, stored, family)
  if family.settings.rope_parameters then return read_by_layer_type(path, stored, family) end
  local has_scaling = next(check.value(path, "rope_scaling", "table", stored.rope_scaling or {})) ~= nil
  local name = has_scaling and "rope_scaling" or "rope_parameters"
  local scaling, theta, share = read_one(path, name, stored[name] or {}, stored, family)
  stored.rope_scaling, stored.rope_theta, stored.partial_rotary_factor = stored[name] and scaling or nil, theta, share
end
