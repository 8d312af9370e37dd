-- What the transports assume of MPI, on two ranks:  transport.lua WAY FOLDER
local ffi = require "ffi"
local lfs = require "lfs"
local moe = require "moe"

ffi.cdef "int usleep(unsigned); int setenv(const char *, const char *, int); int MPI_Init(int *, char ***);"

local way, folder = arg[1], arg[2]
local ways = {}

local function await_file(path)
  for _ = 1, 30000 do
    if lfs.attributes(path) then return end
    ffi.C.usleep(1000)
  end
  error("the other rank is still in the barrier")
end

-- Rank 0 comes late to each barrier, and then stays out of MPI until rank 1 has left it too. Only a short message of
-- its own goes at once, so the rest of its notice needs it to call MPI again.
function ways.no_progress()
  if os.getenv("OMPI_COMM_WORLD_RANK") == "0" then
    ffi.C.setenv("OMPI_MCA_btl_tcp_eager_limit", "96", 1)
    ffi.C.setenv("OMPI_MCA_btl_tcp_rndv_eager_limit", "96", 1)
  end
  local mesh = moe.parallel.init()
  for round = 1, 20 do
    local path = ("%s/%d"):format(folder, round)
    ffi.C.usleep(mesh.rank == 0 and 5000 or 0)
    mesh.world:barrier { purpose = ("long "):rep(19) }
    if mesh.rank == 0 then
      await_file(path)
    else
      assert(io.open(path, "w")):close()
    end
  end
end

function ways.started_before()
  assert(require("moe.core").has_transport("mpi")) -- It makes MPI's symbols global.
  ffi.C.MPI_Init(nil, nil)
  moe.parallel.init()
end

function ways.early_end()
  local mesh = moe.parallel.init()
  assert(mesh.world:all_reduce(moe.ones { 1 }):item() == 2 and mesh.world:transport() == "nccl")
  if mesh.rank == 0 then print(select(2, pcall(mesh.world.all_reduce, mesh.world, moe.ones { 1 }))) end
end

ways[way]()
