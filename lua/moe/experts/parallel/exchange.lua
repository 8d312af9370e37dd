-- Dispatching tokens to the ranks that hold their experts, and combining the results. A token is one row with its
-- routes beside it, so each rank weighs and adds its own experts' outputs before they return.
--
-- Only the forward pass is written here. The tape mirrors it, with its overlap, for the backward pass.
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local meshes = require "moe.distributed.mesh"
local packing = require "moe.experts.parallel.packing"
local plans = require "moe.routing.plan"

---@class moe.Transfer What expert and tensor parallelism differ in.
---@field name string
---@field group moe.Group
---@field rows moe.Tensor [rows, d_model] to be sent, chunk after chunk.
---@field routes moe.Tensor [rows, 2k]: the weights, then the experts' slots.
---@field chunks moe.Chunk[]
---@field dispatch fun(group, tensor, options): any
---@field combine fun(group, tensor, options): any

---@class moe.ExchangeWork What a rank computes during an exchange.
---@field compute moe.HeldExperts
---@field defer? fun(): moe.Tensor? Marks where the backward pass may make a weight gradient, for `compute`.
---@field meanwhile? fun() Other work of the layer. It is called only where transfers overlap it.

-- A flat list of routes becomes a table with a column for each expert. So does a table without columns.
local function as_table(plan)
  local experts, tokens, count = plan.experts, plan.tokens, plan.num_experts
  if not tokens and experts:size(2) > 0 then return experts, plan.weights end
  experts, tokens = experts:flatten(), tokens or experts:flatten()
  local shape, places = { plan.num_tokens, count }, tokens * count + experts:maximum(0)
  local zeros = core.zeros({ plan.num_tokens * count }, "float32", tokens.device, 0)
  local taken = zeros:index_add(1, places, experts:ge(0):float()):view(shape):gt(0)
  return core.where(taken, core.arange(count, tokens.device), -1),
    zeros:index_add(1, places, plan.weights:flatten()):view(shape)
end

-- The plan of this rank's experts, for rows that have arrived with these routes.
local function held_plan(sharding, routes, chunk)
  local k = routes:size(2) / 2
  local ids = routes:detach():narrow(2, k + 1, k):long() - sharding.group.rank * sharding.held
  local request = { num_tokens = #routes, num_experts = sharding.held, capacity = chunk.capacity }
  request.weights, request.experts = routes:narrow(2, 1, k), core.where(ids:lt(sharding.held), ids:maximum(-1), -1)
  local metadata = { device = routes.device, chosen = request.experts, routes = { counts = chunk.counts } }
  return plans.annotate(core.bound(core.plan(request), chunk.routes), metadata)
end

local function pieces(tensor, chunks)
  local lengths = {}
  for i, chunk in ipairs(chunks) do
    lengths[i] = chunk.rows
  end
  return #chunks == 1 and { tensor } or tensor:split(lengths)
end

local function arrived(sent) return getmetatable(sent) == "moe.Handle" and core.Handle.wait(sent) or sent end

-- A deferred gradient reads its rows once more. Between the CPUs of one machine that takes longer than the transfer,
-- which the same cores make.
local function is_worth_deferring(rows) return rows.device ~= "cpu" or core.job().local_size < core.job().size end

-- One chunk is computed while the next is on its way here and the last on its way back. No chunk can hide the last
-- transfer of a pass, so the work's `meanwhile` does that forward and its deferred gradient backward.
local function dispatch_and_combine(transfer, compute, overlapped)
  local chunks, meanwhile = transfer.chunks, overlapped and overlapped.meanwhile
  local defer = overlapped and is_worth_deferring(transfer.rows) and overlapped.defer
  local function start(collective, tensor, sent, received, what, has_other_work)
    local options = { send_sizes = sent, receive_sizes = received, purpose = ("%s's %s"):format(transfer.name, what) }
    if #chunks > 1 or has_other_work then
      options.async, options.needs_room = true, true
    end
    return collective(transfer.group, tensor, options)
  end
  local function send(parts, i, what)
    return parts[i] and start(transfer.dispatch, parts[i], chunks[i].sent, chunks[i].received, what, defer)
  end
  local rows, routes, results = pieces(transfer.rows, chunks), pieces(transfer.routes, chunks), {}
  local coming_routes, coming = send(routes, 1, "routes"), send(rows, 1, "tokens")
  local deferred = defer and defer()
  for i, chunk in ipairs(chunks) do
    local next_routes, next_rows = send(routes, i + 1, "routes"), send(rows, i + 1, "tokens")
    local computed = compute(arrived(coming), arrived(coming_routes), chunk, i == 1 and deferred or nil)
    results[i] = start(transfer.combine, computed, chunk.received, chunk.sent, "results", meanwhile)
    coming_routes, coming = next_routes, next_rows
  end
  if meanwhile then meanwhile() end
  for i = 1, #chunks do
    results[i] = arrived(results[i])
  end
  return #results == 1 and results[1] or core.cat(results)
end

-- Each chunk reads all the experts' weights again, and adds to all their gradients. By arithmetic, that is a few
-- percent of the work on this many rows for each expert.
local ROWS_PER_CHUNK = 4096

local function count_chunks(sharding, plan)
  if sharding.overlap ~= true then return sharding.overlap or 1 end
  return forward_context.cache_for_recompute(function()
    local group, own = sharding.tensor.size > 1 and sharding.peers or sharding.group, core.Plan.num_rows(plan)
    local routes = core.all_reduce(group, core.tensor(own, "int64", "cpu"), { purpose = sharding.name .. "'s chunks" })
    return math.max(1, math.min(meshes.DEFAULT_CHUNKS, math.floor(routes:item() / sharding.count / ROWS_PER_CHUNK)))
  end)
end

-- Tensor parallelism. Every row goes to every rank, and their partial results are added.
local function to_all_slices(sharding, rows, routes, bounds, count)
  local own = { rows = #rows, routes = bounds.routes, capacity = bounds.capacity }
  local chunks = forward_context.cache_for_recompute(
    function() return packing.equal_chunks(sharding.tensor, own, count, sharding.name .. "'s sizes") end
  )
  local transfer = { name = sharding.name, group = sharding.tensor, rows = rows, routes = routes, chunks = chunks }
  transfer.dispatch, transfer.combine = core.all_gather, core.reduce_scatter
  return transfer
end

---Gives each of this rank's tokens the weighted sum of its experts' outputs. All the sharding's ranks call it.
---@param sharding moe.Sharding
---@param x moe.Tensor [tokens, d_model]
---@param plan moe.Plan
---@param work moe.ExchangeWork
---@return moe.Tensor
return function(sharding, x, plan, work)
  local experts, weights = as_table(plan)
  local slots = sharding.group.size > 1 and sharding:slots_of(experts) or experts
  local routes, count = core.cat({ weights, slots:float() }, 2), count_chunks(sharding, plan)
  local overlapped = sharding.overlap and work or nil
  local function compute(rows, their_routes, chunk, deferred)
    return work.compute(rows, held_plan(sharding, their_routes, chunk), deferred)
  end
  if sharding.group.size == 1 then
    local bounds = { routes = core.Plan.num_rows(plan), capacity = core.capacity_limit(plan) }
    return dispatch_and_combine(to_all_slices(sharding, x, routes, bounds, count), compute, overlapped)
  end

  -- Under both kinds, a token crosses to another expert-parallel rank once, and is passed on to its neighbours there.
  local function compute_slices(rows, their_routes, chunk, deferred)
    local function compute_all(all_rows, all_routes, whole) return compute(all_rows, all_routes, whole, deferred) end
    return dispatch_and_combine(to_all_slices(sharding, rows, their_routes, chunk, 1), compute_all)
  end
  local by_rank, chunks = packing.new(sharding, plan, slots, count)
  local transfer = { name = sharding.name, group = sharding.group, chunks = chunks }
  transfer.routes, transfer.rows = core.dispatch(routes, by_rank), core.dispatch(x, by_rank)
  transfer.dispatch, transfer.combine = core.all_to_all, core.all_to_all
  local results = dispatch_and_combine(transfer, sharding.tensor.size > 1 and compute_slices or compute, overlapped)
  return core.combine(results, by_rank)
end
