-- Dispatch and combine between ranks, a row for each route. Unlike exchange.lua it sends a token once for each of its
-- experts, and so assumes nothing of what is done to the rows in between.
local attributes = require "moe.tensor.attributes"
local check = require "moe.util.check"
local core = require "moe.core"
local forward_context = require "moe.autograd.forward_context"

---@class moe.RowExchange
---@field held_plan moe.Plan From the rows as they arrive to the order of this rank's experts. Its weights are 1.
---@field package _sharding moe.Sharding
---@field package _by_slot userdata From this rank's tokens to the order of the ranks.
---@field package _sent integer[] Rows, by rank.
---@field package _received integer[]
local RowExchange = {}
RowExchange.__index = RowExchange

local row_exchange = {}

-- Each row is a token with one route, of weight 1.
local function plan_for_rows(experts, num_experts)
  local rows = #experts
  local weights = core.ones({ rows, 1 }, "float32", experts.device, 1)
  return { experts = experts:view(rows, 1), weights = weights, num_tokens = rows, num_experts = num_experts }
end

-- For runs of these lengths in a row, the number of the run that each of the `total` positions is in.
local function run_numbers(lengths, total)
  local ones = core.ones(lengths:shape(), "int64", lengths.device, 1)
  local starts = core.zeros({ total + 1 }, "int64", lengths.device, 0):index_add(1, lengths:cumsum(1), ones)
  return starts:cumsum(1):narrow(1, 1, total)
end

-- The rows sent and received, each [ranks, held experts] on the CPU.
local function exchange_counts(sharding, counts)
  local sent = counts:to("cpu"):view(sharding.group.size, sharding.held)
  return sent, sharding.group:all_to_all(sent, { purpose = "the row counts of " .. sharding.name })
end

---Tells the ranks how many rows each will get. It waits for the device once.
---@param sharding moe.Sharding
---@param routes moe.Plan|table A plan, or a table with its `experts`, `weights`, `tokens` and sizes.
---@return moe.RowExchange
function row_exchange.new(sharding, routes)
  if routes.num_experts ~= sharding.count then
    check.fail("the plan is for %d experts, but there are %d", routes.num_experts, sharding.count)
  end
  local by_slot = core.plan {
    experts = sharding:slots_of(routes.experts),
    weights = routes.weights:detach(),
    tokens = routes.tokens,
    num_tokens = routes.num_tokens,
    num_experts = sharding.count,
  }
  local counts = core.Plan.counts(by_slot --[[@as moe.Plan]])
  local sent, received = exchange_counts(sharding, counts)
  local experts = run_numbers(received:flatten():to(counts.device), received:sum():item()) % sharding.held
  local self = { _sharding = sharding, _by_slot = core.bound(by_slot, sent:sum():item()) }
  self.held_plan = core.plan(plan_for_rows(experts, sharding.held))
  self._sent, self._received = sent:sum(2):totable(), received:sum(2):totable()
  return setmetatable(self, RowExchange)
end

local function all_to_all(self, rows, send_sizes, receive_sizes, what)
  local purpose = ("the %s of %s"):format(what, self._sharding.name)
  return self._sharding.group:all_to_all(
    rows,
    { send_sizes = send_sizes, receive_sizes = receive_sizes, purpose = purpose }
  )
end

---@param x moe.Tensor This rank's tokens.
---@return moe.Tensor rows Those of all ranks for this rank's experts.
function RowExchange:dispatch(x)
  local arrived = all_to_all(self, core.dispatch(x, self._by_slot), self._sent, self._received, "dispatch")
  return core.dispatch(arrived, self.held_plan)
end

---@param rows moe.Tensor
---@param weights moe.Tensor The routing weights of this rank's tokens.
---@return moe.Tensor
function RowExchange:combine(rows, weights)
  local returned = all_to_all(self, core.combine(rows, self.held_plan), self._received, self._sent, "combine")
  return core.combine(returned, core.with_weights(self._by_slot, weights) --[[@as moe.Plan]])
end

---The id of the expert of each row that has come to this rank.
---@return moe.Tensor
function RowExchange:row_experts()
  local counts = core.Plan.counts(self.held_plan)
  local ids = core.tensor(self._sharding:held_ids(), "int64", counts.device)
  return ids:index_select(1, run_numbers(counts, core.Plan.num_rows(self.held_plan)))
end

---This rank's experts' part of a tensor [experts, ...], which may hold them all or be sharded as they are.
---@param tensor moe.Tensor
---@return moe.Tensor
function RowExchange:held_part(tensor)
  local sharding, own =
    self._sharding, attributes.get(check.value("grouped_linear", "the bias", "tensor", tensor)).row_order
  if own == sharding then return tensor end
  if own then
    check.fail("grouped_linear: the weight is sharded apart from this layer's experts; make it a part of them")
  end
  if tensor:dim() == 0 or #tensor ~= sharding.count then
    local text = "grouped_linear: expected a weight or a bias for %d experts, got shape %s"
    check.fail(text, sharding.count, check.shape_text(tensor:shape()))
  end
  return tensor:index_select(1, core.tensor(sharding:held_ids(), "int64", tensor.device))
end

---A grouped linear layer whose weight is sharded, on this rank's own rows: they go to their experts and come back.
---@param sharding moe.Sharding
---@param rows moe.Tensor
---@param weight moe.Tensor
---@param plan moe.Plan
---@param bias? moe.Tensor
---@return moe.Tensor
function row_exchange.linear_on_owners(sharding, rows, weight, plan, bias)
  -- Ones times each expert's id plus 1 give that for its rows, and 0 for the rows of no route.
  local ids = (core.arange(sharding.count, rows.device) + 1):float():view(-1, 1, 1)
  local experts = core.grouped_linear(core.ones({ #rows, 1 }, "float32", rows.device, 1), ids, plan):long() - 1
  local routes = plan_for_rows(experts, sharding.count)
  local exchange = forward_context.cache_for_recompute(function() return row_exchange.new(sharding, routes) end)
  local outputs =
    core.grouped_linear(exchange:dispatch(rows), weight, exchange.held_plan, bias and exchange:held_part(bias))
  return exchange:combine(outputs, routes.weights)
end

return row_exchange
