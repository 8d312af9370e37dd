-- Stopping a training loop between two steps when a signal asks for it. docs/checkpoints.md describes it.
local capture = require "moe.cuda_graph.capture"
local core = require "moe.core"

local signals = {}

local NAMES = { "SIGINT", "SIGTERM", "SIGUSR1" }

---Whether Ctrl-C, SIGTERM or SIGUSR1 has reached any rank. From the first call on they no longer end the process, so a
---loop can save and stop; only a second Ctrl-C does not wait. All ranks call it, and get the same answer.
---@return "SIGINT"|"SIGTERM"|"SIGUSR1"|nil signal
function signals.stop_requested()
  capture.refuse("moe.stop_requested")
  local position, world = core.hold_signals(), core.world()
  if world.size > 1 then
    local options = { op = "max", purpose = "moe.stop_requested" }
    position = world:all_reduce(core.tensor(position, "int64", "cpu"), options):item()
  end
  return NAMES[position]
end

---Ends what `moe.stop_requested` has begun: a request that it has reported is forgotten, one that it has not takes
---effect now, and so do later ones. The REPL does this after each statement.
function signals.release_signals() core.release_signals() end

return signals
