local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local is_readable = require("moe.tensor.stored_weights").is_readable
local tree = require "moe.nn.tree"

---A module, a tensor, a group { params = ..., rule = ..., options }, or a list of those.
---@alias moe.Parameters moe.Module|moe.Tensor|table<any, any>

---A name that is the same on every rank: the scope's prefix, its number among the scopes met, and `name`.
---@alias moe.StableName { scope: { prefix: string }, name: string }

---@class moe.ParameterState
---@field name string What its state is saved under.
---@field parameter moe.Tensor
---@field master? moe.Tensor
---@field exp_avg? moe.Tensor The first moment, or SGD's momentum.
---@field exp_avg_sq? moe.Tensor The second moment, or Adagrad's sum.
---@field [string] any The state of a rule that is written in Lua.
---@field shard? moe.Shard Under `shard_optimizer`. The tensors of state are then this rank's shards.
---@field bounds? moe.Tensor The same for the runtime: each replica's first element, and the end.
---@field order? integer[] For a parameter whose rows may move: the order that the rows of its state are in.
---@field calls? integer The calls of `step` in which it had a gradient.
---@field version? integer The parameter's version when it last agreed with `master`.

---Sorts parameters into groups, each with the options that it overrides. Those in no group form one of their own.
---@param owner string
---@param parameters moe.Parameters
---@return { entries: moe.ParameterState[], overrides: table }[]
return function(owner, parameters)
  local groups, group_of, loose = {}, {}, { entries = {}, overrides = {} }

  local function add_tensor(group, name, tensor)
    if not (core.is_leaf(tensor) and (tensor.requires_grad or tensor:placement())) then
      check.fail("%s: tensor %s is no parameter: it must be a leaf that requires a gradient", owner, name)
    end
    if not is_readable(tensor) then return end -- It is quantized or cached, and can never train.
    if group_of[tensor] and group_of[tensor] ~= group then
      check.fail("%s: parameter %s is in two groups", owner, name)
    end
    if group_of[tensor] then return end
    if #group.entries == 0 then groups[#groups + 1] = group end
    group_of[tensor], group.entries[#group.entries + 1] = group, { name = name, parameter = tensor }
  end

  -- A parameter with a stable name takes no number in a list, since other ranks' lists lack it.
  local scopes, scope_count = {}, 0
  local function stable_name(value)
    local stable = check.is_tensor(value) and attributes.get(value).stable_name
    if not stable then return nil end
    if not scopes[stable.scope] then
      scopes[stable.scope], scope_count = scope_count, scope_count + 1
    end
    return ("%s%d.%s"):format(stable.scope.prefix, scopes[stable.scope], stable.name)
  end

  local function add(group, prefix, value)
    if check.is_tensor(value) then return add_tensor(group, prefix == "" and "0" or prefix:sub(1, -2), value) end
    if tree.is_module(value) then
      for name, tensor in value:named_parameters() do
        add_tensor(group, prefix .. name, tensor)
      end
    elseif type(value) ~= "table" or #prefix > 200 or (value.params and group ~= loose) then
      check.fail("%s: expected a module, a tensor, a group or a list of them, got %s", owner, check.describe(value))
    elseif value.params then
      local overrides = check.merge(value)
      overrides.params = nil
      add({ entries = {}, overrides = overrides }, prefix, value.params)
    else
      local unnumbered = 0
      for _, key in ipairs(check.sorted_keys(value)) do
        local own_name = type(key) == "number" and stable_name(value[key])
        unnumbered = unnumbered + (own_name and 1 or 0)
        add(
          group,
          prefix .. tostring(own_name or type(key) == "number" and key - 1 - unnumbered or key) .. ".",
          value[key]
        )
      end
    end
  end

  add(loose, "", parameters)
  if #groups == 0 then check.fail("%s: there are no parameters", owner) end
  return groups
end
