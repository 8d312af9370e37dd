-- What every optimizer does. The update itself is one fused kernel for all the groups, or a class's Lua.
local accumulate = require "moe.optim.accumulate"
local arguments = require "moe.util.arguments"
local attributes = require "moe.tensor.attributes"
local autograd = require "moe.autograd"
local capture = require "moe.cuda_graph.capture"
local captured = require "moe.optim.captured"
local check = require "moe.util.check"
local core = require "moe.core"
local gradients = require "moe.distributed.gradients"
local holders = require "moe.optim.holders"
local lua_update = require "moe.optim.lua_update"
local meshes = require "moe.distributed.mesh"
local propagate_errors = require "moe.distributed.propagate_errors"
local rules = require "moe.optim.rules"
local saved_state = require "moe.optim.saved_state"
local schedules = require "moe.optim.schedule"
local shard_plan = require "moe.optim.shard_plan"
local shards = require "moe.optim.shards"
local sort_into_groups = require "moe.optim.groups"
local states = require "moe.optim.state"
local step_hooks = require "moe.optim.step_hooks"

---What `SGD`, `AdamW`, `Muon` and the others return.
---@class moe.Optimizer
---@field lr number The first group's learning rate, before the schedule. Setting it sets every group's.
---@field param_groups table[] Each group's options, which may be changed between steps.
---@field max_grad_norm? number
---@field schedule? moe.Schedule
---@field _rule moe.Rule
---@field _rules moe.Rule[] By group.
---@field _entries moe.ParameterState[][] By group.
---@field package _held table<moe.Tensor, moe.ParameterState>
---@field package _leaves moe.Tensor[] In an order that is the same on every rank.
---@field _listed moe.ParameterState[] In that order.
---@field package _bounds moe.Bounds Of the leaves.
---@field package _mesh? moe.Mesh That it was made under.
---@field package _replicas_checked? boolean
---@field package _rates { tensor: moe.Tensor, value: number? }[] Each group's learning rate on the device.
---@field _calls integer Of `step`.
---@field _steps moe.Tensor
---@field _skipped moe.Tensor
---@field package _tolerant boolean
---@field [string] any
local Optimizer = {}

local metatable = {}

function metatable.__index(self, key)
  if key == "lr" then return self.param_groups[1].lr end
  return (self._rule.class or Optimizer)[key]
end

function metatable.__newindex(self, key, value)
  if key ~= "lr" then return rawset(self, key, value) end
  capture.refuse("setting the learning rate")
  for _, group in ipairs(self.param_groups) do
    group.lr = check.value(self._rule.name, "lr", "nonnegative", value)
  end
end

function metatable.__tostring(self) return ("%s(lr %g)"):format(self._rule.name, self.lr) end

---@type moe.Schema
Optimizer.OPTIONS =
  { max_grad_norm = { "positive" }, schedule = { "callable" }, on_nonfinite = { { "error", "skip" }, "error" } }

local function device_of(parameter) return core.cache_device(parameter) or parameter.device end

---The option of a class that does not accept every parameter.
---@type moe.Schema
Optimizer.FALLBACK = { adamw = { "table" } }

-- A group with a rule of its own starts from that rule's defaults, and any other from the optimizer's options.
local function group_options(rule, o, overrides)
  local name = overrides.rule or rule.name
  local is_own = name == rule.name and (overrides.rule == nil or not rules[name] or not rule.class)
  local chosen = is_own and rule or rules[check.value(rule.name, "a group's rule", check.sorted_keys(rules), name)]
  local schema = check.merge(chosen.options)
  for option, kind in pairs(is_own and schema or {}) do
    schema[option] = { kind[1], o[option] }
  end
  overrides.rule = nil
  return chosen, check.options(name, schema, overrides)
end

-- Takes what a class does not accept out of a group, and returns it as a group for AdamW.
local function fallback_group(class, group, options, adamw)
  local accepted, rest = {}, {}
  for _, entry in ipairs(group.entries) do
    local is_table = attributes.get(entry.parameter).is_table == true
    local described = { name = entry.name, shape = states.unit_shape(entry.parameter), is_table = is_table }
    table.insert(class.accepts(described) and accepted or rest, entry)
  end
  group.entries = accepted
  local shared = { rule = "AdamW", lr = options.lr, weight_decay = options.weight_decay }
  return { entries = rest, overrides = check.merge(shared, adamw) }
end

local function cut_into_shards(self)
  local rule_of = {}
  for index, entries in ipairs(self._entries) do
    for _, entry in ipairs(entries) do
      rule_of[entry] = self._rules[index]
    end
  end
  shard_plan(self._mesh, self._listed, function(entry) return rule_of[entry] end)
  for i, entry in ipairs(self._listed) do
    self._bounds[i] = entry.bounds
  end
end

---@param rule moe.Rule
---@param parameters moe.Parameters
---@param options? table
---@return moe.Optimizer
function Optimizer.new(rule, parameters, options)
  local o = check.options(
    rule.name,
    check.merge(rule.options, Optimizer.OPTIONS, rule.class and rule.class.accepts and Optimizer.FALLBACK or {}),
    options
  )
  local self = { param_groups = {}, _rule = rule, _entries = {}, _held = {}, _leaves = {}, _rates = {}, _calls = 0 }
  self.max_grad_norm, self._tolerant = o.max_grad_norm, o.on_nonfinite == "skip"
  self.schedule = o.schedule and schedules.from(o.schedule)
  self._rules, self._listed, self._bounds, self._mesh = {}, {}, {}, meshes.if_any()
  local groups = sort_into_groups(rule.name, parameters)
  local device = device_of(groups[1].entries[1].parameter)
  for i, group in ipairs(groups) do
    self._rules[i], self.param_groups[i] = group_options(rule, o, group.overrides)
    self._rules[i].settings(self.param_groups[i])
    local class = self._rules[i].class
    if class and class.accepts then
      table.insert(groups, fallback_group(class, group, self.param_groups[i], o.adamw))
    end
    self._entries[i] = group.entries
    self._rates[i] = { tensor = core.zeros({}, "float32", device, 0) }
    for _, entry in ipairs(group.entries) do
      local rows = attributes.get(entry.parameter).row_order
      self._held[entry.parameter], self._leaves[#self._leaves + 1] = entry, entry.parameter
      self._listed[#self._leaves], entry.order = entry, rows and rows.order
      if device_of(entry.parameter) ~= device then
        check.fail(
          "%s: the parameters are on different devices, %s and %s",
          rule.name,
          device,
          device_of(entry.parameter)
        )
      end
    end
  end
  self._steps, self._skipped = core.zeros({}, "int64", device, 0), core.zeros({}, "int64", device, 0)
  if self._mesh and self._mesh.shard_optimizer then cut_into_shards(self) end
  holders.add(self._leaves, self._steps, self._bounds)
  return setmetatable(self, metatable)
end

---Clears the gradients of its parameters.
function Optimizer:zero_grad()
  for parameter in pairs(self._held) do
    core.set_grad(parameter, nil)
  end
end

local ROWWISE = { rule = "SGD", rowwise = true }

-- A group's learning rate for the next step, on the device.
local function rate_of(self, index)
  local function value()
    local factor = self.schedule and self.schedule:factor() or 1
    return check.value(self._rule.name, "the learning rate", "nonnegative", self.param_groups[index].lr) * factor
  end
  if capture.current then return capture.current:feed(value) end
  local rate, lr = self._rates[index], value()
  if lr ~= rate.value then rate.tensor:fill_(lr) end
  rate.value = lr
  return rate.tensor
end

-- Adds a parameter group to the kernel's list. Parameters that are row-wise, or have gone without a gradient for
-- different numbers of steps, need separate groups there.
local function add_kernel_groups(groups, self, index)
  local rule, options = self._rules[index], self.param_groups[index]
  local settings, moments, parts = rule.settings(options), rule.moments(options), {}
  settings.rule, settings.lr, settings.index = rule.kernel or rule.name, rate_of(self, index), index
  settings.decay = not rule.class and options.weight_decay or 0
  for _, entry in ipairs(self._entries[index]) do
    if core.has_grad(entry.parameter) and entry.parameter.requires_grad then
      if rule.class and entry.parameter:grad_rows() then
        check.fail("%s: %s has a sparse gradient; put it in a group with a rule such as 'AdamW'", rule.name, entry.name)
      end
      states.prepare(entry, rule, moments)
      local steps_without_grad = (settings.rule == "AdamW" or rule.class) and self._calls - (entry.calls or 0) or 0
      local rowwise = states.is_rowwise(rule, entry.parameter)
      local key = rowwise or steps_without_grad
      if not parts[key] then
        parts[key] =
          check.merge(settings, { steps_without_grad = steps_without_grad, states = {} }, rowwise and ROWWISE or {})
        groups[#groups + 1] = parts[key]
      end
      table.insert(parts[key].states, entry)
    end
  end
end

local function check_replicas(self)
  if self._replicas_checked then return end
  local name = self._rule.name
  if not self._mesh and meshes.required(name).shard_optimizer then
    check.fail("%s: shard_optimizer needs moe.parallel.init before the optimizer is made", name)
  end
  propagate_errors(gradients.check_replicas, self._listed, name)
  self._replicas_checked = true
end

---Where the rows of a parameter have moved between ranks, moves those of its state too.
---@nodoc
function Optimizer:follow_placement()
  for _, entry in ipairs(self._listed) do
    states.follow_placement(entry)
  end
end

---Forgets the moments of a parameter, or of one position of its first dimension, whose values have been replaced.
---@param parameter moe.Tensor
---@param position? integer
function Optimizer:reset_state(parameter, position)
  check.value("reset_state", "the parameter", "tensor", parameter)
  for index, entries in ipairs(self._entries) do
    for _, entry in ipairs(entries) do
      for slot, moment in
        pairs(entry.parameter == parameter and self._rules[index].moments(self.param_groups[index]) or {})
      do
        -- A moment with a shape of its own has positions only for a stack of experts.
        local has_position = position and (type(moment[2]) == "number" or attributes.get(parameter).is_stack)
        local function reset(whole)
          local state = has_position and whole[position] or whole
          state:copy_(states.initial(moment, parameter))
        end
        if entry[slot] then shards.change_alone(entry, entry[slot], reset) end
      end
    end
  end
end

local function reduce(self, bounds)
  check_replicas(self)
  propagate_errors(gradients.reduce, self._leaves, self._rule.name, bounds)
end

---Makes each gradient that of the mean of the ranks' losses. `step` does so if nothing else has, so this is only for
---looking at them first. Under `shard_optimizer` it also makes them whole on every rank.
function Optimizer:reduce_gradients() reduce(self) end

local function update_in_lua(self, group, scale)
  local rule, options = self._rules[group.index], self.param_groups[group.index]
  local step = { moments = rule.moments(options), options = check.merge(options, { lr = group.lr }), scale = scale }
  step.count = (self._steps - group.steps_without_grad):maximum(1):float()
  for _, entry in ipairs(group.states) do
    local ok, problem = pcall(autograd.no_grad, lua_update, self, rule.class, entry, step)
    if not ok then
      check.fail(
        "%s: the step is incomplete, as the update of %s has failed: %s",
        rule.name,
        entry.name,
        tostring(problem)
      )
    end
  end
end

local function entries_of(groups)
  local entries = {}
  for _, group in ipairs(groups) do
    for _, entry in ipairs(group.states) do
      entries[#entries + 1] = entry
    end
  end
  return entries
end

-- Under sharding an update may fail on the one rank that runs it. The barrier tells the others.
local function run_lua_updates(self, groups, scale)
  for _, group in ipairs(groups) do
    if group.in_lua then update_in_lua(self, group, scale) end
  end
  local mesh = self._mesh
  if self._rule.class and mesh and mesh.shard_optimizer then
    mesh.world:barrier { purpose = "the updates of " .. self._rule.name }
  end
end

local function run_step(self, groups)
  reduce(self, self._bounds)
  self:follow_placement()
  for index = 1, #self.param_groups do
    add_kernel_groups(groups, self, index)
  end
  local norm, scale = core.step(groups, self._steps, self._skipped, self.max_grad_norm or math.huge, self._tolerant)
  -- The replicas stay equal even if an update fails.
  local function gather()
    local ok, problem = pcall(shards.gather_parameters, entries_of(groups), true)
    if ok then return end
    local text = "%s: the replicas may differ until a checkpoint is loaded, as gathering the parameters has failed: %s"
    check.fail(text, self._rule.name, tostring(problem))
  end
  check.finally(gather, pcall(propagate_errors, run_lua_updates, self, groups, scale))
  return norm, scale
end

local function count_steps(self, entries, steps)
  for _, entry in ipairs(entries) do
    entry.calls = (entry.calls or 0) + steps
  end
  self._calls = self._calls + steps
  if self.schedule then self.schedule.position = self.schedule.position + steps end
end

---Reduces the gradients between ranks, clips them by their joint norm, updates the parameters, advances the schedule
---and runs the routing policies' updates. If the norm is not finite, nothing changes and the step is reported (see
---`on_nonfinite`).
---@return moe.Tensor norm Before clipping.
function Optimizer:step()
  local groups = {}
  local ok, norm, scale = pcall(propagate_errors, run_step, self, groups)
  if not ok then
    propagate_errors(step_hooks.run, self._leaves, nil)
    error(norm, 0)
  end
  local entries = entries_of(groups)
  for _, entry in ipairs(entries) do
    entry.version = entry.parameter:version()
  end
  count_steps(self, entries, 1)
  propagate_errors(step_hooks.run, self._leaves, scale)
  if capture.current then captured.step(capture.current, self, entries, count_steps) end
  return norm
end

---How many steps have been applied, and how many skipped. It waits for the device.
---@return integer applied
---@return integer skipped
function Optimizer:step_counts() return self._steps:item(), self._skipped:item() end

---Replaces the gradients with those of the token-weighted mean loss over micro-batches and ranks, and returns it.
---@param batches any[]|fun(): ... A list, or an iterator whose results go to `fn`.
---@param fn fun(...): moe.Tensor, (number|moe.Tensor)? Returns a mean loss and its token count (1 if left out).
---@return moe.Tensor
function Optimizer:accumulate(batches, fn)
  check.value("accumulate", "the second argument", "callable", fn)
  local mesh = meshes.required("accumulate")
  check_replicas(self)
  self:zero_grad()
  return propagate_errors(accumulate, self._leaves, self._bounds, mesh, self._steps.device, batches, fn)
end

---A parameter that is frozen has tensors in it only if it has been trained before.
---@return table
function Optimizer:state_dict() return saved_state.of(self) end

---Raises unless the plain values of a state suit this optimizer.
---@param state table
function Optimizer:check_state_dict(state) saved_state.check(self, state) end

---@param state table
function Optimizer:load_state_dict(state)
  self:check_state_dict(state)
  saved_state.load(self, state)
end

---The hook of `moe.load`: an object whose `state_dict` has the tensors that were saved.
---@param saved table The plain values of the saved state.
---@param is_saved fun(name: string): boolean
---@return moe.LoadTarget
function Optimizer:_load_target(saved, is_saved)
  self:check_state_dict(saved)
  return saved_state.load_target(self, saved, is_saved)
end

arguments.limit(Optimizer)

return Optimizer
