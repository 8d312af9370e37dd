-- Nothing is lost to a kill, a signal or a failing disk. docs/reliability.md has the promises.
local Terminal = require "spec.support.terminal"
local faults = require "spec.support.faults"
local lfs = require "lfs"
local moe = require "moe"
local image_files = require "spec.support.image_files"
local ranks = require "spec.support.ranks"
local support = require "spec.support"

local equal, quote, raises, shell = support.equal, support.quote, support.raises, support.shell

local KILLS = support.thorough and 100 or nil

-- A bundle has no MPI.
local on_ranks = lfs.attributes("BUNDLE") and pending or it

local function lua(code) return "MOE_DEVICE=cpu luajit -e " .. quote('local moe = require "moe"\n' .. code) end

local function names_in(folder) return (shell("ls -A " .. quote(folder))) end

describe("a run", function()
  -- Open MPI would otherwise idle for seconds before it ends the rank that is left.
  local function run_job(job, folder, fate)
    local arguments = ("spec/distributed/ranks/interrupted_run.lua %s %s %s"):format(
      job.kind,
      quote(folder),
      fate or ""
    )
    if job.count == 1 then return shell("MOE_DEVICE=cpu luajit " .. arguments) end
    return ranks.start(job.count, arguments, { env = "OMPI_MCA_odls_base_sigkill_timeout=0" })
  end

  local function finishes_as(unbroken, job, folder)
    local output, status = run_job(job, folder)
    assert(status == 0, output)
    assert.same({ "", 0 }, { shell(("diff -r %s/checkpoint %s/checkpoint"):format(quote(unbroken), quote(folder))) })
    return tonumber(output:match("from step (%d+)"))
  end

  local function unbroken_run(job)
    local scratch = support.scratch_folder(finally)
    assert.same({ "from step 0\n", 0 }, { run_job(job, scratch .. "/unbroken") })
    return scratch, scratch .. "/unbroken"
  end

  local function survives_kills(job)
    local count, scratch, unbroken = job.count, unbroken_run(job)
    local least, kills, in_saves, drafts = KILLS or (count == 1 and not support.sanitized and 8 or 1), 0, 0, 0
    math.randomseed(count)
    -- Past the least number, each kill aims at a step that saves.
    while kills < least or in_saves == 0 do
      kills = kills + 1
      local folder, step = scratch .. "/" .. kills, (kills > least or least == 1) and 6 or math.random(12)
      local share = step == 6 and not KILLS and 0.4 + 0.4 * math.random() or math.random()
      local output, status = run_job(job, folder, ("kill %d %d %f"):format(kills % count, step, share))
      assert(status == 137 and kills < least + 30, output)
      local phases = lfs.attributes(folder .. ".phases") and support.read_file(folder .. ".phases") or ""
      in_saves = in_saves + (phases:find("saving\n$") and 1 or 0)
      drafts = drafts + (lfs.attributes(folder .. "/.checkpoint.draft") and 1 or 0)
      assert.is_true(finishes_as(unbroken, job, folder) >= 2 * select(2, phases:gsub("training", "")))
    end
    if KILLS then
      print(("\n%d ranks: %d kills, %d in a save, %d left a draft"):format(count, kills, in_saves, drafts))
    end
  end

  on_ranks(
    "with a sharded optimizer that is killed in a save ends bit for bit as an unbroken one",
    function() survives_kills { count = support.thorough and 4 or 2, kind = "sharded" } end
  )

  for count, test in ipairs { it, on_ranks } do
    local job = { count = count, kind = "" }
    test(
      ("that is killed at any moment ends bit for bit as an unbroken one, on %d ranks"):format(count),
      function() survives_kills(job) end
    )

    test(("saves at the step of a signal to one rank of %d, and goes on from there"):format(count), function()
      local scratch, unbroken = unbroken_run(job)
      for i, name in ipairs(count == 1 and { "SIGTERM", "SIGINT", "SIGUSR1" } or { "SIGTERM" }) do
        local output, status = run_job(job, scratch .. "/run", ("signal %d %d %s"):format(count - 1, 2 * i + 1, name))
        local stopped = ("stopped by %s at step %d\n"):format(name, 2 * i + 1)
        assert.same({ count, 0 }, { select(2, output:gsub(stopped, "")), status }, output)
      end
      assert.equal(count == 1 and 7 or 3, finishes_as(unbroken, job, scratch .. "/run"))
    end)

    test(("keeps its checkpoint and its model whichever call to the disk fails, on %d ranks"):format(count), function()
      local quick = not support.thorough and count > 1
      ranks.pass(count, "faults", quote(support.scratch_folder(finally)) .. (quick and " quick" or ""))
    end)
  end
end)

describe("a signal", function()
  local RAISE = 'local ffi = require "ffi"; ffi.cdef "int raise(int); int usleep(int);"; local raise = ffi.C.raise\n'
  local WAIT = [[moe.stop_requested(); moe.parallel.print("rea" .. "dy"); io.stdout:flush()
    repeat until moe.stop_requested(); print("got " .. moe.stop_requested())]]

  it("stays a request until it is released, and one that nobody has asked about is not lost", function()
    local output, status = shell(lua(RAISE .. [[io.stdout:setvbuf("no")
      print(moe.stop_requested()); raise(15); raise(15); print(moe.stop_requested(), moe.stop_requested())
      moe.release_signals(); print(moe.stop_requested()); raise(15); print("held")
      moe.release_signals(); print("lost")]]))
    assert.matches("^nil\nSIGTERM\tSIGTERM\nnil\nheld\n", output)
    assert.equal(143, status)
  end)

  it("does not wait at the second Ctrl-C, which an echo of the first is not", function()
    local output, status = shell(lua(RAISE .. [[jit.off(); io.stdout:setvbuf("no"); moe.stop_requested()
      raise(2); raise(2); print("echo"); ffi.C.usleep(250000); raise(2); for _ = 1, 9 do end; print("held")]]))
    assert.matches("^echo\n[^\n]*interrupted", output)
    assert.equal(1, status)
  end)

  local function on_terminal(command)
    local terminal = Terminal("MOE_DEVICE=cpu MOE_HISTORY= exec " .. command)
    finally(function() terminal:close() end)
    return terminal
  end

  it("at the REPL goes to a loop that asks for it, and is the REPL's again after that statement", function()
    local terminal = on_terminal("luajit lua/moe/command.lua")
    terminal:expect("> ")
    terminal:type(WAIT:gsub("\n", ";") .. "\r")
    terminal:expect("ready\n")
    terminal:type("\3")
    assert.not_matches("interrupted", terminal:expect("got SIGINT\n"))
    terminal:expect("> ")
    terminal:type('print("run" .. "ning"); while true do end\r')
    terminal:expect("running\n")
    terminal:type("\3")
    terminal:expect("interrupted")
    terminal:expect("> ")
    terminal:type('print("now " .. tostring(moe.stop_requested()))\r')
    terminal:expect("now nil\n")
  end)

  -- Had mpirun itself got the signal, the status would be 1.
  local LAUNCH = "env ASAN_OPTIONS=detect_leaks=0 ./run -n 2 --device cpu "

  on_ranks("from the keyboard reaches the ranks of ./run -n, which end in their own time", function()
    local script = os.tmpname()
    support.write_file(script, 'local moe = require "moe"\n' .. WAIT)
    local terminal = on_terminal(LAUNCH .. script)
    terminal:expect("ready\n")
    os.remove(script)
    terminal:type("\3")
    terminal:expect("got SIGINT\n")
    terminal:expect("got SIGINT\n")
    assert.equal(0, terminal:wait())
  end)

  for name, launch in pairs {
    SIGTERM = LAUNCH,
    SIGUSR1 = "env ASAN_OPTIONS=detect_leaks=0 MOE_DEVICE=cpu mpirun --allow-run-as-root --oversubscribe -np 2 luajit ",
  } do
    on_ranks(("reaches the ranks as %s to %s"):format(name, launch:match("%S*run ")), function()
      local script = support.scratch_folder(finally) .. "/wait.lua"
      local send = ("if moe.parallel.init().rank == 0 then os.execute 'kill -s %s $LAUNCHER' end;"):format(name:sub(4))
      support.write_file(script, 'local moe = require "moe"; moe.stop_requested()\n' .. send .. WAIT)
      local output, status =
        shell("timeout -s KILL 120 sh -c " .. quote("LAUNCHER=$$ exec " .. launch .. script) .. " </dev/null")
      assert.same({ 2, 0 }, { select(2, output:gsub("got " .. name, "")), status }, output)
    end)
  end
end)

describe("an example that gets SIGTERM", function()
  local SENDER = [[
    local moe, ffi, calls = require "moe", require "ffi", 0
    ffi.cdef "int raise(int)"
    local stop_requested = moe.stop_requested
    function moe.stop_requested()
      calls = calls + 1
      if calls == 2 then ffi.C.raise(15) end
      return stop_requested()
    end]]

  for name, example in pairs {
    train = { "--data %s", "checkpoint/model.safetensors" },
    train_lm = { "%s/sender.lua --batch-size 1 --length 4 --experts 2", "model.safetensors" },
  } do
    it("saves, stops, and resumes to the same weights: " .. name, function()
      local folder = support.scratch_folder(finally)
      image_files.write_folder(folder, 4)
      support.write_file(folder .. "/sender.lua", SENDER)
      local function run(settings, out, flags)
        local command = "%s MOE_DEVICE=cpu luajit examples/%s.lua %s --steps 4 --out %s/%s %s"
        local output, status =
          shell(command:format(settings, name, example[1]:format(folder), folder, out, flags or ""))
        assert(status == 0, output)
        return output, support.read_file(("%s/%s/%s"):format(folder, out, example[2]))
      end
      local _, unbroken = run("", "unbroken")
      local output, halfway = run(("LUA_INIT=@%s/sender.lua"):format(folder), "stopped")
      assert.matches("stopped by SIGTERM, and saved at step 2; %-%-resume goes on\n$", output)
      assert.is_true(halfway ~= unbroken and select(2, run("", "stopped", "--resume")) == unbroken)
    end)
  end
end)

describe("a save", function()
  local SAVES = [[local big = { x = moe.ones { 2 ^ 16 } }
    print(select(2, pcall(moe.save, "checkpoint", big)), moe.load("checkpoint").step)
    print(select(2, pcall(moe.safetensors.save, "single", big)), moe.safetensors.load("single").x:item())]]

  local function keeps_the_old(cause, command)
    local folder = support.scratch_folder(finally)
    moe.save(folder .. "/checkpoint", { step = 1 })
    moe.safetensors.save(folder .. "/single", { x = moe.tensor(2) })
    local output = shell(("cd %s && %s; chmod -R u+w ."):format(quote(folder), command:format("env " .. lua(SAVES))))
    local pattern = "^[^\n]*cannot write [^\n]*checkpoint[^\n]*: %s\t1\n[^\n]*cannot write [^\n]*single: %s\t2\n$"
    assert.matches(pattern:format(cause, cause), output)
    assert.equal("checkpoint\nsingle\n", names_in(folder))
  end

  -- Root may write anywhere, until it gives that right up.
  local AS_USER = shell("id -u") == "0\n" and "setpriv --bounding-set=-dac_override --inh-caps=-dac_override " or ""

  it(
    "into a read-only folder keeps the old one",
    function() keeps_the_old("Permission denied", "chmod a-w . && " .. AS_USER .. "%s") end
  )

  it(
    "over what is read-only keeps it",
    function() keeps_the_old("Permission denied", "chmod a-w checkpoint single && " .. AS_USER .. "%s") end
  )

  it(
    "that passes the limit on a file's size keeps the old one",
    function() keeps_the_old("File too large", "trap '' XFSZ && prlimit --fsize=100000 %s") end
  )

  local can_mount = select(2, shell("unshare -rm mount -t tmpfs none spec")) == 0
  local with_mounts = can_mount and it or pending

  with_mounts("to a full disk keeps the old one", function()
    local inside =
      'mkdir small && mount -t tmpfs -o size=64k none small && cp -R checkpoint single small && cd small && "$@"'
    keeps_the_old("No space left on device", "unshare -rm sh -c " .. quote(inside) .. " sh %s; rmdir small")
  end)

  it("has each file on the disk before the swap, and the swap before the old one goes", function()
    local folder = support.scratch_folder(finally)
    local path, draft, things = folder .. "/c", folder .. "/.c.draft", { model = moe.nn.Linear(1, 1) }
    moe.save(path, things)
    local first = {}
    for position, call in ipairs((faults.during(faults.none, moe.save, path, things))) do
      first[call] = first[call] or position
    end
    for _, name in ipairs { "model", "_values", "_index" } do
      local file = ("%s/%s.safetensors"):format(draft, name)
      local order = { "close " .. file, "sync_path " .. file, "sync_path " .. draft, "exchange_paths " .. draft }
      order[5], order[6] = "sync_path " .. folder, "remove " .. file
      for i = 2, #order do
        assert(first[order[i - 1]] < first[order[i]], order[i] .. " comes too soon")
      end
    end
  end)

  it("of a single file keeps the old one whichever call to the disk fails", function()
    local folder, failures = support.scratch_folder(finally), 0
    local function save(value) moe.safetensors.save(folder .. "/single", { x = moe.tensor(value) }) end
    save(1)
    for number, call in ipairs((faults.during(faults.none, save, 1))) do
      faults.during(faults.none, save, 1)
      local _, ok = faults.during(function(made) return made == number end, save, 2)
      local is_renamed = ok or call == "sync_path " .. folder
      equal(moe.safetensors.load(folder .. "/single").x, is_renamed and 2 or 1)
      assert(not ok or call:find("^remove") or call:find("%.lock$"), call .. " has failed unnoticed")
      failures = failures + (ok and 0 or 1)
    end
    assert.is_true(failures >= 8)
  end)

  it("takes turns with another process's to the same path", function()
    local folder = support.scratch_folder(finally)
    local saver = lua [[for step = 1, 8 do
      moe.save("c", { a = moe.nn.Linear(9, 9), step = step, who = os.getenv("WHO") })
    end]]
    local command = "cd %s && for who in 1 2 3; do (WHO=$who %s || echo failed) & done; wait"
    assert.same({ "", 0 }, { shell(command:format(quote(folder), saver)) })
    assert.equal(8, moe.load(folder .. "/c", { a = moe.nn.Linear(9, 9) }).step)
    assert.equal("c\n", names_in(folder))
  end)

  it("keeps a link and the permissions, and finds what died between two renames behind the link", function()
    local folder = support.scratch_folder(finally)
    shell(("cd %s && mkdir far && ln -s far/real link"):format(quote(folder)))
    moe.save(folder .. "/link", { step = 1 })
    shell(("chmod 750 %s/far/real"):format(quote(folder)))
    moe.save(folder .. "/link", { step = 2 })
    assert.equal("rwxr-x---", lfs.attributes(folder .. "/link", "permissions"))
    assert(os.rename(folder .. "/far/real", folder .. "/far/.real.previous"))
    assert.equal(2, moe.load(folder .. "/link", {}, { missing_ok = true }).step)
    assert.equal("link", lfs.symlinkattributes(folder .. "/link", "mode"))
  end)

  it("writes into a pipe, and does not replace it", function()
    local saver = lua 'moe.safetensors.save("pipe", { marked = moe.ones {} })'
    local output = shell(
      ("cd %s && mkfifo pipe && { %s & timeout 60 cat pipe; }"):format(quote(support.scratch_folder(finally)), saver)
    )
    assert.matches('"marked":{"dtype":"F32"', output)
  end)

  it("refuses names that would share a file, and a save within a save", function()
    local path, layer = support.scratch_folder(finally) .. "/c", moe.nn.Linear(1, 1)
    raises("'Model' and 'model' are one file", moe.save, path, { model = layer, Model = layer })
    local nested = { state_dict = function() moe.save(path, {}) end }
    raises("while it is being written", moe.save, path, { nested = nested })
  end)
end)
