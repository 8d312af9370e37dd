-- The context of a forward pass: the plans made in it, where its routing comes from, and what a recompute must repeat.
local check = require "moe.util.check"

---@class moe.ForwardContext
---@field plans moe.Plan[]
---@field called moe.Module[] The modules called in the outermost pass, outermost first. Plans get their names here.
---@field noise? moe.NoiseSources
---@field next_routes? fun(): moe.RecordedRoutes
---@field recomputing? boolean True while backward recomputes a block. Statistics are not updated then.
---@field recompute_cache? { [1]: any }[] What `cache_for_recompute` has returned, in order.
---@field next_cached? fun(): { [1]: any }? Reads the cache of the pass that this one recomputes.
---@field fields? moe.FieldSnapshot Under activation checkpointing: the modules as they were when first called.
---@field parent? moe.ForwardContext

---@alias moe.NoiseSources table<"rand"|"randn"|"gumbel", fun(shape: integer[]): moe.Tensor>

local forward_context = {}

---@type moe.ForwardContext?
forward_context.current = nil

---A pass inside the current one, whose settings it inherits.
---@return moe.ForwardContext
function forward_context.nested()
  local parent = forward_context.current or { called = {} }
  return {
    plans = {},
    called = parent.called,
    noise = parent.noise,
    next_routes = parent.next_routes,
    recomputing = parent.recomputing,
    next_cached = parent.next_cached,
    parent = forward_context.current,
  }
end

---@param context moe.ForwardContext
---@param fn any A function or a module.
---@param ... any
---@return any ...
function forward_context.run(context, fn, ...)
  local before = forward_context.current
  local function restore() forward_context.current = before end
  forward_context.current = context
  return check.finally(restore, pcall(fn, ...))
end

local function append_everywhere(list_name, entry)
  local context = forward_context.current
  while context do
    if context[list_name] then table.insert(context[list_name], entry) end
    context = context.parent
  end
end

---Adds a plan to the current pass and to those around it.
---@param plan moe.Plan
function forward_context.record(plan) append_everywhere("plans", plan) end

---Notes that a module is about to be called.
---@param module moe.Module
---@param has_changed? boolean It has just changed its own fields, and a recompute must not change them again.
function forward_context.enter(module, has_changed)
  local context = forward_context.current
  if context and not has_changed then table.insert(context.called, module) end
  while context do
    if context.fields and has_changed then context.fields:update(module) end
    if context.fields then context.fields:add(module) end
    context = context.parent
  end
end

---What `fn` returns, or under recompute what it returned the first time: for values that change between the two.
---@generic T
---@param fn fun(): T
---@return T
function forward_context.cache_for_recompute(fn)
  local entry = forward_context.current
      and forward_context.current.next_cached
      and forward_context.current.next_cached()
    or { fn() }
  append_everywhere("recompute_cache", entry)
  return entry[1]
end

---@return boolean
function forward_context.is_recomputing()
  return forward_context.current ~= nil and forward_context.current.recomputing == true
end

return forward_context
