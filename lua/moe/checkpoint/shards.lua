-- Writing the state that several ranks hold between them. The tensors are shared out, and each rank writes its share
-- to a file of its own. They are written whole: the parts of one travel to its writer a piece at a time.
local check = require "moe.util.check"
local core = require "moe.core"
local messages = require "moe.distributed.messages"
local parts = require "moe.checkpoint.parts"
local safetensors = require "moe.formats.safetensors"
local slices = require "moe.formats.slices"
local state = require "moe.formats.state"

local shards = {}

---@class moe.Offer: moe.Part A tensor that a rank could write.
---@field everywhere? boolean A parameter of which every rank holds the whole.
---@field crc32? integer Of what is no parameter, and so may differ between ranks.
---@field is_further? boolean A shard of what another rank speaks for.

-- Of the replicas of a parameter, the first speaks for all. An empty slice is left out, as another may be the whole.
local function offers_of(world, tensors)
  local offers = {}
  for name, tensor in pairs(tensors) do
    local offer, placement = parts.of(tensor)
    local replicas = placement and placement.group or (placement or offer.shard) and world
    if not replicas then
      offers[name] = check.merge(offer, { crc32 = world.size > 1 and safetensors.crc32(tensor) or 0 })
    elseif replicas.rank == 0 and not (offer.slice and offer.slice.length == 0) then
      offers[name] = check.merge(offer, { everywhere = replicas.size == world.size })
    elseif offer.shard and offer.shard.count > 0 then
      offers[name] = check.merge(offer, { is_further = true })
    end
  end
  return offers
end

local function make_up(runs, length)
  local covered = 0
  table.sort(runs, function(a, b) return a[1] < b[1] end)
  for _, run in ipairs(runs) do
    if run[2] > 0 then covered = run[1] == covered and covered + run[2] or math.huge end
  end
  return covered == length
end

-- The holders of the same rows must make those up, and their rows the whole.
local function check_complete(owner, name, holders)
  local first, runs_by_rows, rows = holders[1], {}, {}
  for _, holder in ipairs(holders) do
    local slice = holder.slice
    local key = slice and slice.rows and table.concat(slice.rows.ids or { slice.rows.first, slice.rows.length }, " ")
      or ""
    for _, run in ipairs(slice and not runs_by_rows[key] and slices.row_runs(slice) or {}) do
      rows[#rows + 1] = run
    end
    for _, run in ipairs(slice and slices.runs(slice) or {}) do
      runs_by_rows[key] = runs_by_rows[key] or {}
      table.insert(runs_by_rows[key], run)
    end
  end
  local is_complete = make_up(rows, first.shape[1])
  for _, runs in pairs(runs_by_rows) do
    is_complete = is_complete and make_up(runs, first.shape[first.slice.dim])
  end
  if not is_complete then
    check.fail("%s.%s is only a slice of its parameter, and the ranks' slices do not make up the whole", owner, name)
  end
end

-- The shards of each slice must leave no gap. Ranks with slices of the same experts may hold the same shard.
local function check_shards(owner, name, holders)
  local runs_by_slice, elements = {}, {}
  for _, holder in ipairs(holders) do
    local key = state.encode(owner, holder.slice and slices.runs(holder.slice) or {})
      .. state.encode(owner, holder.slice and holder.slice.dim > 1 and slices.row_runs(holder.slice) or {})
    runs_by_slice[key], elements[key] = runs_by_slice[key] or {}, holder.shard and holder.shard.total
    table.insert(runs_by_slice[key], holder.shard or { first = 0, count = math.huge })
  end
  for key, runs in pairs(runs_by_slice) do
    local covered = 0
    table.sort(runs, function(a, b) return a.first < b.first end)
    for _, run in ipairs(runs) do
      if run.first <= covered then covered = math.max(covered, run.first + run.count) end
    end
    if covered ~= elements[key] then check.fail("%s.%s: the ranks' shards do not make up the whole", owner, name) end
  end
end

-- Returns those that speak for their replicas too.
local function holders_by_name(reports)
  local holders, speakers = {}, {}
  for i, report in ipairs(reports) do
    for name, offer in pairs(report.offers) do
      holders[name], speakers[name], offer.rank = holders[name] or {}, speakers[name] or {}, i - 1
      table.insert(holders[name], offer)
      if not offer.is_further then table.insert(speakers[name], offer) end
    end
  end
  return holders, speakers
end

local function is_copy(offer, of)
  return offer.crc32 and offer.crc32 == of.crc32 and check.shape_text(offer.shape) == check.shape_text(of.shape)
end

-- For each rank, the holders of each tensor that it writes. All ranks come to the same answer.
local function share_out(owner, reports)
  local shares, elements, holders, speakers = {}, {}, holders_by_name(reports)
  for i = 1, #reports do
    shares[i], elements[i] = {}, 0
  end
  local function give(i, name, from)
    local count = 1
    for _, size in ipairs(from[1].shape) do
      count = count * size
    end
    shares[i][name], elements[i] = from, elements[i] + count
  end
  for _, name in ipairs(check.sorted_keys(holders)) do
    local first, idlest = speakers[name][1], 1
    for i = 2, #reports do
      if elements[i] < elements[idlest] then idlest = i end
    end
    if not first then check.fail("%s.%s is only a shard, and the first of its replicas lacks it", owner, name) end
    if first.slice then check_complete(owner, name, speakers[name]) end
    if not (first.slice or first.crc32) and #speakers[name] > 1 then
      check.fail("%s.%s names different parameters on ranks %d and %d", owner, name, first.rank, speakers[name][2].rank)
    end
    if first.shard then check_shards(owner, name, holders[name]) end
    if first.slice or first.shard or first.everywhere then
      give(idlest, name, holders[name])
    else
      for _, offer in ipairs(holders[name]) do
        if offer == first or not is_copy(offer, first) then give(offer.rank + 1, name, { offer }) end
      end
    end
  end
  return shares
end

-- The pieces that a writer must be sent, in the order of its file.
local function pieces_of(share)
  local kinds, list = {}, {}
  for name, holders in pairs(share) do
    kinds[name] = holders[1]
  end
  for _, name in ipairs(safetensors.file_order(kinds)) do
    for _, piece in ipairs(parts.pieces(kinds[name]) or {}) do
      list[#list + 1] = check.merge(piece, { name = name, holders = share[name] })
    end
  end
  return list
end

local function contribution(tensors, offers, piece)
  local offer, bytes = piece and offers[piece.name], {}
  for i, block in ipairs(offer and (offer.slice or offer.shard) and parts.overlaps(offer, piece) or {}) do
    bytes[i] = core.encode(block.in_tensor(tensors[piece.name]))
  end
  return table.concat(bytes)
end

local function assemble(piece, contributions)
  local whole = core.empty({ piece.rows, piece.columns }, piece.holders[1].dtype, "cpu")
  for _, holder in ipairs(piece.holders) do
    local bytes, read, stored_type, size = contributions[holder.rank + 1], 0, safetensors.stored_type(holder.dtype)
    for _, overlap in ipairs(parts.overlaps(holder, piece)) do
      local part = bytes:sub(read + 1, read + overlap.shape[1] * overlap.shape[2] * size)
      overlap.in_piece(whole):copy_(core.decode(part, stored_type, overlap.shape, "cpu"))
      read = read + #part
    end
  end
  return whole
end

-- In each round every writer gets its next piece. Returns the function that plays one, and how many are left.
local function relay(world, shares, tensors, offers)
  local queues, rounds, round = {}, 0, 0
  for i, share in ipairs(shares) do
    queues[i] = pieces_of(share)
    rounds = math.max(rounds, #queues[i])
  end
  local function play()
    local outgoing = {}
    round = round + 1
    for i, queue in ipairs(queues) do
      outgoing[i] = contribution(tensors, offers, queue[round])
    end
    local incoming, own = messages.exchange(world, outgoing, "a checkpoint's tensors"), queues[world.rank + 1][round]
    return own and assemble(own, incoming)
  end
  return play, rounds - #queues[world.rank + 1]
end

---The name, less its ending, of a rank's file for an object.
---@param name string
---@param rank integer
---@return string
function shards.stem(name, rank) return rank == 0 and name or ("%s.%d"):format(name, rank) end

---All ranks call it. A rank writes no file if it has no share, and its plain values are those of rank 0.
---@param world moe.Group
---@param path string This rank's file.
---@param name string
---@param value any
---@return { bytes: integer, crc32: integer }?
function shards.write(world, path, name, value)
  local owner = "save: " .. name
  local text, tensors = state.encode(owner, value)
  local offers = offers_of(world, tensors)
  local reports = messages.gather(world, { offers = offers, text = core.crc32(0, text) }, "saving " .. name)
  local shares, contents = share_out(owner, reports), {}
  local play, idle_rounds = relay(world, shares, tensors, offers)
  for tensor_name, holders in pairs(shares[world.rank + 1]) do
    local first, pieces = holders[1], parts.pieces(holders[1])
    local function each_piece(write)
      for _ in ipairs(pieces or {}) do
        write(play())
      end
    end
    contents[tensor_name] = pieces and { dtype = first.dtype, shape = first.shape, each_piece = each_piece }
      or tensors[tensor_name]
  end
  local own_text, written = (world.rank == 0 or reports[world.rank + 1].text ~= reports[1].text) and text or nil, nil
  if own_text or next(contents) then
    local bytes, crc32 = safetensors.write(path, contents, own_text and { state = own_text })
    written = { bytes = bytes, crc32 = crc32 }
  end
  for _ = 1, idle_rounds do
    play()
  end
  return written
end

return shards
