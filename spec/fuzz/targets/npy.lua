-- NumPy's files, and the conversion of stored types.
local fuzz = require "spec.fuzz.support"
local moe = require "moe"

local seeds = fuzz.samples("spec/fixtures/samples", "%.npy$")
for _, dtype in ipairs { "bool", "uint8", "int32", "int64" } do
  moe.npy.save(fuzz.folder .. "/seed.npy", moe.ones({ 2, 1, 3 }, { dtype = dtype }))
  seeds[#seeds + 1] = fuzz.read(fuzz.folder .. "/seed.npy")
end

local function run(input)
  local tensor, refusal = fuzz.try(moe.npy.load, fuzz.file("input.npy", input))
  fuzz.expect(not tensor or tensor:numel() <= #input, "each element comes from the file")
  return tensor, refusal
end

local WORDS = { "'descr':", "'shape':", "'fortran_order':", "0, ", "99999999999, ", "'>u8'", "'<f2'", "'>i2'", "'|i1'" }

return { seeds = seeds, run = run, sources = { "moe.formats.npy" }, words = WORDS }
