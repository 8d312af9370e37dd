-- Where a parameter's slice lies in the bytes of the whole tensor. Seen from the sliced dimension, the whole is a
-- matrix, and the slice is some runs of its columns, in all its rows or in some runs of them. A file is read and
-- written in pieces of that matrix.
local check = require "moe.util.check"

local slices = {}

slices.PIECE_ELEMENTS = 2 ^ 20

---@class moe.Piece Consecutive elements of the whole. Rows and columns count from 0.
---@field row integer
---@field rows integer
---@field column integer
---@field columns integer
---@field offset integer Of its first element.

local function product(shape, from, to)
  local count = 1
  for d = from, to do
    count = count * shape[d]
  end
  return count
end

---The elements in the dimensions of a shape from `dim` on.
---@param shape integer[]
---@param dim integer
---@return integer
function slices.elements_from(shape, dim) return product(shape, dim, #shape) end

---@param tensor moe.Tensor
---@return moe.Placement? placement Unless the tensor is the whole, in its natural order.
function slices.of(tensor)
  local placement = tensor:placement()
  local is_part = placement
    and (placement.ids or placement.rows or check.shape_text(placement.whole) ~= check.shape_text(tensor:shape()))
  return is_part and placement or nil
end

---A slice as the matrix of its own columns.
---@param tensor moe.Tensor
---@param placement moe.Placement
---@return moe.Tensor
function slices.as_matrix(tensor, placement)
  local shape = tensor:shape()
  return tensor:detach():view(product(shape, 1, placement.dim - 1), product(shape, placement.dim, #shape))
end

---@param placement moe.Placement
---@return moe.Piece[]
function slices.pieces(placement)
  local whole, pieces = placement.whole, {}
  local height, width = product(whole, 1, placement.dim - 1), product(whole, placement.dim, #whole)
  local rows = math.max(1, math.floor(slices.PIECE_ELEMENTS / math.max(1, width)))
  for row = 0, height - 1, rows do
    for column = 0, width - 1, slices.PIECE_ELEMENTS do
      local piece = { row = row, column = column, offset = row * width + column }
      piece.rows, piece.columns = math.min(rows, height - row), math.min(slices.PIECE_ELEMENTS, width - column)
      pieces[#pieces + 1] = piece
    end
  end
  return pieces
end

---The runs of positions that a slice holds, as { first from 0, length }, in its own order.
---@param placement moe.Placement
---@return integer[][]
function slices.runs(placement)
  local runs, block = {}, placement.whole[placement.dim] / placement.blocks
  for i, id in ipairs(placement.ids or {}) do
    runs[i] = { id, 1 }
  end
  for i = 1, placement.ids and 0 or placement.blocks do
    runs[i] = { (i - 1) * block + placement.first - 1, placement.length }
  end
  return runs
end

---The runs of the first dimension that a slice holds, in the same form. It is for one that cuts another dimension.
---@param placement moe.Placement
---@return integer[][]
function slices.row_runs(placement)
  local rows = placement.rows or { first = 1, length = placement.whole[1] }
  return slices.runs(check.merge(rows, { whole = placement.whole, dim = 1, blocks = 1 }))
end

-- What a span has in common with runs of `width` positions each: { first in the runs, first in the span, length }.
local function overlaps(runs, width, first, count)
  local list, own = {}, 0
  for _, run in ipairs(runs) do
    local start, length = run[1] * width, run[2] * width
    local from, to = math.max(start, first), math.min(start + length, first + count)
    if from < to then list[#list + 1] = { own + from - start + 1, from - first + 1, to - from } end
    own = own + length
  end
  return list
end

---@class moe.Overlap A block that a slice and a piece have in common.
---@field shape integer[]
---@field row integer Its first row in the slice's `as_matrix`, from 0.
---@field column integer
---@field in_slice fun(matrix: moe.Tensor): moe.Tensor A view of it, in the slice's `as_matrix`.
---@field in_piece fun(matrix: moe.Tensor): moe.Tensor

---@param placement moe.Placement
---@param piece moe.Piece
---@return moe.Overlap[]
function slices.overlaps(placement, piece)
  local whole, dim, list = placement.whole, placement.dim, {}
  local row_runs = dim > 1 and slices.row_runs(placement) or { { 0, 1 } }
  local across = overlaps(slices.runs(placement), product(whole, dim + 1, #whole), piece.column, piece.columns)
  for _, rows in ipairs(overlaps(row_runs, product(whole, 2, dim - 1), piece.row, piece.rows)) do
    for _, columns in ipairs(across) do
      local function view(side)
        return function(matrix) return matrix:narrow(1, rows[side], rows[3]):narrow(2, columns[side], columns[3]) end
      end
      local overlap = { shape = { rows[3], columns[3] }, row = rows[1] - 1, column = columns[1] - 1 }
      list[#list + 1], overlap.in_slice, overlap.in_piece = overlap, view(1), view(2)
    end
  end
  return list
end

return slices
