-- Runs the commands of docs/installing.md, each way on a system of its own: a mount namespace in which changes to
-- /usr, /etc and /var go to a scratch folder. What they install is then used with every copy of the sources hidden.
local lfs = require "lfs"
local manual = require "moe.cli.help.manual"
local support = require "spec.support"

local quote = support.quote

-- Takes the system's folder, the folder to work in, a script, and folders to hide.
local SYSTEM = [[
  set -e
  system=$1 folder=$2 script=$3
  shift 3
  for top in usr etc var; do
    mkdir -p "$system/$top" "$system/work/$top"
    mount -t overlay none -o "userxattr,lowerdir=/$top,upperdir=$system/$top,workdir=$system/work/$top" /$top
  done
  for hidden; do mount -t tmpfs none "$hidden"; done
  mkdir -p "$system/home" "$folder"
  cd "$folder"
  exec env -i HOME="$system/home" USER=root PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin MAKEFLAGS="-j$(nproc)" \
    bash -euo pipefail -c 'sudo() { "$@"; }; '"$script"
]]

local COMMANDS = {}
for _, block in ipairs(manual.blocks("docs/installing.md")) do
  COMMANDS[block.notes.install or false] = block.code
end

describe("luamoe", function()
  local scratch, checkout

  local function succeeds(command)
    local output, status = support.shell(command)
    assert(status == 0, output)
    return output
  end

  local function on(system, folder, script, ...)
    local words = { SYSTEM, "sh", scratch .. "/" .. system, folder, script, ... }
    for i, word in ipairs(words) do
      words[i] = quote(word)
    end
    return succeeds("unshare -rm sh -c " .. table.concat(words, " ") .. " </dev/null")
  end

  local function as_user(system, script)
    return on(system, ("%s/%s/my work"):format(scratch, system), script, checkout, lfs.currentdir())
  end

  setup(function()
    scratch = support.shell("mktemp -d"):match("[^\n]+")
    checkout = scratch .. "/luamoe"
    succeeds(([[checkout=%s && mkdir "$checkout" &&
      git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - |
        tar -xC "$checkout" &&
      cd "$checkout" && git init -q && git add . && git -c user.name=CI -c user.email= commit -qm sources
    ]]):format(quote(checkout)))
  end)

  teardown(function() support.shell("rm -rf " .. quote(scratch)) end)

  local function works(system, prelude)
    prelude = prelude or ""
    local output = as_user(system, prelude .. COMMANDS.use)
    assert(tonumber(output:match("\ntest accuracy ([%d.]+)%%\n")) > 50, output)
    assert.matches("\n  cpu +yes.*\n  mpi +yes.*\n  libedit +yes.*\n  libpng, libjpeg +yes", output)
    assert.matches("\n  libcurl, crypto +yes.*\n  Oniguruma +yes", output)
    local more = [[
      test -s runs/train/report.html
      echo '?Tensor:topk' | moe
      luajit -e 'local moe = require "moe" moe.data.write_png("a.png", moe.ones({ 1, 9, 9 }, { dtype = "uint8" }))'
      moe examples/predict.lua a.png
      echo 'local moe = require "moe" moe.parallel.init() moe.parallel.print("ranks", moe.parallel.sum(1))' >ranks.lua
      moe -n 2 ranks.lua]]
    assert.matches("largest values.*Example.*\na.png\t[^\t]+\t0.%d+\nranks\t2\n$", as_user(system, prelude .. more))
    local search = "cd %s/%s && grep -rlF -e %s -e %s usr home 2>/dev/null | grep -v 'rockspec$'"
    assert.equal("", (support.shell(search:format(scratch, system, quote(checkout), quote(lfs.currentdir())))))
    return output
  end

  it(
    "is not on a system where it has not been installed",
    function() as_user("bare", [[! command -v moe && ! luajit -l moe && test ! -e ]] .. checkout .. "/run") end
  )

  it("installs with CMake, with all that this machine can build, for Lua and for C", function()
    -- No kernel runs here, so nvcc need not optimize them, if it has a flag for that.
    local flags = support.shell("nvcc --help"):find("--Ofast-compile", 1, true) and "--Ofast-compile=max" or ""
    on("cmake", checkout, ("export CUDAFLAGS=%s\n%s"):format(flags, COMMANDS.cmake))
    local output = works("cmake")
    assert.is_nil(output:find("not built"), output)
    assert.matches("step 200  loss 0.0", as_user("cmake", COMMANDS.c), 1, true)

    on("prefix", checkout, COMMANDS.prefix)
    succeeds(("cd %s/prefix/home && mv luamoe 'moved here'"):format(scratch))
    works("prefix", [[PATH="$HOME/moved here/bin:$PATH"; eval "$(moe path)"; ]])
  end)

  it("installs as a Debian package, and goes again", function()
    on("deb", checkout, "export MOE_CUDA=OFF\n" .. COMMANDS.deb)
    assert.matches("module +/usr/share/lua/5.1/moe\n.*\n  cuda +no +not built", works("deb"))
    as_user("deb", [[dpkg --remove luamoe; ! command -v moe && test ! -e /usr/share/lua/5.1/moe]])
  end)

  it("installs with LuaRocks from the checkout", function()
    on("rock", checkout, "export MOE_CUDA=OFF\n" .. COMMANDS.rock)
    works("rock")
  end)

  it("installs with LuaRocks from a git URL", function()
    on("git", scratch .. "/git/anywhere", ("export MOE_CUDA=OFF url=file://%s\n%s"):format(checkout, COMMANDS.git))
    works("git")
  end)
end)
