local Module = require "moe.nn.module"
local check = require "moe.util.check"
local core = require "moe.core"
local parameter = require "moe.nn.parameter"
local schemas = require "moe.util.schemas"

---A table of rows, at first normal with the deviation `std`. With `sparse`, an optimizer touches only the rows that
---were looked up.
---@class moe.nn.Embedding: moe.Module
---@field weight moe.Tensor [rows, width]
---@field sparse boolean
---@field padding_idx? integer The id whose row starts as zeros and gets no gradient from look-ups.
---@overload fun(x: moe.Tensor): moe.Tensor
local Embedding = Module:extend("Embedding")

local OPTIONS = check.merge(parameter.PLACE, {
  sparse = { "boolean", false },
  std = { "nonnegative", 1 },
  padding_idx = { "integer" },
})
schemas.register(OPTIONS, "moe.nn.Embedding")

function Embedding:init(rows, width, options)
  local o = check.options("Embedding", OPTIONS, options)
  check.value("Embedding", "the number of rows", "count", rows)
  check.value("Embedding", "the width", "count", width)
  self.weight = parameter.marked(parameter.placed(o, { rows, width }, { normal = o.std }), "is_table")
  self.sparse = o.sparse
  if not o.padding_idx then return end
  if o.padding_idx < -rows or o.padding_idx >= rows then
    check.fail("Embedding: padding_idx is %d, but there are %d rows", o.padding_idx, rows)
  end
  self.padding_idx = o.padding_idx % rows
  self.weight:detach():at(self.padding_idx):zero_()
end

---@param ids moe.Tensor
---@return moe.Tensor
function Embedding:forward(ids)
  local rows = core.ops.embedding(ids, self.weight, self.sparse)
  if not (self.padding_idx and rows.requires_grad) then return rows end
  return core.where(ids:eq(self.padding_idx):unsqueeze(-1), rows:detach(), rows)
end

function Embedding:summary() return ("%d x %d"):format(self.weight:size(1), self.weight:size(2)) end

return Embedding --[[@as fun(rows: integer, width: integer, options: table?): moe.nn.Embedding]]
