-- The entries of a decoder's checkpoint: one for each tensor in its tree of modules, and those of its experts.
local check = require "moe.util.check"
local tree = require "moe.nn.tree"

---@class moe.hf.Walk
---@field entries moe.hf.Entry[]
---@field by_name table<string, moe.hf.Entry>
---@field family moe.Family
---@field names moe.hf.Names
---@field config table
---@field layer? integer

local function add(walk, name, shape, parts, form)
  walk.by_name[name] = check.merge({ name = name, shape = shape, parts = parts }, form)
  table.insert(walk.entries, walk.by_name[name])
end

-- Tensors that a family gives the same name are stored one below the other.
local function add_tensor(walk, path, tensor)
  local name, part = walk.names:of(path, walk.layer), { parameter = tensor, shape = tensor:shape() }
  local entry, reshape = walk.by_name[name], walk.family.shapes[path]
  if not entry then return add(walk, name, reshape and reshape(tensor:shape()) or tensor:shape(), { part }) end
  entry.shape[1] = entry.shape[1] + #tensor
  table.insert(entry.parts, part)
end

-- ---- Experts

local function part_of(parameter, id)
  return { parameter = parameter, expert = id, shape = { unpack(parameter:placement().whole, 2) } }
end

local function add_each_expert(walk, path, experts)
  for id = 0, experts.num_experts - 1 do
    for _, field in ipairs { "w_gate", "b_gate", "w_up", "b_up", "w_down", "b_down" } do
      local kind, projection = field:match("(.)_(.*)")
      local name = ("%s.*.%s_proj.%s"):format(path, projection, kind == "w" and "weight" or "bias")
      local part = experts[field] and part_of(experts[field], id)
      if part then add(walk, (walk.names:of(name, walk.layer):gsub("%*", id)), part.shape, { part }) end
    end
  end
end

-- One stored tensor with the given parameters of all experts.
local function add_stack(walk, path, parameters, stored)
  local parts, count = {}, parameters[1]:placement().whole[1]
  for id = 0, count - 1 do
    for _, parameter in ipairs(parameters) do
      parts[#parts + 1] = part_of(parameter, id)
    end
  end
  local rows, columns = #parameters * parts[1].shape[1], parts[1].shape[2]
  local form = {
    transposed = columns and (stored == "transposed" or stored == "interleaved"),
    interleaved = stored == "interleaved" and #parameters > 1,
    parts_per_expert = #parameters,
  }
  local shape = form.transposed and { count, columns, rows } or { count, rows, columns }
  add(walk, walk.names:of(path, walk.layer), shape, parts, form)
end

-- Whatever a family writes, it reads both experts stored singly and stacked ones.
local function add_experts(walk, path, experts)
  local stored, names = walk.family.stored_experts, walk.names
  local is_stacked = names:exists(path .. ".down_proj", walk.layer)
    or stored ~= "each" and not names:exists(path .. ".*.down_proj.weight", walk.layer)
  if not is_stacked then return add_each_expert(walk, path, experts) end
  local first = experts.w_gate and ".gate_up_proj" or ".up_proj"
  for _, kind in ipairs(experts.b_down and { "w", "b" } or { "w" }) do
    local gate, up, suffix = experts[kind .. "_gate"], experts[kind .. "_up"], kind == "b" and "_bias" or ""
    add_stack(walk, path .. first .. suffix, gate and { gate, up } or { up }, stored)
    add_stack(walk, path .. ".down_proj" .. suffix, { experts[kind .. "_down"] }, stored)
  end
end

local function add_empty_shared_experts(walk)
  local hidden = walk.config.hidden_size
  local function add_unused(path, shape) add(walk, walk.names:of("mlp." .. path, walk.layer), shape, {}) end
  for _, name in ipairs { "gate_proj", "up_proj", "down_proj" } do
    local shape = name == "down_proj" and { hidden, 0 } or { 0, hidden }
    add_unused(("shared_experts.%s.weight"):format(name), shape)
  end
  if (walk.family.experts or {}).shared_expert_gate then add_unused("shared_expert_gate.weight", { 1, hidden }) end
end

-- Of a policy only the selection bias is stored. One that was given in place of the family's may have none.
local function add_policy(walk, path, policy)
  if not walk.config.use_expert_bias then return end
  local bias = tree.is_module(policy) and policy.expert_bias
  if bias then return add_tensor(walk, path .. ".expert_bias", bias) end
  add(walk, walk.names:of(path .. ".expert_bias", walk.layer), { walk.config.num_experts }, {})
  check.warn("hf.load: the policy has no expert_bias, so it chooses experts without the checkpoint's selection bias")
end

-- ---- The tree

local visit

local function visit_field(walk, path, key, live, built)
  local value = built[key]
  if getmetatable(value) == "moe.Experts" then return add_experts(walk, path, live[key]) end
  if not check.is_tensor(value) then return visit(walk, path .. ".", live[key], value) end
  if not tree.is_transient(built, key) then add_tensor(walk, path, live[key]) end
end

function visit(walk, prefix, live, built)
  local is_moe = tree.is_module(built) and built.policy ~= nil and built.experts ~= nil
  for _, key in ipairs(tree.keys(type(built) == "userdata" and debug.getfenv(built) or built)) do
    if prefix == "" and key == "layers" then
      for i, layer in ipairs(built.layers) do
        visit(check.merge(walk, { layer = i - 1 }), "", live.layers[i], layer)
      end
    elseif not (is_moe and key == "policy") then
      visit_field(walk, prefix .. (type(key) == "number" and key - 1 or key), key, live, built)
    end
  end
  if not is_moe then return end
  add_policy(walk, prefix .. "policy", live.policy)
  if walk.family.keeps_empty_shared_experts and not built.shared_experts then add_empty_shared_experts(walk) end
end

---@param model moe.models.Decoder
---@param built moe.models.Decoder What the model's config builds. Whatever else the model has gets no entry.
---@param family moe.Family
---@param names moe.hf.Names
---@return moe.hf.Entry[] entries The embedding table comes first.
return function(model, built, family, names)
  local walk = { entries = {}, by_name = {}, family = family, names = names, config = built.config }
  visit(walk, "", model, built)
  return walk.entries
end
