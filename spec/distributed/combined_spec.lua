-- bfloat16, activation checkpointing, accumulation, freezing, stateful policies, rebalancing, a sharded optimizer and
-- resuming under another layout, drawn together from seeds and held to the plain run.
-- spec/distributed/ranks/combined.lua does the training.
local lfs = require "lfs"
local moe = require "moe"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

-- A bundle has no MPI.
local on_ranks = lfs.attributes("BUNDLE") and pending or it

local function tensors_in(folder, seed, name)
  local all, path = {}, ("%s/%d-%s"):format(folder, seed, name)
  for file in lfs.dir(path) do
    local object = file:match("^(%w+)[.%d]*%.safetensors$")
    for key, tensor in pairs(object and moe.safetensors.load(path .. "/" .. file, { device = "cpu" }) or {}) do
      -- A buffer that differs between ranks is in the file of each.
      all[(key:find("drift") and file or object) .. " " .. key] = tensor
    end
  end
  return all
end

-- The largest error of a tensor, as a share of how far training has moved it.
local function distance(folder, seed, name)
  local got, start, worst, where = tensors_in(folder, seed, name), tensors_in(folder, seed, "start"), 0, nil
  for key, want in pairs(tensors_in(folder, seed, "plain")) do
    if not got[key] then return math.huge, key end
    -- A bfloat16 weight moves in coarse steps, so its master copy is compared.
    if want.dtype ~= "bfloat16" then
      local error = (got[key] - want):norm():item() / ((want - start[key]):norm():item() + 1e-3)
      if error ~= error or error > worst then
        worst, where = error, key
      end
    end
  end
  return worst, where
end

-- Even seeds are in bfloat16.
local function tolerance(seed) return seed % 2 == 0 and 0.1 or 1e-3 end

local JOBS = support.thorough and { { 2, 2 }, { 1, 2 }, { 2, 1 }, { 4, 3 }, { 3, 4 } } or { { 2, 2 } }
local SEEDS = support.thorough and 12 or 6

describe("a run that combines features", function()
  for index, job in ipairs(JOBS) do
    on_ranks(("ends as the plain run does, on %d ranks and then %d"):format(unpack(job)), function()
      local folder, first, last = support.scratch_folder(finally), (index - 1) * SEEDS + 1, index * SEEDS
      for _, phase in ipairs { { 1, "plain" }, { job[1], "first" }, { job[2], "second" } } do
        ranks.pass(phase[1], "combined", ("%s %s %d %d"):format(phase[2], folder, first, last))
      end
      for seed = first, last do
        local worst, where = distance(folder, seed, "second")
        assert(worst < tolerance(seed), ("seed %d: %s is off by %g"):format(seed, where, worst))
        local resumed = tensors_in(folder, seed, "noisy-resumed")
        for key, want in pairs(tensors_in(folder, seed, "noisy-plain")) do
          assert(resumed[key] and resumed[key]:equal(want), ("seed %d, with noise: %s differs"):format(seed, key))
        end
      end

      -- The comparison must notice a run that has lost its optimizer's state, in either type.
      ranks.pass(1, "combined", ("lossy %s %d %d"):format(folder, first, first + 1))
      for seed = first, first + 1 do
        assert.is_true(distance(folder, seed, "lossy") > tolerance(seed))
      end
    end)
  end
end)
