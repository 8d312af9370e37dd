-- What the specs share: the devices under test, comparisons, scratch folders and child processes.
local assert = require "luassert"
local ffi = require "ffi"
local moe = require "moe"

local support = {}

support.sanitized = os.getenv("MOE_SANITIZED") == "1"
support.thorough = os.getenv("MOE_THOROUGH") == "1" -- The long tests run in full.

-- The emulator's counters and thread order, if "cuda" is the emulated back end.
local function open_emulator()
  for folder in (os.getenv("MOE_BACKEND_PATH") or ""):gmatch("[^:]+") do
    local found, library = pcall(ffi.load, folder .. "/libmoe_cuda.so")
    if found then
      ffi.cdef "long cuda_emu_host_syncs(void); long cuda_emu_launches(void); void cuda_emu_set_order(const char *);"
      return pcall(function() return library.cuda_emu_set_order end) and library or nil
    end
  end
end
local emulator = open_emulator()

-- With CUDA_EMU_AS_GPU=1 the specs take the emulator for a GPU, and run what they would run there.
support.emulator = os.getenv("CUDA_EMU_AS_GPU") ~= "1" and emulator or nil

-- True even then. It is only for cutting a test down to what the emulator can finish.
function support.is_emulated(device) return emulator ~= nil and device:find("^cuda") ~= nil end

-- MOE_TEST_DEVICES narrows the list, as in "cpu" or "cuda".
support.devices = {}
for name in (os.getenv("MOE_TEST_DEVICES") or (moe.device_count("cuda") > 0 and "cpu,cuda" or "cpu")):gmatch("[^,]+") do
  support.devices[#support.devices + 1] = name
end

-- Calls `fn` with `device` as the default one.
function support.on(device, fn, ...)
  local before = moe.default_device()
  moe.set_default_device(device)
  local results = { xpcall(fn, function(e) return type(e) == "string" and debug.traceback(e, 2) or e end, ...) }
  moe.set_default_device(before)
  if not results[1] then error(results[2], 0) end
  return unpack(results, 2, table.maxn(results))
end

-- Calls `fn` on a device: under the emulator, once in each thread order.
function support.in_every_order(device, fn)
  if not (device == "cuda" and support.emulator) then return support.on(device, fn) end
  for _, order in ipairs { "reverse", "1", "forward" } do
    moe.synchronize()
    support.emulator.cuda_emu_set_order(order)
    support.on(device, fn)
  end
end

-- Takes busted's `it`, and returns one that makes a test for each device, with that device as the default. With a
-- pattern, only for the devices that match it.
function support.on_each_device(it, pattern)
  return function(name, fn)
    for _, device in ipairs(support.devices) do
      if device:find(pattern or "") then
        it(("%s #%s"):format(name, device), function()
          moe.seed(1)
          support.on(device, fn, device)
        end)
      end
    end
  end
end

-- Takes busted's `it` and `pending`, and returns an `it` whose first argument says whether the test can run here.
function support.it_if(it, pending)
  return function(can_run, name, fn) return (can_run and it or pending)(name, fn) end
end

local function flat_values(tensor)
  local values = tensor:detach():flatten()
  return (values.dtype == "bool" and values:long() or values):totable()
end

-- `want` is a tensor, a number or nested lists. An element passes within tolerance * (|want| + floor).
function support.close(got, want, tolerance, floor)
  tolerance, floor = tolerance or 1e-5, floor or 1
  want = moe.is_tensor(want) and want or moe.tensor(want, { device = "cpu" })
  assert.same(want:shape(), got:shape())
  local actual = flat_values(got)
  for i, expected in ipairs(flat_values(want)) do
    local same = actual[i] == expected or (actual[i] ~= actual[i] and expected ~= expected)
    local near = math.abs(expected) < math.huge
      and math.abs(actual[i] - expected) <= tolerance * (math.abs(expected) + floor)
    if not (same or near) then
      assert(false, ("element %d of %d is %.9g, but should be %.9g"):format(i, #actual, actual[i], expected))
    end
  end
end

function support.equal(got, want) support.close(got, want, 0) end

-- `fn` must raise, at once or at the next wait, with each of the given texts in its message.
function support.raises(texts, fn, ...)
  local ok, message = pcall(function(...)
    fn(...)
    moe.synchronize()
  end, ...)
  assert(not ok, "no error was raised")
  for _, text in ipairs(type(texts) == "table" and texts or { texts }) do
    assert(tostring(message):find(text, 1, true), ("'%s' is not in the message: %s"):format(text, tostring(message)))
  end
end

-- The bytes in use on the default device once all garbage has gone. Each round of finalizers can leave more.
function support.memory_at_rest()
  local used, quiet_rounds = moe.memory().used, 0
  while quiet_rounds < 2 do
    collectgarbage()
    used, quiet_rounds = moe.memory().used, moe.memory().used == used and quiet_rounds + 1 or 0
  end
  return used
end

function support.quote(text) return "'" .. text:gsub("'", [['\'']]) .. "'" end

-- Runs a shell command, and returns its output with standard error, and its exit status.
function support.shell(command)
  local pipe = assert(io.popen(("exec 2>&1; (%s); echo $?"):format(command)))
  local output, status = pipe:read("*a"):match("^(.-)(%d+)\n$")
  pipe:close()
  return output, tonumber(status)
end

-- Takes busted's `finally`, and returns a new folder that is removed after the test.
function support.scratch_folder(finally)
  local folder = support.shell("mktemp -d"):match("[^\n]+")
  finally(function() support.shell("rm -rf " .. support.quote(folder)) end)
  return folder
end

function support.read_file(path)
  local file = assert(io.open(path, "rb"))
  local content = file:read("*a")
  file:close()
  return content
end

function support.write_file(path, content)
  local file = assert(io.open(path, "wb"))
  assert(file:write(content))
  file:close()
end

return support
