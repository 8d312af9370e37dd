-- Whether a graph may stand in for the calls of a model. A replay runs no Lua, so the model must hold none of the
-- user's, and must not have changed since the capture.
local ModuleExperts = require "moe.experts.module_experts"
local check = require "moe.util.check"
local core = require "moe.core"
local dispatch = require "moe.experts.dispatch"
local home = require "moe.util.home"
local tree = require "moe.nn.tree"

local capturable = {}

local function is_users_code(value)
  if type(value) ~= "function" then
    local class = not tree.is_module(value) and debug.getmetatable(value)
    return class and is_users_code(rawget(class, "__call"))
  end
  local info = debug.getinfo(value, "S")
  return info.what ~= "C" and not home.owns(info.source)
end

local function has_cached_weight(module)
  local weight = module.w_down or module.weight
  return check.is_tensor(weight) and core.is_cached(weight)
end

-- Its experts are called or fetched by the host, or its tokens go to other ranks.
local function needs_host(module)
  return getmetatable(module) == ModuleExperts or dispatch.is_collective(module) or has_cached_weight(module)
end

---A copy of the fields of a model's config, and of each module, list and class in it.
---@alias moe.Snapshot table<table, { fields: table, count: integer }>

local function add_fields(snapshot, body)
  if snapshot[body] then return end
  local fields, count = {}, 0
  for key, value in pairs(body) do
    fields[key], count = value, count + 1
  end
  snapshot[body] = { fields = fields, count = count }
end

local function add_classes(snapshot, body)
  local class = getmetatable(body)
  while class do
    add_fields(snapshot, class)
    class = getmetatable(class).__index
  end
end

---@param model moe.models.Decoder
---@return moe.Snapshot
function capturable.snapshot(model)
  local snapshot = {}
  add_fields(snapshot, model.config)
  for _, member in ipairs(tree.members(model, { module = true, list = true })) do
    local body = type(member.value) == "userdata" and debug.getfenv(member.value) or member.value
    add_fields(snapshot, body)
    add_classes(snapshot, body)
  end
  return snapshot
end

---@param snapshot moe.Snapshot
---@return boolean
function capturable.is_unchanged(snapshot)
  for body, copy in pairs(snapshot) do
    local fields, count = copy.fields, 0
    for key, value in pairs(body) do
      if not rawequal(fields[key], value) then return false end
      count = count + 1
    end
    if count ~= copy.count then return false end
  end
  return true
end

---False for a model with hooks, a method or a policy of the user's, experts that are modules or cached, or other ranks.
---@param snapshot moe.Snapshot
---@return boolean
function capturable.allows(snapshot)
  for body, copy in pairs(snapshot) do
    if tree.is_module(body) and (body._hooks or needs_host(body)) then return false end
    for _, value in pairs(copy.fields) do
      if is_users_code(value) then return false end
    end
  end
  return true
end

return capturable
