-- What follows from a plan: the stacks of each rank, and where their bags go in the result.
local plans = require "moe.embedding.collection.plan"

-- As in moe/embedding.h.
local MAX_STACK_ROWS = 2 ^ 31 - 2

---Shards of one width, end to end, which one look-up serves. Without a cache each shard is a stack of its own.
---@class moe.StackLayout
---@field width integer
---@field rows integer
---@field shards moe.TableShard[]
---@field first_rows integer[] Of each shard, in the stack.
---@field slices table[] One for each feature of each shard; see moe_feature_slice. `column` is its place in the result.

---@class moe.CollectionLayout
---@field keys string[] The features, each once.
---@field outputs { name: string, width: integer }[] The parts of the result.
---@field width integer Of the result.
---@field stacks moe.StackLayout[][] By rank, from 1.
---@field columns integer[] By rank: how many it pools for each example.
---@field has_mean boolean
---@field unit integer A number of columns that divides every shard's width and start.
---@field targets? integer[] Where each unit of the ranks' columns goes in the result, unless they are in order.

local function gcd(a, b) return b == 0 and a or gcd(b, a % b) end

-- Returns the first column of each table's bags.
local function list_outputs(layout, configs)
  local uses, starts = {}, {}
  for _, config in ipairs(configs) do
    for _, name in ipairs(config.feature_names) do
      if not uses[name] then layout.keys[#layout.keys + 1] = name end
      uses[name] = (uses[name] or 0) + 1
    end
  end
  for _, config in ipairs(configs) do
    starts[config], layout.has_mean = layout.width, layout.has_mean or config.mode == "mean"
    for _, name in ipairs(config.feature_names) do
      table.insert(
        layout.outputs,
        { name = uses[name] > 1 and name .. "@" .. config.name or name, width = config.embedding_dim }
      )
      layout.width = layout.width + config.embedding_dim
    end
  end
  return starts
end

local function add_shard(stack, shard, start)
  local config = shard.config
  for i, name in ipairs(config.feature_names) do
    table.insert(stack.slices, {
      name = name,
      limit = config.num_embeddings,
      first = shard.first_row,
      count = shard.rows,
      first_row = stack.rows,
      padding = config.padding_idx or -1,
      mean = config.mode == "mean",
      column = start + (i - 1) * config.embedding_dim + shard.first_column,
    })
  end
  table.insert(stack.shards, shard)
  table.insert(stack.first_rows, stack.rows)
  stack.rows = stack.rows + shard.rows
end

local function stacks_of(shards, starts, is_cached)
  local stacks, open = {}, {}
  for _, shard in ipairs(shards) do
    if shard.rows > 0 then
      local stack = is_cached and open[shard.columns]
      if not stack or stack.rows + shard.rows > MAX_STACK_ROWS then
        stack = { width = shard.columns, rows = 0, shards = {}, first_rows = {}, slices = {} }
        stacks[#stacks + 1], open[shard.columns] = stack, stack
      end
      add_shard(stack, shard, starts[shard.config])
    end
  end
  return stacks
end

local function find_targets(layout)
  local runs, targets, in_order = {}, {}, true
  for r, stacks in ipairs(layout.stacks) do
    layout.columns[r] = 0
    for _, stack in ipairs(stacks) do
      for _, slice in ipairs(stack.slices) do
        runs[#runs + 1], layout.columns[r] = { slice.column, stack.width }, layout.columns[r] + stack.width
        layout.unit = gcd(gcd(layout.unit, stack.width), slice.column)
      end
    end
  end
  for _, run in ipairs(runs) do
    for target = run[1] / layout.unit, (run[1] + run[2]) / layout.unit - 1 do
      in_order = in_order and target == #targets
      targets[#targets + 1] = target
    end
  end
  layout.targets = not in_order and targets or nil
end

---@param configs moe.TableConfig[]
---@param plan moe.TablePlan
---@param ranks integer
---@param is_cached boolean
---@return moe.CollectionLayout
return function(configs, plan, ranks, is_cached)
  local layout = { keys = {}, outputs = {}, width = 0, stacks = {}, columns = {}, has_mean = false, unit = 0 }
  local starts = list_outputs(layout, configs)
  for r = 1, ranks do
    local shards = {}
    for i, config in ipairs(configs) do
      shards[i] = plans.shard(plan, config, ranks, r - 1)
    end
    layout.stacks[r] = stacks_of(shards, starts, is_cached)
  end
  find_targets(layout)
  return layout
end
