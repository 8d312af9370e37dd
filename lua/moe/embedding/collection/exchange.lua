-- A collection's two trips between the ranks: the ids go to the ranks that hold their rows, and the bags come back.
-- Each is the same few collectives for any number of tables.
local core = require "moe.core"

local exchange = {}

---The bags that a stack must pool: for each rank, slice and example, in that order.
---@class moe.StackBags
---@field rows moe.Tensor int64, on the CPU.
---@field lengths moe.Tensor
---@field weights? moe.Tensor float32, on the device.

---@class moe.Arrival
---@field bags moe.StackBags[] By stack.
---@field examples integer[] By rank.
---@field weights? moe.Tensor All that have come from other ranks.

local function joined(parts, dtype, device)
  if #parts == 1 then return parts[1] end
  return #parts > 0 and core.cat(parts) or core.zeros({ 0 }, dtype, device, 0)
end

-- A mean is a sum with weights, so tables of both modes share a stack, and the parts of a bag need only be added up.
local function slice(features, weights, stack, device)
  local rows, lengths, positions, shares = core.slice_features(
    features.values,
    features.offsets,
    features.batch_size,
    features._positions,
    stack.slices,
    weights ~= nil
  )
  weights, shares = weights and weights:index_select(1, positions:to(device)), shares and shares:to(device)
  return { rows = rows, lengths = lengths, weights = weights and shares and weights * shares or weights or shares }
end

-- A rank's header is its number of examples, whether it has weights, and its number of ids for each stack.
local function swap_headers(group, outgoing, features)
  local header, sizes = {}, { send_sizes = {}, receive_sizes = {}, purpose = "the sizes of a collection's features" }
  local length = 2 + #outgoing[group.rank + 1]
  for r, stacks in ipairs(outgoing) do
    table.insert(header, features.batch_size)
    table.insert(header, features.weights and 1 or 0)
    for _, bags in ipairs(stacks) do
      table.insert(header, #bags.rows)
    end
    sizes.send_sizes[r], sizes.receive_sizes[r] = 2 + #stacks, length
  end
  return group:all_to_all(core.tensor(header, "int64", "cpu"), sizes):view(group.size, length):totable()
end

-- Sends each rank a tensor for each of its stacks. lengths[r][s] elements come from rank r for this one's stack s.
-- Returns them by stack, and as they have arrived.
local function swap(group, outgoing, lengths, kind)
  local sent, cuts, sizes = {}, {}, { send_sizes = {}, receive_sizes = {}, purpose = kind.purpose }
  for r, parts in ipairs(outgoing) do
    sizes.send_sizes[r], sizes.receive_sizes[r] = 0, 0
    for _, part in ipairs(parts) do
      sent[#sent + 1], sizes.send_sizes[r] = part, sizes.send_sizes[r] + #part
    end
    for _, length in ipairs(lengths[r]) do
      cuts[#cuts + 1], sizes.receive_sizes[r] = length, sizes.receive_sizes[r] + length
    end
  end
  local arrived = group:all_to_all(joined(sent, kind.dtype, kind.device), sizes)
  local pieces, by_place = #cuts > 0 and arrived:split(cuts) or {}, {}
  for place = 1, #lengths[1] do
    local parts = {}
    for r = 1, group.size do
      parts[r] = pieces[(r - 1) * #lengths[1] + place]
    end
    by_place[place] = core.cat(parts)
  end
  return by_place, arrived
end

local IDS = { dtype = "int64", device = "cpu", purpose = "the ids of a collection" }

local function swap_ids(group, outgoing, headers, own_stacks)
  local parts, lengths, bags = {}, {}, {}
  for r, stacks in ipairs(outgoing) do
    parts[r], lengths[r] = {}, {}
    for s, sent in ipairs(stacks) do
      parts[r][2 * s - 1], parts[r][2 * s] = sent.lengths, sent.rows
    end
    for s, stack in ipairs(own_stacks) do
      lengths[r][2 * s - 1], lengths[r][2 * s] = headers[r][1] * #stack.slices, headers[r][2 + s]
    end
  end
  local arrived = swap(group, parts, lengths, IDS)
  for s = 1, #own_stacks do
    bags[s] = { lengths = arrived[2 * s - 1], rows = arrived[2 * s] }
  end
  return bags
end

local function swap_weights(group, outgoing, headers, device)
  local parts, lengths = {}, {}
  for r, stacks in ipairs(outgoing) do
    parts[r], lengths[r] = {}, { unpack(headers[r], 3) }
    for s, sent in ipairs(stacks) do
      parts[r][s] = sent.weights or core.full({ #sent.rows }, "float32", device, 1)
    end
  end
  return swap(
    group,
    parts,
    lengths,
    { dtype = "float32", device = device, purpose = "the weights of a collection's ids" }
  )
end

---Checks this rank's features, deals them out, and returns what all the ranks have for this one's stacks.
---@param group moe.Group
---@param layout moe.CollectionLayout
---@param features moe.nn.KeyedJaggedTensor
---@param device string
---@return moe.Arrival
function exchange.dispatch(group, layout, features, device)
  local weights, outgoing = features.weights and features.weights:to(device, "float32"), {}
  for r, stacks in ipairs(layout.stacks) do
    outgoing[r] = {}
    for s, stack in ipairs(stacks) do
      outgoing[r][s] = slice(features, weights, stack, device)
    end
  end
  if group.size == 1 then return { bags = outgoing[1], examples = { features.batch_size } } end

  local headers, is_weighted = swap_headers(group, outgoing, features), layout.has_mean
  local arrival = { bags = swap_ids(group, outgoing, headers, layout.stacks[group.rank + 1]), examples = {} }
  for r, header in ipairs(headers) do
    arrival.examples[r], is_weighted = header[1], is_weighted or header[2] == 1
  end
  if is_weighted then
    weights, arrival.weights = swap_weights(group, outgoing, headers, device)
    for s, bags in ipairs(arrival.bags) do
      bags.weights = weights[s]
    end
  end
  return arrival
end

local function side_by_side(matrices) return #matrices == 1 and matrices[1] or core.cat(matrices, 2) end

-- Returns a matrix from each rank: its columns of this rank's examples.
local function swap_bags(group, layout, bags, examples)
  local own = examples[group.rank + 1]
  local sizes = { send_sizes = {}, receive_sizes = {}, purpose = "the bags of a collection" }
  for r, columns in ipairs(layout.columns) do
    sizes.send_sizes[r], sizes.receive_sizes[r] = examples[r] * layout.columns[group.rank + 1], own * columns
  end
  local matrices = group:all_to_all(bags:flatten(), sizes):split(sizes.receive_sizes)
  for r, matrix in ipairs(matrices) do
    matrices[r] = matrix:view(own, layout.columns[r])
  end
  return matrices
end

---This rank's examples at full width.
---@param group moe.Group
---@param layout moe.CollectionLayout
---@param pooled moe.Tensor[] Matrices with a row for each example of each rank.
---@param examples integer[] By rank.
---@param targets? moe.Tensor The layout's.
---@return moe.Tensor
function exchange.combine(group, layout, pooled, examples, targets)
  local bags = side_by_side(pooled)
  if group.size > 1 then bags = side_by_side(swap_bags(group, layout, bags, examples)) end
  if not targets then return bags end
  local count, units = #bags, layout.width / layout.unit
  local parts = bags:view(count, #targets, layout.unit)
  local sums = core.zeros({ count, units, layout.unit }, "float32", bags.device, 0):index_add(2, targets, parts:float())
  return sums:view(count, layout.width):to(bags.dtype)
end

return exchange
