-- max_norm: scaling down, in their tables, the rows that a call uses.
local core = require "moe.core"

---@class moe.RowsInUse
---@field weight moe.Tensor
---@field lookup userdata
---@field settings { max_norm: number, norm_type: number }
---@field by_columns boolean Whether the other ranks hold the rest of each row.

local function reduction_of(rows) return rows.settings.norm_type == math.huge and "max" or "sum" end

-- What this rank's columns add to each row's norm, before the root.
local function own_part(rows)
  local sizes = core.Lookup.rows(rows.lookup, rows.weight):float():abs()
  return (reduction_of(rows) == "max" and sizes:max(2) or sizes:pow(rows.settings.norm_type):sum(2))
end

-- One collective serves all the tables whose norms are joined in the same way.
local function join_columns(list, norms, op, group)
  local chosen, parts, lengths = {}, {}, {}
  for i, rows in ipairs(list) do
    if rows.by_columns and reduction_of(rows) == op then
      chosen[#chosen + 1], parts[#parts + 1], lengths[#lengths + 1] = i, norms[i], #norms[i]
    end
  end
  if #chosen == 0 then return end
  parts = group:all_reduce(core.cat(parts), { op = op, purpose = "the norms of a table's rows" }):split(lengths)
  for k, i in ipairs(chosen) do
    norms[i] = parts[k]
  end
end

---@param list moe.RowsInUse[]
---@param group? moe.Group The ranks that hold the other columns.
return function(list, group)
  -- A plain table on a GPU has not yet heard whether the call is good.
  if list[1] and list[1].weight.device ~= "cpu" then core.synchronize() end
  local norms = {}
  for i, rows in ipairs(list) do
    norms[i] = own_part(rows)
  end
  join_columns(list, norms, "sum", group)
  join_columns(list, norms, "max", group)
  for i, rows in ipairs(list) do
    local p, limit = rows.settings.norm_type, rows.settings.max_norm
    local norm = p == math.huge and norms[i] or norms[i]:pow(1 / p)
    core.Lookup.scale_rows(rows.lookup, rows.weight, core.where(norm:gt(limit), limit / (norm + 1e-7), 1))
  end
end
