-- ./run itself. Installing and building are tried on a toy project, and with stand-ins for the system's programs.
local ffi = require "ffi"
local lfs = require "lfs"
local support = require "spec.support"

local quote, shell, write_file = support.quote, support.shell, support.write_file

local ROOT = lfs.currentdir()

local it_if = support.it_if(it, pending)
local in_checkout = not lfs.attributes("BUNDLE")

local function has(text, output) assert.matches(text, output, 1, true) end

describe("./run", function()
  local folder

  before_each(function() folder = shell("mktemp -d"):match("[^\n]+") end)
  after_each(function() shell("rm -rf " .. quote(folder)) end)

  -- Runs a command in the test's folder, with the project's `run` on its PATH, and checks its status.
  local function ends_with(status, command)
    local output, actual = shell(("cd %s && PATH=%s:$PATH && %s"):format(quote(folder), quote(ROOT), command))
    assert(actual == status, ("status %d, not %d:\n%s"):format(actual, status, output))
    return output
  end

  local function script(source) write_file(folder .. "/script.lua", source) end

  describe("with a script", function()
    it("keeps the caller's folder, the arguments, the input and the status", function()
      script [[print(require("lfs").currentdir(), io.read(), ...) os.exit(7)]]
      local output = ends_with(7, [[echo typed | run -n 1 script.lua 'a b' '$(x)*' '' --device 2>/dev/null]])
      assert.equal(ends_with(0, "pwd -P"):gsub("\n", "") .. "\ttyped\ta b\t$(x)*\t\t--device\n", output)
    end)

    it("works through a link", function()
      script [[print(require("moe").ones({ 3 }):sum():item())]]
      assert.equal("3\n", ends_with(0, [[ln -s "$(command -v run)" 'a link' && './a link' script.lua 2>/dev/null]]))
    end)

    it("becomes the script, so that signals reach it", function()
      script [[print(io.open("/proc/self/stat"):read("*n"))]]
      local started, ran = ends_with(0, "{ run script.lua 2>/dev/null & echo $!; wait; }"):match("(%d+)\n(%d+)\n")
      assert.equal(assert(started), ran)
    end)

    it("sets the default device", function()
      script [[print(require("moe").default_device())]]
      assert.equal("cpu\n", ends_with(0, "MOE_DEVICE=cuda run --device=cpu script.lua 2>/dev/null"))
    end)

    it_if(support.emulator, "makes the emulator the default device", function()
      script [[print(require("moe").ones({ 1 }).device)]]
      assert.equal("cuda:0\n", ends_with(0, "MOE_BACKEND_PATH= run --device cuda-emulated script.lua 2>/dev/null"))
    end)
  end)

  it(
    "alone, is a prompt with moe loaded",
    function() assert.equal("42\n", ends_with(0, [[echo 'moe.tensor(42):item()' | run 2>/dev/null]])) end
  )

  it("stays at the REPL after a script with -i", function()
    script [[local given = ...]]
    assert.equal("--top\n", ends_with(0, "echo given | run --device cpu -i script.lua --top 2>/dev/null"))
  end)

  it("says what was found, and why the rest was not", function()
    local version = ends_with(0, "MOE_BACKEND_PATH= run --device cpu --version 2>/dev/null")
    assert.matches("^luamoe %d+%.%d+%.%d+ on LuaJIT.*\nback ends: cpu\n  no cuda: not built", version)
    write_file(folder .. "/libmoe_nccl.so", "no library")
    local report = ends_with(0, "MOE_BACKEND_PATH=$PWD run --device cpu doctor")
    assert.matches(
      "\n  cpu +yes .*\n  nccl +no +cannot load the nccl library: [^\n]*libmoe_nccl.so[^\n]*through host memory",
      report
    )
    has("\nfast paths\n  there is no GPU to check them on", report)
  end)

  it("lists every command under --help", function()
    local help = ends_with(0, "run --help")
    for file in lfs.dir("tools/commands") do
      local command = file:match("^(.+)%.sh$")
      if command then has(command, help) end
    end
  end)

  for arguments, message in pairs {
    ["-n 2 spec"] = "-n is for a script, and not for spec",
    ["-n many x.lua"] = "-n needs a number of ranks, not 'many'",
    ["--device"] = "--device needs a name",
    ["--device tpu x.lua"] = "unknown device 'tpu'",
    ["--fast"] = "unknown option '--fast'",
    ["specs"] = "'specs' is neither a script nor a command",
    ["lint spelling"] = "unknown check 'spelling'",
    ["fuzz everything"] = "unknown target 'everything'",
    ["fuzz --seconds 0"] = "--seconds needs a whole number",
    ["bundle a b"] = "bundle takes one folder",
    ["gpu-check everything"] = "unknown part 'everything'",
    ["--device cpu gpu-check"] = "cannot run on the device 'cpu'",
  } do
    it("refuses " .. arguments, function()
      has(message, ends_with(2, "run " .. arguments))
      assert.equal("", ends_with(2, "run " .. arguments .. " 2>/dev/null"))
    end)
  end

  it_if(in_checkout, "does not write a bundle over other files", function()
    script "precious"
    has("is neither empty nor an earlier bundle", ends_with(1, "run bundle ."))
    assert.equal("precious", support.read_file(folder .. "/script.lua"))
  end)

  describe("gpu-check", function()
    it_if(not pcall(ffi.load, "libcuda.so.1"), "fails with no GPU, and writes no report", function()
      has("gpu-check needs a GPU", ends_with(1, "MOE_DEVICE= run gpu-check --out out"))
      assert.is_nil(lfs.attributes(folder .. "/out"))
    end)

    it_if(support.emulator and not support.sanitized, "gives each part of the overview its turn", function()
      local output = ends_with(1, "MOE_PART_SECONDS=0.01 run --device cuda-emulated gpu-check --out out overview")
      for _, part in ipairs { "paths", "nccl", "bench", "comparisons" } do
        has(("== %s FAILED: out of time"):format(part), output)
      end
    end)

    it_if(support.emulator and not support.sanitized, "goes on after a failed part, and marks a rehearsal", function()
      ends_with(1, "MOE_PART_SECONDS=0.01 run --device cuda-emulated gpu-check --out out tests bench")
      assert.equal("emulated-rehearsal.txt\n", ends_with(0, "ls out"))
      local report = support.read_file(folder .. "/out/emulated-rehearsal.txt")
      has("tests FAILED: out of time", report)
      has("gpu-check: 0 passed, 2 failed", report)
      for line in report:gmatch("[^\n]+") do
        assert.matches("^%[emulated, no GPU%]", line)
      end
    end)
  end)

  describe("bench", function()
    -- A stand-in for Python that reports the given time for the ViT.
    local function against_peer(status, ms, parameters)
      local answer = '{"name": "a stand-in", "results": {"vit": {"ms": {"slow": 1e9, "fast": %g}, "parameters": %d}}}'
      write_file(folder .. "/python", "#!/bin/sh\necho " .. quote(answer:format(ms, parameters)))
      return ends_with(status, "chmod +x python && MOE_BENCH_PYTHON=./python run bench --rounds 1 --seconds 0 vit")
    end

    it_if(not support.sanitized, "holds the ViT to its target against the peer's best", function()
      has("met: vit", against_peer(0, 1e8, 372106))
      has("MISSED: vit", against_peer(1, 1e-6, 372106))
      has("vit has 372106 parameters here, but 5 in PyTorch", against_peer(1, 1e8, 5))
    end)

    it(
      "times a layer of any size",
      function()
        assert.matches("\n8,4,4,3,2 +%d+%.%d+ ", ends_with(0, "run bench --alone --rounds 1 --seconds 0 8,4,4,3,2"))
      end
    )

    it_if(not support.sanitized, "times a layer in bfloat16", function()
      local output = ends_with(0, "run bench --alone --rounds 1 --seconds 0 8,4,4,3,2:bfloat16")
      assert.matches("\n8,4,4,3,2:bfloat16 +%d+%.%d+ ", output)
    end)

    it("refuses a workload that makes no sense", function()
      has("unknown workload 'vit:bfloat16'", ends_with(1, "run bench --alone vit:bfloat16"))
      has("unknown workload '1,2,3'", ends_with(1, "run bench --alone 1,2,3"))
      has("chooses 3 of only 2 experts", ends_with(1, "run bench --alone 8,4,4,2,3"))
    end)
  end)

  if not support.sanitized then
    pending "under the sanitizers"
  else
    describe("under the sanitizers", function()
      it("reports a leak", function()
        script [[local ffi = require "ffi"; ffi.cdef "void *malloc(size_t);" for _ = 1, 9 do ffi.C.malloc(99) end]]
        has("LeakSanitizer", ends_with(1, "run script.lua"))
      end)

      it("reports neither a live tensor at os.exit nor a child's leaks", function()
        script [[kept = require("moe").ones { 9 }; os.execute("sort /dev/null") os.exit(0)]]
        assert.equal("", ends_with(0, "run script.lua"))
      end)
    end)
  end

  if support.sanitized or not in_checkout then return pending "in a toy project" end

  describe("in a toy project", function()
    local PROJECT = "a project"
    local TOY = "env -u MOE_BUILD_ROOT -u MOE_DEVICE 'a project/run' "

    local function put(path, content) write_file(("%s/%s/%s"):format(folder, PROJECT, path), content) end

    -- Its build runs source.sh, and notes each time that it does.
    before_each(function()
      local copy = "mkdir %s && (cd %s && cp -R --parents ./run tools .busted spec/support/report.lua %s)"
      ends_with(0, copy:format(quote(PROJECT), quote(ROOT), quote(folder .. "/" .. PROJECT)))
      put(
        "CMakeLists.txt",
        [[cmake_minimum_required(VERSION 3.22)
          project(toy NONE)
          add_custom_command(OUTPUT built DEPENDS source.sh
            COMMAND sh ../../source.sh COMMAND echo once >> ../../builds COMMAND touch built)
          add_custom_target(moe_lua ALL DEPENDS built)
          add_custom_target(moe_mpi)]]
      )
      put("source.sh", "echo chatter")
      script [[print "ran"]]
    end)

    local function builds() return select(2, ends_with(0, "cat 'a project/builds'"):gsub("once", "")) end

    it("builds quietly, and again only what is stale", function()
      local output = ends_with(0, TOY .. "script.lua")
      has("run: building", output)
      assert.is_nil(output:find("chatter"))
      assert.equal("ran\n", ends_with(0, TOY .. "--device cpu script.lua"))
      assert.equal(1, builds())
      ends_with(0, "touch -d '+1 minute' 'a project/source.sh' && " .. TOY .. "script.lua")
      assert.equal(2, builds())
    end)

    it("shows a failed build, and does not run the script", function()
      put("source.sh", "echo a syntax error; exit 1")
      local output = ends_with(1, TOY .. "script.lua")
      has("a syntax error", output)
      assert.is_nil(output:find("ran\n"))
    end)

    it("builds once for two runs at once", function()
      put("source.sh", "sleep 0.5")
      assert.equal(
        "ran\nran\n",
        ends_with(0, ("{ %s script.lua & %s script.lua; wait; } 2>/dev/null"):format(TOY, TOY))
      )
      assert.equal(1, builds())
    end)

    it("builds again after the project has moved", function()
      ends_with(0, TOY .. "script.lua && mv 'a project' moved")
      has("ran\n", ends_with(0, TOY:gsub("a project", "moved") .. "script.lua"))
    end)

    it("builds in a folder of almost any name, and says why not in the others", function()
      local name = quote("l'été, $(exit 1) & `x` 100%")
      has("ran\n", ends_with(0, ("mv 'a project' %s && env -u MOE_BUILD_ROOT %s/run script.lua"):format(name, name)))
      has('has a " in its path', ends_with(1, ([[mv %s 'a "b"' && 'a "b"/run' script.lua]]):format(name)))
    end)

    it("has a doctor that names the headers which the CUDA back end was built without", function()
      ends_with(0, "cd 'a project' && mkdir -p build/cuda lua/moe && touch lua/moe/command.lua")
      put("build/cuda/CMakeCache.txt", "MOE_CUTLASS_INCLUDE:PATH=\nMOE_CUDNN_FRONTEND_INCLUDE:PATH=/somewhere\n")
      local output = ends_with(0, TOY .. "--device cpu doctor")
      has("the CUDA back end was built without CUTLASS's headers", output)
      assert.is_nil(output:find("cuDNN"))
    end)

    it("counts each test once, in whichever share", function()
      put("spec/toy_spec.lua", [[for i = 1, 40 do it("test " .. i, function() assert(i ~= 7) end) end pending "later"]])
      assert.matches("\n39 passed, 1 failed, 1 skipped\n$", ends_with(1, TOY .. "spec"))
    end)

    it("runs each of a test's cleanups, the last first", function()
      put("spec/toy_spec.lua", [[it("tidy", function() for i = 1, 3 do finally(function() io.write(i) end) end end)]])
      has("321", ends_with(0, TOY .. "spec spec"))
    end)

    it("takes a helper of the caller's", function()
      put("helper.lua", [[print "helped"]])
      put("spec/toy_spec.lua", [[it("passes", function() end)]])
      has("helped\n", ends_with(0, TOY .. "spec --helper helper.lua"))
    end)

    it("can pick a failure out of a long log", function()
      put("spec/toy_spec.lua", [[it("wrong", function() assert(false, "a reason") end)]])
      ends_with(1, TOY .. "spec >log; status=$?; seq 1000 >>log; exit $status")
      local function shown() return ends_with(0, [[bash -c ". 'a project/tools/lib/tally.sh'; show_failures log"]]) end
      assert.matches("^Failure %-> [^\n]*\nwrong\n[^\n]*a reason\n", shown())
      ends_with(0, "seq 1000 >log")
      assert.matches("\n1000\n$", shown())
    end)

    it("counts a crash as a failure", function()
      put("spec/toy_spec.lua", [[os.execute "kill -KILL $PPID"]])
      assert.matches("\n0 passed, [1-9] failed\n$", ends_with(1, TOY .. "spec"))
    end)

    it("shares out chosen tests, and says how far a share came before it crashed", function()
      put(
        "spec/toy_spec.lua",
        [[for i = 1, 40 do it(("test %d #%s"):format(i, i > 10 and "late" or "early"), function()
        assert(i <= 10) end) end]]
      )
      assert.matches("\n10 passed, 0 failed\n$", ends_with(0, TOY .. "spec --parallel --tags early"))
      put(
        "spec/toy_spec.lua",
        [[describe("first", function() it("same", function() assert(false, "a reason") end) end)
        describe("second", function() it("same", function() os.execute "kill -KILL $PPID" end) end)]]
      )
      local output = ends_with(1, TOY .. "spec --parallel spec")
      assert.matches("failed: first same\n[^\n]*a reason\nthis share stopped in: second same\n", output)
    end)

    describe("with no ninja", function()
      -- A PATH of links to all the programs but ninja and those that could install it.
      before_each(
        function()
          ends_with(
            0,
            [[mkdir bin && IFS=: && for folder in $PATH; do ln -s "$folder"/* bin 2>/dev/null; done
            mv bin/ninja . && rm -f bin/apt-get bin/sudo]]
          )
        end
      )

      it("installs it, and says so", function()
        write_file(folder .. "/bin/sudo", '#!/bin/sh\nexec "$@"')
        write_file(folder .. "/bin/apt-get", '#!/bin/sh\necho "$@" >>calls; case "$*" in *install*) mv ninja bin; esac')
        local output = ends_with(0, "chmod +x bin/apt-get bin/sudo && PATH=$PWD/bin " .. TOY .. "script.lua")
        assert.matches("^run: installing ninja%-build\n.*ran\n$", output)
        assert.matches("^[^\n]*update\n[^\n]*install %-%-yes ninja%-build\n$", ends_with(0, "cat calls"))
      end)

      it("asks for luajit2, unless the machine has part of luajit or apt has no luajit2", function()
        local function installed(status, candidate)
          local code = [[
            source tools/lib/packages.sh
            is_installed() { false; }; has_program() { true; }; say() { :; }; apt_get() { echo "$*"; }
            dpkg-query() { echo %s; }; apt-cache() { echo "  Candidate: %s"; }
            install_packages gcc luajit libluajit-5.1-dev]]
          return support.shell("bash -c " .. support.quote(code:format(status, candidate))):match("%-%-yes (.*)\n")
        end
        assert.equal("gcc luajit2 libluajit2-5.1-dev", installed("not-installed", "2.1"))
        assert.equal("gcc luajit libluajit-5.1-dev", installed("installed", "2.1"))
        assert.equal("gcc luajit libluajit-5.1-dev", installed("not-installed", "(none)"))
      end)

      it("names it where there is no apt", function()
        local output = ends_with(1, "PATH=$PWD/bin " .. TOY .. "script.lua")
        assert.equal("run: please install what Debian and Ubuntu call: ninja-build\n", output)
      end)
    end)
  end)
end)
