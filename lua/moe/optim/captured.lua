-- What an optimizer's step does on the host, for a graph to do again on each replay.
local check = require "moe.util.check"
local states = require "moe.optim.state"

local captured = {}

-- The captured kernels hold these options by value, so a change needs a new capture.
local function depend_on_settings(running, optimizer)
  running:depend_on_fields(optimizer, "max_grad_norm")
  for _, options in ipairs(optimizer.param_groups) do
    for name, value in pairs(options) do
      if name ~= "lr" then running:depend_on_fields(options, name) end
      if type(value) == "table" then running:depend_on_fields(value, unpack(check.sorted_keys(value))) end
    end
  end
end

-- A master copy is refreshed when its parameter's version has risen. A replay raises the version too, which must count
-- only if the graph changes the parameter again after the step.
local function follow_master(running, entry)
  local parameter, version, is_last_change = entry.parameter, entry.version, false
  running:on_end(function(succeeded)
    is_last_change = parameter:version() == version
    if not succeeded then entry.version = nil end
  end)
  running:on_replay(function() states.refresh_master(entry) end, function()
    if is_last_change then entry.version = parameter:version() end
  end)
end

---Registers a step that has just been captured, and has been counted as if it had run.
---@param running moe.Capture
---@param optimizer moe.Optimizer
---@param entries moe.ParameterState[] Those that it updates.
---@param count_steps fun(optimizer: moe.Optimizer, entries: moe.ParameterState[], steps: integer)
function captured.step(running, optimizer, entries, count_steps)
  depend_on_settings(running, optimizer)
  running:on_end(function() count_steps(optimizer, entries, -1) end)
  running:on_replay(function() count_steps(optimizer, entries, 1) end)
  for _, entry in ipairs(entries) do
    -- Bias correction leaves out the steps in which it had no gradient.
    running:depend_on(function() return optimizer._calls - (entry.calls or 0) end)
    if entry.master then follow_master(running, entry) end
  end
end

return captured
