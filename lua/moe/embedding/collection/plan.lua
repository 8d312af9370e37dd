-- Where each table of a collection goes.
local check = require "moe.util.check"
local meshes = require "moe.distributed.mesh"

local plans = {}

---By the name of a table: "rows" or "columns" if it is split between all the ranks, or the rank that holds it whole.
---@alias moe.TablePlan table<string, "rows"|"columns"|integer>

---A rank's part of a table. Rows and columns count from 0.
---@class moe.TableShard
---@field config moe.TableConfig
---@field split "rows"|"columns"|"whole"
---@field first_row integer
---@field rows integer May be 0.
---@field first_column integer
---@field columns integer

-- A table is split if it is more than this part of what a rank should hold.
local MAX_WHOLE_SHARE = 0.5
-- Narrower parts of a row would not fill a line of the processor's cache.
local MIN_COLUMNS = 16
-- A rank may hold this much more than the mean, if that evens out the work.
local MEMORY_SLACK = 1.1

---@param plan moe.TablePlan
---@param config moe.TableConfig
---@param ranks integer
---@param rank integer
---@return moe.TableShard
function plans.shard(plan, config, ranks, rank)
  local place = plan[config.name]
  local shard =
    { config = config, split = type(place) == "number" and "whole" or place, first_row = 0, first_column = 0 }
  shard.rows, shard.columns = config.num_embeddings, config.embedding_dim
  if place == "rows" then
    local first, length = meshes.part(shard.rows, ranks, rank)
    shard.first_row, shard.rows = first - 1, length
  elseif place == "columns" then
    local first, length = meshes.part(shard.columns, ranks, rank)
    shard.first_column, shard.columns = first - 1, length
  elseif place ~= rank then
    shard.rows = 0
  end
  return shard
end

local function elements(config) return config.num_embeddings * config.embedding_dim end

-- By rank, the elements that it holds and the columns that it pools for each example.
local function add_load(loads, plan, config)
  for r, load in ipairs(loads) do
    local shard = plans.shard(plan, config, #loads, r - 1)
    load.elements = load.elements + shard.rows * shard.columns
    load.work = load.work + (shard.rows > 0 and shard.columns * #config.feature_names or 0)
  end
end

local function no_loads(ranks)
  local loads = {}
  for r = 1, ranks do
    loads[r] = { elements = 0, work = 0 }
  end
  return loads
end

local COLUMNS = "  %10s  %5s  %9s  %s"

local function format(plan, configs, ranks, element_bytes)
  local name_width, loads = #"table", no_loads(ranks)
  for _, config in ipairs(configs) do
    name_width = math.max(name_width, #config.name)
  end
  local function line(name, ...) return name .. (" "):rep(name_width - #name) .. COLUMNS:format(...) end
  local function megabytes(count) return ("%.1f"):format(count * element_bytes / 1e6) end
  local lines, held = { line("table", "rows", "width", "MB", "placed") }, {}
  for i, config in ipairs(configs) do
    local place = plan[config.name]
    local where = type(place) == "number" and "whole, on rank " .. place or "by " .. place
    lines[i + 1] = line(config.name, config.num_embeddings, config.embedding_dim, megabytes(elements(config)), where)
    add_load(loads, plan, config)
  end
  for r, load in ipairs(loads) do
    held[r] = megabytes(load.elements)
  end
  return table.concat(lines, "\n") .. "\nMB on each rank: " .. table.concat(held, ", ")
end

local function check_overrides(owner, configs, ranks, overrides)
  local by_name = {}
  for _, config in ipairs(configs) do
    by_name[config.name] = config
  end
  for _, name in ipairs(check.sorted_keys(overrides)) do
    local place, config = overrides[name], by_name[name]
    if not config then check.fail("%s: the plan has %s, which is no table", owner, check.describe(name)) end
    local is_rank = type(place) == "number" and place % 1 == 0 and place >= 0 and place < ranks
    if not (is_rank or place == "whole" or place == "rows" or place == "columns") then
      local text = "%s: the plan for '%s' must be 'whole', 'rows', 'columns' or a rank from 0 to %d, not %s"
      check.fail(text, owner, name, ranks - 1, check.describe(place))
    end
    if place == "columns" and config.embedding_dim < ranks then
      check.fail(
        "%s: table '%s' has %d columns, but each of the %d ranks needs one",
        owner,
        name,
        config.embedding_dim,
        ranks
      )
    end
  end
end

-- Split by columns, a bag travels once. Split by rows, every rank sends a partial sum of it.
local function choose_split(config, ranks, share)
  if ranks == 1 or elements(config) <= MAX_WHOLE_SHARE * share then return "whole" end
  if config.embedding_dim >= MIN_COLUMNS * ranks then return "columns" end
  return config.num_embeddings >= ranks and "rows" or "whole"
end

-- The rank with the least work among those that have room, or else the emptiest.
local function choose_rank(loads, config, share)
  local idlest, emptiest = nil, 1
  for r, load in ipairs(loads) do
    local has_room = load.elements + elements(config) <= MEMORY_SLACK * share
    if has_room and (not idlest or load.work < loads[idlest].work) then idlest = r end
    if load.elements < loads[emptiest].elements then emptiest = r end
  end
  return (idlest or emptiest) - 1
end

---Every rank comes to the same plan.
---@param owner string
---@param configs moe.TableConfig[]
---@param o { ranks: integer, plan: table?, element_bytes: integer }
---@return moe.TablePlan
function plans.make(owner, configs, o)
  local plan, loads, share, unplaced = check.merge(o.plan or {}), no_loads(o.ranks), 0, {}
  check_overrides(owner, configs, o.ranks, plan)
  for _, config in ipairs(configs) do
    share = share + elements(config) / o.ranks
  end
  for _, config in ipairs(configs) do
    plan[config.name] = plan[config.name] or choose_split(config, o.ranks, share)
    if plan[config.name] == "whole" then
      unplaced[#unplaced + 1] = config
    else
      add_load(loads, plan, config)
    end
  end
  table.sort(
    unplaced,
    function(a, b) return elements(a) > elements(b) or (elements(a) == elements(b) and a.name < b.name) end
  )
  for _, config in ipairs(unplaced) do
    plan[config.name] = choose_rank(loads, config, share)
    add_load(loads, plan, config)
  end
  return setmetatable(plan, { __tostring = function() return format(plan, configs, o.ranks, o.element_bytes) end })
end

return plans
