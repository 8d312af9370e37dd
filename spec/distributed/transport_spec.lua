-- The rules of MPI and NCCL that show only between real processes.
local lfs = require "lfs"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

-- A bundle has no MPI.
local on_ranks = lfs.attributes("BUNDLE") and pending or it
local on_emulated_ranks = support.emulator and on_ranks or pending

local SCRIPT = "spec/distributed/ranks/transport.lua "

local function start(arguments, how) return ranks.start(2, SCRIPT .. arguments, how) end

describe("a rank", function()
  on_ranks("owes the others nothing after a collective, even where a send needs the sender's help", function()
    local env = "OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo"
    assert.same({ "", 0 }, { start("no_progress " .. support.scratch_folder(finally), { env = env }) })
  end)

  on_ranks(
    "refuses to start MPI a second time",
    function() assert.matches("something else in this process has started MPI", (start("started_before"))) end
  )

  on_emulated_ranks("that has used NCCL tells the others at once when it ends", function()
    local output, status = start("early_end", { device = "cuda" })
    assert.matches("rank 1 has ended without calling it", output)
    assert.equal(0, status)
  end)
end)
