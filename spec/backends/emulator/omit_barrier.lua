-- omit_barrier.lua FILE LINE: runs the kernels of a file of the CUDA back end, in each thread order, without the
-- barrier or wait on that line. Exits with 0 only if nothing is noticed.
--
-- A workload is a function that returns tensors. workloads/FOLDER.lua returns a list of them for all the files of a
-- folder, and the files of other folders have one each below.
package.path = "./?/init.lua;" .. package.path
local ffi = require "ffi"
local moe = require "moe"
local support = require "spec.support"

local file, line = arg[1], tonumber(arg[2])

local BY_FILE = {
  plan = function()
    local experts, weights = moe.randint(2, { 100, 1 }), moe.rand { 100, 1 }
    return moe.route.plan({ experts = experts, weights = weights, num_experts = 2 }).slots
  end,
  reduce = function() return moe.randn({ 4000 }):sum() end,
  sinkhorn = function() return moe.route.sinkhorn(moe.randn { 70, 40 }) end,
  sort = function() return moe.randn({ 300 }):sort() end,
  team = function() return moe.randn({ 2000 }):softmax(1) end,
}

local function workloads()
  local folder, name = file:match("^(%a+)/(%a+)")
  local path = ("spec/backends/emulator/workloads/%s.lua"):format(folder)
  local listed = io.open(path)
  if not listed then return { (assert(BY_FILE[name], "no workload for this file")) } end
  listed:close()
  return dofile(path)
end

local function run(workload)
  moe.seed(1)
  return { workload() }
end

ffi.cdef "void cuda_emu_omit(const char *file, int line);"
support.emulator.cuda_emu_omit(file, line)
for _, workload in ipairs(workloads()) do
  local wanted = support.on("reference", run, workload)
  support.in_every_order("cuda", function()
    for i, got in ipairs(run(workload)) do
      support.close(got, wanted[i], got.dtype == "bfloat16" and 3e-2 or 1e-4)
    end
  end)
end
