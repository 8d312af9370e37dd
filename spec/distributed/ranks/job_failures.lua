-- Saves a checkpoint, and then goes wrong on rank 1 in the way named:  job_failures.lua WAY FOLDER
local ffi = require "ffi"
local moe = require "moe"

ffi.cdef "int raise(int signal); unsigned sleep(unsigned seconds);"
local SIGKILL = 9

local way, folder = arg[1], arg[2]
if way == "late" and os.getenv("OMPI_COMM_WORLD_RANK") == "1" then ffi.C.sleep(500) end
local mesh = moe.parallel.init { expert = 2 }
local model = moe.nn.MoE { d_model = 4, d_ff = 4, num_experts = 4 }
moe.save(folder, { model = model, step = 1 })

local function in_a_save(act)
  local last = { state_dict = function() return { x = moe.ones { 2 } } end }
  local open = io.open
  if mesh.rank == 1 then
    rawset(io, "open", function(path, mode) return mode == "wb" and act(path) or open(path, mode) end)
  end
  moe.save(folder, { model = model, step = 2, last = last })
end

local ways = {}

function ways.error()
  if mesh.rank == 1 then error("the data has run out") end
end

function ways.kill()
  if mesh.rank == 1 then ffi.C.raise(SIGKILL) end
end

function ways.exit()
  if mesh.rank == 1 then os.exit(0) end
end

function ways.hang()
  moe.parallel.init { expert = 2, timeout = 1 }
  if mesh.rank == 1 then ffi.C.sleep(500) end
end

function ways.caught_hang()
  ways.hang()
  print(select(2, pcall(mesh.world.barrier, mesh.world)))
  os.exit(0)
end

function ways.other_group()
  moe.parallel.init { expert = 2, timeout = 1 }
  if mesh.rank == 1 then mesh.world:barrier() end
end

function ways.save_alone()
  if mesh.rank == 0 then moe.save(folder, { step = 2 }) end
  mesh.world:all_reduce(moe.ones { 1 })
end

function ways.kill_in_save()
  in_a_save(function() ffi.C.raise(SIGKILL) end)
end

function ways.full_disk()
  local open = io.open
  in_a_save(function() return open("/dev/full", "wb") end)
end

ways[way]()
model(moe.ones { 2, 4 })
