-- The system's LAPACK, for one float32 matrix on the CPU at a time. Its matrices are stored by columns, so each tensor
-- here holds the transpose.
local check = require "moe.util.check"
local ffi = require "ffi"

local lapack = {}

-- Fortran takes every argument by address, and then the length of each string.
local ARGUMENTS = { sgesdd = { 14, 1 }, ssyevd = { 11, 2 }, sgeqrf = { 8, 0 }, sorgqr = { 9, 0 } }

for name, counts in pairs(ARGUMENTS) do
  local parameters = ("const void *, "):rep(counts[1]) .. ("size_t, "):rep(counts[2])
  ffi.cdef(('void moe_%s(%s) __asm__("%s_");'):format(name, parameters:sub(1, -3), name))
end

local library

---Raises unless the library can be loaded.
---@param owner string
function lapack.load(owner)
  if library then return end
  local found, result = pcall(ffi.load, "liblapack.so.3")
  if not found then check.fail("%s needs LAPACK (Debian's liblapack3 or libopenblas0): %s", owner, result) end
  library = result
end

local function call(owner, routine, values)
  local addresses, info = {}, ffi.new("int[1]")
  for i, value in ipairs(values) do
    addresses[i] = type(value) == "number" and ffi.new("int[1]", value)
      or check.is_tensor(value) and ffi.cast("void *", value:data_ptr())
      or value
  end
  addresses[#values + 1] = info
  for _ = 1, ARGUMENTS[routine][2] do
    addresses[#addresses + 1] = 1
  end
  library["moe_" .. routine](unpack(addresses))
  if info[0] ~= 0 then check.fail("%s: LAPACK's %s has not converged (%d)", owner, routine, info[0]) end
end

-- Asks the routine for the size of its workspace, and then runs it. `values` gives its arguments around those two.
local function with_workspace(owner, routine, values)
  local size = ffi.new("float[1]")
  call(owner, routine, values(size, -1))
  -- The size has been rounded to a float.
  local count = math.ceil(size[0] * (1 + 2 ^ -20))
  if count >= 2 ^ 29 then check.fail("%s: the matrix is too large, as LAPACK's workspace would pass 2 GiB", owner) end
  call(owner, routine, values(ffi.new("float[?]", count), count))
end

---@param a moe.Tensor [n, m]. It is overwritten.
---@param u moe.Tensor [m or k, m]
---@param s moe.Tensor [k], with k = min(m, n).
---@param vh moe.Tensor [n, n or k]
function lapack.svd(a, u, s, vh)
  local n, m = unpack(a:shape())
  local job, integers = #u + vh:size(2) > 2 * #s and "A" or "S", ffi.new("int[?]", 8 * #s)
  with_workspace(
    "svd",
    "sgesdd",
    function(work, size) return { job, m, n, a, m, s, u, m, vh, vh:size(2), work, size, integers } end
  )
end

---@param a moe.Tensor [n, n]. It becomes the eigenvectors.
---@param values moe.Tensor [n]
function lapack.eigh(a, values)
  local n, count = #a, 3 + 5 * #a
  local integers = ffi.new("int[?]", count)
  with_workspace(
    "eigh",
    "ssyevd",
    function(work, size) return { "V", "L", n, a, n, values, work, size, integers, count } end
  )
end

---@param a moe.Tensor [n, m]. Its upper triangle becomes R.
---@param q moe.Tensor [m or k, m], with k = min(m, n).
function lapack.qr(a, q)
  local n, m = unpack(a:shape())
  local k = math.min(m, n)
  local scales = ffi.new("float[?]", k)
  with_workspace("qr", "sgeqrf", function(work, size) return { m, n, a, m, scales, work, size } end)
  q:narrow(1, 1, k):copy_(a:narrow(1, 1, k))
  with_workspace("qr", "sorgqr", function(work, size) return { m, #q, k, q, m, scales, work, size } end)
end

return lapack
