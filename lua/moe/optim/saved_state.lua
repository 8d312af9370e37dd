-- An optimizer's state_dict, and loading one.
local autograd = require "moe.autograd"
local check = require "moe.util.check"
local shards = require "moe.optim.shards"
local states = require "moe.optim.state"
local tree = require "moe.nn.tree"

local saved_state = {}

-- The state, with the tensors of the entries that `has_tensors` chooses. The others are listed as `frozen`.
local function state_of(optimizer, has_tensors)
  local state = { rule = optimizer._rule.name, lr = {}, calls = optimizer._calls, calls_with_grad = {}, seated = {} }
  optimizer:follow_placement()
  local tensors = { steps = optimizer._steps, skipped = optimizer._skipped }
  for index, options in ipairs(optimizer.param_groups) do
    state.lr[index] = options.lr
    local rule = optimizer._rules[index]
    local moments = rule.moments(options)
    for _, entry in ipairs(optimizer._entries[index]) do
      state.calls_with_grad[entry.name], state.seated[entry.name] = entry.calls, entry.order
      if has_tensors(entry) then
        states.prepare(entry, rule, moments)
        local rowwise = states.is_rowwise(rule, entry.parameter)
        tensors[entry.name .. ".master"] = shards.placed(entry, entry.master, states.placed_like)
        for slot, moment in pairs(moments) do
          local place = type(moment[2]) == "number" and states.placed_like or states.placed_beside
          tensors[entry.name .. "." .. moment[1]] = shards.placed(entry, entry[slot], place, rowwise)
        end
      else
        state.frozen = state.frozen or {}
        state.frozen[entry.name] = true
      end
    end
  end
  state.position, state.tensors = optimizer.schedule and optimizer.schedule.position, tensors
  state.shards = shards.layout(optimizer._listed)
  return state
end

---@param optimizer moe.Optimizer
---@return table
function saved_state.of(optimizer)
  return state_of(optimizer, function(entry) return entry.parameter.requires_grad or states.exists(entry) end)
end

---@param optimizer moe.Optimizer
---@param state table
function saved_state.check(optimizer, state)
  local name = optimizer._rule.name
  check.value(name, "the state", "table", state)
  if state.rule ~= name then check.fail("%s: the state is that of %s", name, check.describe(state.rule)) end
  if #check.value(name, "the state's lr", "table", state.lr) ~= #optimizer.param_groups then
    check.fail("%s: the state has %d parameter groups, not %d", name, #state.lr, #optimizer.param_groups)
  end
  check.value(name, "the state's position", "natural", state.position or 0)
  check.value(name, "the state's calls", "natural", state.calls)
  check.value(name, "the state's tensors", "table", state.tensors or {})
  check.value(name, "the state's frozen", "table", state.frozen or {})
  for index in ipairs(optimizer.param_groups) do
    check.value(name, "each of the state's lr", "nonnegative", state.lr[index])
  end
  for _, calls in pairs(check.value(name, "the state's calls_with_grad", "table", state.calls_with_grad)) do
    check.value(name, "each of the state's calls_with_grad", "natural", calls)
  end
end

-- Which entries take tensors from a state, whatever is frozen now. A trainable one that the state does not know is
-- among them, so that its absence is an error.
local function takers_of(optimizer, state, is_saved)
  local saved_names = { unpack(states.SAVED_NAMES) }
  for name in pairs(optimizer._rule.class and optimizer._rule.class.state or {}) do
    table.insert(saved_names, name)
  end
  return function(entry)
    local name = entry.name
    for _, slot in ipairs(saved_names) do
      if is_saved(name .. "." .. slot) then return true end
    end
    return entry.parameter.requires_grad and not (state.frozen and state.frozen[name])
  end
end

local function reset_the_rest(optimizer, takes_tensors)
  for index, entries in ipairs(optimizer._entries) do
    local moments = optimizer._rules[index].moments(optimizer.param_groups[index])
    for _, entry in ipairs(entries) do
      if not takes_tensors(entry) then
        states.reset(entry, moments)
        if entry.calls and next(moments) then
          check.warn(
            ("%s: the saved state lacks the moments of trained parameters, which start afresh"):format(
              optimizer._rule.name
            )
          )
          entry.calls = nil
        end
      end
    end
  end
end

local function load_state(optimizer, state, takes_tensors)
  local own = state_of(optimizer, takes_tensors)
  local given = shards.taken_from(optimizer._rule.name, own, state)
  tree.check_fit(optimizer._rule.name, own.tensors, given, true)
  autograd.no_grad(function()
    for name, tensor in pairs(own.tensors) do
      if given[name] ~= tensor then tensor:copy_(given[name]) end
    end
  end)
  for index, group in ipairs(optimizer.param_groups) do
    group.lr = state.lr[index]
    for _, entry in ipairs(optimizer._entries[index]) do
      entry.calls = state.calls_with_grad[entry.name]
      -- A copied state keeps the row order that it was taken in. moe.load passes the optimizer's own tensors, which it
      -- has filled in the present order.
      if entry.order and state.tensors.steps ~= optimizer._steps then
        entry.order = check.merge(state.seated[entry.name])
      end
    end
  end
  optimizer._calls = state.calls
  if optimizer.schedule and state.position then optimizer.schedule.position = state.position end
end

---@param optimizer moe.Optimizer
---@param state table
function saved_state.load(optimizer, state)
  local takes_tensors = takers_of(optimizer, state, function(name) return state.tensors and state.tensors[name] end)
  load_state(optimizer, state, takes_tensors)
  reset_the_rest(optimizer, takes_tensors)
end

---@param optimizer moe.Optimizer
---@param saved table The plain values of the saved state.
---@param is_saved fun(name: string): boolean
---@return moe.LoadTarget
function saved_state.load_target(optimizer, saved, is_saved)
  local takes_tensors = takers_of(optimizer, saved, function(name) return is_saved("tensors." .. name) end)
  return {
    state_dict = function() return state_of(optimizer, takes_tensors) end,
    load_state_dict = function(_, state) load_state(optimizer, state, takes_tensors) end,
    _finish_load = function() reset_the_rest(optimizer, takes_tensors) end,
  }
end

return saved_state
