-- Where the elements that a rank holds lie in a saved tensor. It may hold a slice of the tensor, and under
-- `shard_optimizer` only a shard of that: a run of its elements.
local attributes = require "moe.tensor.attributes"
local core = require "moe.core"
local slices = require "moe.formats.slices"

local parts = {}

---@class moe.Part Plain values, which can be sent to other ranks.
---@field dtype moe.DType
---@field shape integer[] Of the whole.
---@field slice? moe.Placement
---@field shard? moe.ElementRun

---@class moe.ElementRun
---@field first integer From 0.
---@field count integer
---@field total integer All the elements of the slice.
---@field width integer Of the slice's `as_matrix`.

---@param tensor moe.Tensor
---@return moe.Part
---@return moe.Placement? placement Of the tensor, or of the one that it is a shard of.
function parts.of(tensor)
  local shard = attributes.get(tensor).shard
  local held = shard and shard.of or tensor
  local placement, slice = held:placement(), slices.of(held)
  local part = { dtype = tensor.dtype, shape = placement and placement.whole or held:shape(), slice = slice }
  if slice then slice.group = nil end
  if shard then
    local width = slices.elements_from(held:shape(), slice and slice.dim or 1)
    part.shard = { first = shard.first, count = tensor:numel(), total = held:numel(), width = width }
  end
  return part, placement
end

local function slice_of(part)
  local count = slices.elements_from(part.shape, 1)
  return part.slice or { whole = { count }, dim = 1, first = 1, length = count, blocks = 1 }
end

---The pieces in which the whole is written and read. A tensor that one rank holds whole needs none.
---@param part moe.Part
---@return moe.Piece[]?
function parts.pieces(part) return (part.slice or part.shard) and slices.pieces(slice_of(part)) end

-- A run of a matrix's elements is the end of a row, some whole rows, and the start of another. All count from 0.
local function blocks_of(shard)
  local blocks, done = {}, 0
  while done < shard.count do
    local row, column = math.floor((shard.first + done) / shard.width), (shard.first + done) % shard.width
    local columns = math.min(shard.width - column, shard.count - done)
    local rows = columns == shard.width and math.floor((shard.count - done) / columns) or 1
    blocks[#blocks + 1] = { offset = done, row = row, rows = rows, column = column, columns = columns }
    done = done + rows * columns
  end
  return blocks
end

local function common(overlap, block)
  local row, column = math.max(overlap.row, block.row), math.max(overlap.column, block.column)
  local rows = math.min(overlap.row + overlap.shape[1], block.row + block.rows) - row
  local columns = math.min(overlap.column + overlap.shape[2], block.column + block.columns) - column
  if rows <= 0 or columns <= 0 then return nil end
  local function within(matrix, origin)
    return matrix:narrow(1, row - origin.row + 1, rows):narrow(2, column - origin.column + 1, columns)
  end
  local function in_tensor(tensor)
    local run = tensor:detach():view(-1):narrow(1, block.offset + 1, block.rows * block.columns)
    return within(run:view(block.rows, block.columns), block)
  end
  local function in_piece(matrix) return within(overlap.in_piece(matrix), overlap) end
  return { shape = { rows, columns }, in_tensor = in_tensor, in_piece = in_piece }
end

---@class moe.CommonBlock What a part and a piece have in common, as a view of each.
---@field shape integer[]
---@field in_tensor fun(tensor: moe.Tensor): moe.Tensor
---@field in_piece fun(matrix: moe.Tensor): moe.Tensor

---@param part moe.Part
---@param piece moe.Piece
---@return moe.CommonBlock[]
function parts.overlaps(part, piece)
  local slice, list = slice_of(part), {}
  for _, overlap in ipairs(slices.overlaps(slice, piece)) do
    for _, block in ipairs(part.shard and blocks_of(part.shard) or {}) do
      list[#list + 1] = common(overlap, block)
    end
    if not part.shard then
      local function in_tensor(tensor) return overlap.in_slice(slices.as_matrix(tensor, slice)) end
      list[#list + 1] = { shape = overlap.shape, in_tensor = in_tensor, in_piece = overlap.in_piece }
    end
  end
  return list
end

---Fills a tensor with its part of a saved one, which has the shape of the whole.
---@param file moe.SafetensorsFile
---@param name string
---@param target moe.Tensor
function parts.read(file, name, target)
  local part = parts.of(target)
  if not part.shard then
    file:read_into(name, target)
  elseif not part.slice then
    file:read_run(name, part.shard.first, target:detach())
  else
    for _, piece in ipairs(slices.pieces(part.slice)) do
      local blocks = parts.overlaps(part, piece)
      local values = blocks[1] and core.empty({ piece.rows, piece.columns }, part.dtype, "cpu")
      if values then file:read_run(name, piece.offset, values) end
      for _, block in ipairs(blocks) do
        local view = block.in_piece(values)
        block.in_tensor(target):copy_(view)
        view:free()
      end
      if values then values:free() end
    end
  end
end

return parts
