-- The programs of spec/stress, each in a process of its own.
local lfs = require "lfs"
local support = require "spec.support"

local ROOT, quote = support.quote(lfs.currentdir()), support.quote

-- In `folder`, where no file can grow past 64 MB.
local function run_stress(folder, device, name, ...)
  local command = "cd %s && trap '' XFSZ && HF_HUB_OFFLINE=1 HF_HOME=hub MOE_DEVICE=%s"
    .. ' LUA_PATH=%s"/?.lua;$LUA_PATH" prlimit --fsize=67108864 timeout 3000 luajit %s/spec/stress/%s.lua %s </dev/null'
  return support.shell(command:format(quote(folder), device, ROOT, ROOT, name, table.concat({ ... }, " ")))
end

describe("any use of the API", function()
  for _, device in ipairs(support.devices) do
    local rounds = (support.is_emulated(device) and 1 or 5) * (support.thorough and 5 or 1)
    for seed = 1, support.thorough and 10 or 2 do
      it(("is at worst an error, with seed %d #%s"):format(seed, device), function()
        local folder = support.scratch_folder(finally)
        local output, status = run_stress(folder, device, "misuse", seed, rounds)
        assert(status == 0, ("%s\nin %s"):format(output:sub(-6000), support.shell("cat " .. quote(folder .. "/doing"))))
        local succeeded, all = support.read_file(folder .. "/report"):match("(%d+) of (%d+) public")
        assert.is_true(tonumber(succeeded) > tonumber(all) / 3)
      end)
    end
  end
end)

describe("running out of memory leaks nothing, and training goes on", function()
  local STRIDES = { runtime = 7, lua = 11, device = 499 }
  for _, device in ipairs(support.devices) do
    for source, stride in pairs(STRIDES) do
      if source == "device" and device:find("^cuda") then
        stride = 9 -- The CUDA back end needs far less memory, so a wide stride would skip all that fails.
      else
        stride = support.is_emulated(device) and 97 or stride * (support.sanitized and 3 or 1)
      end
      it(("in the %s #%s"):format(source == "lua" and "heap of Lua" or source, device), function()
        local folder, every = support.scratch_folder(finally), source == "device" and device == "cpu" and 16 or 1
        local output, status = run_stress(folder, device, "out_of_memory", source, support.thorough and every or stride)
        assert(status == 0, output)
        assert.is_true(tonumber(output:match("(%d+) errors")) >= 4)
      end)
    end
  end
end)

describe("the thread pool under ThreadSanitizer", function()
  if support.sanitized then return pending "cannot share a program with the other sanitizers" end

  -- GCC 12's ThreadSanitizer cannot start where the kernel spreads addresses widely.
  local function pool_race(arguments)
    local program = quote(os.getenv("MOE_BUILD") .. "/spec/pool_race")
    return support.shell(("$(setarch -R true 2>/dev/null && echo setarch -R) %s %s"):format(program, arguments))
  end

  it("has no race, whether its threads spin or sleep", function()
    for _, threads_and_cores in ipairs { "2 2", "5 5", "8 2" } do
      assert.same({ "", 0 }, { pool_race(threads_and_cores) })
    end
  end)

  it("would show one", function() assert.matches("data race", (pool_race("4 4 race"))) end)
end)
