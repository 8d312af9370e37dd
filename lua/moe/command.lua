-- The part of the commands `moe` and `./run` that needs Lua:  luajit command.lua [-i FILE [ARGS] | WORD [ARGS]]
local COMMANDS = {}

COMMANDS["-i"] = function(script, ...) return require("moe.cli.repl").main(require "moe", script, { ... }) end

COMMANDS["--version"] = function()
  print(require("moe.cli.doctor").summary())
  return true
end

function COMMANDS.prepare(...) return require "moe.cli.prepare"(require "moe", { ... }) end

function COMMANDS.doctor()
  local text, healthy = require("moe.cli.doctor").report()
  print(text)
  return healthy
end

local ok, result = pcall(COMMANDS[... or "-i"], select(math.min(2, select("#", ...) + 1), ...))
if not ok then io.stderr:write("moe: ", tostring(result), "\n") end
os.exit(ok and result and 0 or 1, true)
