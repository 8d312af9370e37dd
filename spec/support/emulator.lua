-- The CUDA emulator's counters and controls, which include/emulator/control.h describes.
local ffi = require "ffi"
local moe = require "moe"
local support = require "spec.support"

local library = support.emulator
if not library then
  -- Lua loads a module that gave false anew for each spec, so each shows that it has left tests out.
  local spec = package.loaded.busted and debug.getinfo(3, "S").short_src
  if spec then require("busted").pending(("the tests of %s that need the emulator #cuda"):format(spec)) end
  return false
end

if not pcall(ffi.typeof, "cuda_emu_traffic") then
  local header = support.read_file("spec/backends/emulator/include/emulator/control.h")
  ffi.cdef(header:match('extern "C" (%b{})'):sub(2, -2))
end

local emulator = { library = library }

-- How far a counter, such as "launches", moves while `fn` runs on the emulator.
function emulator.count(counter, fn, ...)
  local read = library["cuda_emu_" .. counter]
  local before = read()
  support.on("cuda", fn, ...)
  return tonumber(read() - before)
end

-- What the kernels that `fn` launches do with memory.
function emulator.traffic(fn)
  moe.synchronize()
  library.cuda_emu_watch_traffic()
  support.on("cuda", fn)
  moe.synchronize()
  return library.cuda_emu_take_traffic()
end

-- Runs a command that may crash. With the `exit`, the shell's notice of that is part of the output.
function emulator.run(format, ...) return support.shell(("ulimit -c 0; %s; exit $?"):format(format:format(...))) end

function emulator.assert_failed(text, output, status)
  assert(status ~= 0 and output:find(text), ("expected a failure with '%s', but got: %s"):format(text, output))
end

-- Runs Lua in a new process, with `moe` and the controls `emu` loaded, and variables such as "CUDA_EMU_DEVICES=90" set.
function emulator.in_new_process(variables, script)
  local prelude = [[package.path = './?/init.lua;' .. package.path
    moe, emu = require 'moe', require('spec.support.emulator').library ]]
  return emulator.run("%s luajit -e %s", variables, support.quote(prelude .. script))
end

return emulator
