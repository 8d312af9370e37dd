-- Which tokens go to which rank under expert parallelism. The answer is a plan whose "experts" are the ranks, chunk by
-- chunk, so `dispatch` packs the rows and `combine` adds the results. A token goes once to a rank.
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"
local plans = require "moe.routing.plan"

local packing = {}

---@class moe.Chunk A part of an exchange, as the host knows it.
---@field rows integer Those that this rank sends.
---@field sent? integer[] By rank, unless every rank gets them all.
---@field received integer[] By rank.
---@field routes integer The rows that arrive have at most this many routes to this rank's experts.
---@field capacity? integer No expert gets more.
---@field counts? integer[] The routes to each, where they have been counted.

---The sizes of chunks, where item i of `total`, from 0, is in chunk floor(i * chunks / total).
---@param total integer
---@param chunks integer
---@return integer[]
function packing.lengths(total, chunks)
  local lengths = {}
  for i = 1, chunks do
    lengths[i] = math.ceil(i * total / chunks) - math.ceil((i - 1) * total / chunks)
  end
  return lengths
end

---Cuts what each rank sends into chunks, once all have told each other how much that is. It does not wait for a device.
---@param group moe.Group
---@param own { rows: integer, routes: integer, capacity: integer? } What this rank sends to each.
---@param count integer
---@param purpose string
---@return moe.Chunk[] chunks Their `rows` are those for one rank.
function packing.equal_chunks(group, own, count, purpose)
  local message = core.tensor({ { own.rows, own.routes, own.capacity or -1 } }, "int64", "cpu")
  local routes, capacity, chunks = 0, 0, {}
  for i, rows in ipairs(packing.lengths(own.rows, count)) do
    chunks[i] = { rows = rows, received = {} }
  end
  for rank, theirs in ipairs(core.all_gather(group, message, { purpose = purpose }):totable()) do
    routes, capacity = routes + theirs[2], capacity + (theirs[3] >= 0 and theirs[3] or math.huge)
    for i, rows in ipairs(packing.lengths(theirs[1], count)) do
      chunks[i].received[rank] = rows
    end
  end
  for _, chunk in ipairs(chunks) do
    chunk.routes, chunk.capacity = routes, capacity < math.huge and capacity or nil
  end
  return chunks
end

-- Its weights are 1.
local function plan_of(ids, count)
  local ones = core.ones(ids:shape(), "float32", ids.device, 1)
  local request = { experts = ids, weights = ones, num_tokens = #ids, num_experts = count }
  return core.plan(request) --[[@as moe.Plan]]
end

-- [tokens, ranks]: whether a rank holds one of a token's experts.
local function needs_of(owners, ranks) return owners:unsqueeze(2):eq(ranks:unsqueeze(2)):any(3) end

-- The ranks that each token goes to, and -1 in the other places, as [tokens, k] or [tokens, ranks] if that is less.
local function destinations(owners, size)
  local k = owners:size(2)
  if size <= k then
    local ranks = core.arange(size, owners.device)
    return core.where(needs_of(owners, ranks), ranks, -1)
  end
  local first_alike = owners:unsqueeze(3):eq(owners:unsqueeze(2)):float():argmax(3)
  return core.where(first_alike:eq(core.arange(k, owners.device)), owners, -1)
end

-- `places` has each entry's place among `total`, by which it is put in a chunk.
local function in_chunks(ranks, places, total, chunks, size)
  return core.where(ranks:ge(0), ranks + (places * chunks):floor_divide(math.max(1, total)) * size, -1)
end

-- The one wait for the device. Each rank is told its rows and its experts' routes, so that it need not count them.
local function count_chunks(sharding, by_rank, slots, count)
  local size, counts = sharding.group.size, {}
  for i, part in ipairs(slots:split(packing.lengths(#slots, count))) do
    counts[i] = core.Plan.counts(plan_of(part, sharding.count)):view(size, 1, sharding.held)
  end
  local rows = core.Plan.counts(by_rank):view(count, size, 1):transpose(1, 2)
  local sent = core.cat({ rows, core.cat(counts, 2) }, 3):to("cpu")
  local received = core.all_to_all(sharding.group, sent, { purpose = sharding.name .. "'s sizes" })
  local chunks = {}
  for i = 1, count do
    local own, theirs = sent:select(2, i):select(2, 1), received:select(2, i)
    local routes = theirs:narrow(2, 2, sharding.held):sum(1)
    chunks[i] = { rows = own:sum():item(), sent = own:totable(), received = theirs:select(2, 1):totable() }
    chunks[i].routes, chunks[i].counts = routes:sum():item(), routes:totable()
  end
  return chunks
end

local function ragged(sharding, slots, count)
  local size, tokens = sharding.group.size, #slots
  local ranks = destinations(slots:floor_divide(sharding.held), size)
  if count > 1 then ranks = in_chunks(ranks, core.arange(tokens, slots.device):unsqueeze(2), tokens, count, size) end
  local by_rank = plan_of(ranks, count * size)
  return by_rank,
    forward_context.cache_for_recompute(function() return count_chunks(sharding, by_rank, slots, count) end)
end

-- Sizes that follow from the capacity alone, so that the host need not wait. Dynamic padding has its own on the device.
local function padded_chunks(sharding, plan, count)
  local capacity = core.capacity_limit(plan) or (plans.metadata(plan).padded_to and plan.capacity:item())
  local most = sharding.held * (capacity or math.huge)
  local own = { rows = math.min(plan.num_tokens, most), routes = math.min(core.Plan.num_rows(plan), most) }
  own.capacity = capacity
  local chunks = packing.equal_chunks(sharding.group, own, count, sharding.name .. "'s sizes")
  for _, chunk in ipairs(chunks) do
    chunk.sent = {}
    for rank = 1, sharding.group.size do
      chunk.sent[rank] = chunk.rows
    end
    chunk.rows = chunk.rows * sharding.group.size
  end
  return chunks, own.rows
end

-- The first tokens that have no route to a rank serve as its padding.
local function padded(sharding, slots, count, plan)
  local size = sharding.group.size
  local chunks, rows =
    unpack(forward_context.cache_for_recompute(function() return { padded_chunks(sharding, plan, count) } end))
  local all = core.arange(size, slots.device)
  local needs = needs_of(slots:floor_divide(sharding.held), all)
  local is_sent = needs:logical_or(needs:logical_not():long():cumsum(1):le(rows - needs:long():sum(1)))
  local ranks = core.where(is_sent, all, -1)
  if count > 1 then ranks = in_chunks(ranks, is_sent:long():cumsum(1) - 1, rows, count, size) end
  return plan_of(ranks, count * size), chunks
end

local function is_padded(sharding, plan, device)
  if sharding.exchange ~= "auto" then return sharding.exchange == "padded" end
  return device:find("^cuda") ~= nil and core.capacity_limit(plan) ~= nil
end

---All ranks of the group call it. A recompute takes the sizes of the first time, and so does not wait.
---@param sharding moe.Sharding
---@param plan moe.Plan
---@param slots moe.Tensor [tokens, k]: where the routes' experts are, or -1.
---@param count integer The number of chunks.
---@return userdata by_rank
---@return moe.Chunk[]
function packing.new(sharding, plan, slots, count)
  local by_rank, chunks = (is_padded(sharding, plan, slots.device) and padded or ragged)(sharding, slots, count, plan)
  local rows = 0
  for _, chunk in ipairs(chunks) do
    rows = rows + chunk.rows
  end
  return core.bound(by_rank, rows), chunks
end

return packing
