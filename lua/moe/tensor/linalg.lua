-- Decompositions for analysis. They run on the host in float32, matrix by matrix, and have no gradient.
local check = require "moe.util.check"
local core = require "moe.core"
local schemas = require "moe.util.schemas"

---@class moe.Tensor
local Tensor = core.Tensor

local function sizes_of(owner, x)
  if check.value(owner, "the argument", "tensor", x):dim() < 2 or x:size(-2) == 0 or x:size(-1) == 0 then
    check.fail("%s: expected matrices with rows and columns, got shape %s", owner, check.shape_text(x:shape()))
  end
  return x:size(-2), x:size(-1), math.min(x:size(-2), x:size(-1))
end

local function refusal(owner)
  return function() error(owner .. " has no gradient; detach its input", 0) end
end

-- Runs a routine on each matrix. Returns what has become of the matrices, and results with the given shapes.
local function decompose(owner, x, ...)
  local lapack = require "moe.tensor.lapack"
  lapack.load(owner)
  local count, shapes, results = x:numel() / (x:size(-2) * x:size(-1)), { { x:size(-2), x:size(-1) }, ... }, {}
  for i, shape in ipairs(shapes) do
    results[i] = core.zeros({ count, shape[#shape], shape[2] and shape[1] }, "float32", "cpu", 0)
  end
  results[1]:copy_(x:detach():t():reshape(results[1]:shape()))
  if not results[1]:isfinite():all():item() then
    check.fail("%s: the matrix has elements that are not finite", owner)
  end
  for position = 1, count do
    local parts = {}
    for i, result in ipairs(results) do
      parts[i] = result[position]
    end
    lapack[owner](unpack(parts))
  end
  for i, result in ipairs(results) do
    local shape = { unpack(x:shape(), 1, x:dim() - 2) }
    shape[#shape + 1], shape[#shape + 2] = unpack(shapes[i])
    results[i] = (result:dim() == 3 and result:t() or result):contiguous():view(shape):to(x.device)
  end
  return unpack(core.record({ x }, results, refusal(owner), false))
end

local SVD = { full_matrices = { "boolean", false } }
schemas.register(SVD, "Tensor:svd")

---The singular value decomposition of matrices [..., m, n]: each is `u` times `s` times `vh`, with k = min(m, n).
---@param options? { full_matrices: boolean? } Whether `u` and `vh` are square.
---@return moe.Tensor u [..., m, k]
---@return moe.Tensor s [..., k], falling.
---@return moe.Tensor vh [..., k, n]
function Tensor:svd(options)
  local full, m, n, k = check.options("svd", SVD, options).full_matrices, sizes_of("svd", self)
  local _, u, s, vh = decompose("svd", self, { m, full and m or k }, { k }, { full and n or k, n })
  return u, s, vh
end

local QR = { mode = { { "reduced", "complete" }, "reduced" } }
schemas.register(QR, "Tensor:qr")

---Matrices [..., m, n] as `q`, with orthonormal columns, times the upper triangular `r`.
---@param options? { mode: string? } With "complete", k is m and not min(m, n).
---@return moe.Tensor q [..., m, k]
---@return moe.Tensor r [..., k, n]
function Tensor:qr(options)
  local mode, m, _, k = check.options("qr", QR, options).mode, sizes_of("qr", self)
  local r, q = decompose("qr", self, { m, mode == "complete" and m or k })
  return q, r:narrow(-2, 1, q:size(-1)):triu()
end

---The eigenvalues and eigenvectors of symmetric matrices [..., n, n], of which only the lower triangle is read.
---@return moe.Tensor values [..., n], rising.
---@return moe.Tensor vectors [..., n, n], as columns.
function Tensor:eigh()
  local m, n = sizes_of("eigh", self)
  if m ~= n then check.fail("eigh: expected square matrices, got shape %s", check.shape_text(self:shape())) end
  local vectors, values = decompose("eigh", self, { n })
  return values, vectors
end
