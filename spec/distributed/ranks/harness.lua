-- What the scripts that run on each rank share. The first failure ends the job.
local moe = require "moe"

local harness = { passed = 0 }

-- Options of `moe.parallel.init`, by the word that a script is given.
harness.SHARDED = { expert = { expert = 2 }, tensor = { tensor = 2 }, both = { expert = 2, tensor = 2 } }

function harness.test(name, fn, ...)
  moe.seed(1)
  local ok, message = xpcall(fn, debug.traceback, ...)
  if not ok then error(("rank %s, in '%s': %s"):format(os.getenv("OMPI_COMM_WORLD_RANK") or 0, name, message), 0) end
  harness.passed = harness.passed + 1
end

function harness.finish() io.stdout:write(("rank %d: %d passed\n"):format(moe.parallel.mesh().rank, harness.passed)) end

-- `pairs` takes another order in each process.
harness.sorted_keys = require("moe.util.check").sorted_keys

-- How often the host waits for the emulated GPU in `forward`, and in the backward pass of its result. A first round
-- lets the ranks connect.
function harness.waits(forward)
  local emulator, y = require "spec.support.emulator", nil
  forward():sum():backward()
  local one_read = emulator.count("host_syncs", moe.item, moe.zeros {})
  local function waits(fn) return emulator.count("host_syncs", fn) / one_read end
  return { waits(function() y = forward() end), waits(function() y:sum():backward() end) }
end

-- The part of `whole` that a parameter holds.
function harness.part_of(whole, parameter)
  local placement, positions = parameter:placement(), {}
  for block = 0, placement.blocks - 1 do
    for i = 0, placement.length - 1 do
      positions[#positions + 1] = block * placement.whole[placement.dim] / placement.blocks + placement.first - 1 + i
    end
  end
  local rows = placement.rows
  if rows then
    whole = rows.ids and whole[moe.tensor(rows.ids, { dtype = "int64" })] or whole:narrow(1, rows.first, rows.length)
  end
  return whole:index_select(placement.dim, moe.tensor(placement.ids or positions, { dtype = "int64" }))
end

return harness
