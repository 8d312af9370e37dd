-- The bundle on a bare host. It needs nvcc and a mount namespace, so it is not among the tests of ./run spec.
local support = require "spec.support"

local quote = support.quote

-- Hides what a GPU host may not have, this checkout and MPI included, and moves the CUDA toolkit to a new place.
-- Its nvcc is reached through a script, as on many hosts.
local BARE_HOST = [[
  set -e
  toolkit=$(root=$PWD bash -c 'source tools/lib/all.sh && cuda_toolkit')
  mount --bind "$toolkit" "$1/toolkit"
  printf '#!/bin/sh\nexec %s/toolkit/bin/nvcc "$@"\n' "$1" >"$1/bin/nvcc"
  chmod +x "$1/bin/nvcc"
  for program in luajit busted cmake ninja cc c++ pkg-config apt-get; do
    if path=$(command -v $program); then mount --bind /dev/null "$path"; fi
  done
  for library in /usr/lib/*/libjpeg.so.* /usr/lib/*/libutf8proc.so.* /usr/lib/*/libmpi.so.*; do
    if [ -f "$library" ]; then mount --bind /dev/null "$library"; fi
  done
  for folder in "$toolkit" "$PWD" /usr/share/datasets /usr/share/lua* /usr/lib/*/lua /usr/local/*/lua; do
    if [ -d "$folder" ]; then mount -t tmpfs none "$folder"; fi
  done
  cd "$1"
  exec env -i PATH="$1/bin:/usr/bin:/bin" OUT="$1/out" sh -c "$2"
]]

describe("a bundle, moved to a bare host", function()
  local host

  local function on_host(command)
    return support.shell(("unshare -rm sh -c %s sh %s %s"):format(quote(BARE_HOST), quote(host), quote(command)))
  end

  local function succeeds(output, status)
    assert(status == 0, output)
    return output
  end

  setup(function()
    host = support.shell("mktemp -d"):match("[^\n]+")
    succeeds(support.shell("./run bundle " .. quote(host .. "/made")))
    succeeds(support.shell(("cd %s && mv made 'lua moe' && mkdir toolkit bin"):format(quote(host))))
  end)

  teardown(function() support.shell("rm -rf " .. quote(host)) end)

  it("has none of the system's Lua, data or build tools to lean on", function()
    for _, command in ipairs { "luajit -v", "cmake --version", "cc --version", "ls /usr/share/lua/*" } do
      assert.are_not.equal(0, select(2, on_host(command)), command)
    end
  end)

  it("is under 50 MiB, and links to nothing", function()
    assert.is_true(tonumber(support.shell("du -sm " .. quote(host .. "/lua moe")):match("%d+")) < 50)
    assert.equal("", (support.shell(("find %s -type l"):format(quote(host)))))
  end)

  it("runs the tests", function()
    local output = succeeds(on_host("'lua moe/run' --device cpu spec spec/ops"))
    assert.matches("\n[1-9]%d* passed, 0 failed\n$", output)
  end)

  it("trains on its own images", function()
    local output = succeeds(on_host("cd 'lua moe' && ./run examples/train.lua --steps 60 --data vendor/fashion-mnist"))
    assert(tonumber(output:match("test accuracy ([%d.]+)%%\n$")) > 50, output)
  end)

  it("carries the libraries that the host lacks, with their licences, and uses the host's others", function()
    local script = [[require "moe.codecs" require "moe.unicode" os.execute("cat /proc/$PPID/maps")]]
    support.write_file(host .. "/modules.lua", script)
    local libraries = succeeds(on_host("'lua moe/run' --device cpu modules.lua"))
    assert.matches("/vendor/lib/[^\n]*libjpeg%.so", libraries)
    assert.matches("/vendor/lib/[^\n]*libutf8proc%.so", libraries)
    assert.matches(" /usr/lib/[^\n]*libpng16%.so", libraries)
    local licences = "libjpeg* libutf8proc* libpng* libonig* libjson-c* libcsv* libuchardet* libexif* libedit*"
    succeeds(on_host("cd 'lua moe/vendor/licences' && ls " .. licences))
  end)

  it("finds NVIDIA's libraries in Python's wheels, where the toolkit has none", function()
    local WHEELS = { cublas = "cu13", cublasLt = "cu13", nvrtc = "cu13", nccl = "nccl", cudnn = "cudnn" }
    local commands = { "set -e" }
    for name, wheel in pairs(WHEELS) do
      local folder = ("site/nvidia/%s/lib"):format(wheel)
      local move = [[mkdir -p %s; for file in toolkit/lib64/lib%s.so.*; do
        to=%s/${file##*/}; touch $to; mount --bind $file $to; done]]
      commands[#commands + 1] = move:format(folder, name, folder)
    end
    support.write_file(
      host .. "/wheels.lua",
      [[require("moe").device_count("cuda")
        assert(require("moe.core").has_transport("nccl"))
        loaded = { require("ffi").load("libcudnn.so.9"), require("ffi").load("libnvrtc.so.13") }
        os.execute("cat /proc/$PPID/maps")]]
    )
    commands[#commands + 1] =
      "for folder in toolkit/lib64 toolkit/lib; do [ ! -d $folder ] || mount -t tmpfs none $folder; done"
    commands[#commands + 1] = "PYTHONPATH=$PWD/site 'lua moe/run' --device cuda wheels.lua"
    local libraries = succeeds(on_host(table.concat(commands, "\n")))
    for name, wheel in pairs(WHEELS) do
      assert.matches(("/site/nvidia/%s/lib/lib%s%%.so"):format(wheel, name), libraries)
    end
  end)

  it("loads the CUDA back end with the cuBLAS of the host's toolkit", function()
    support.write_file(host .. "/load.lua", [[require("moe").device_count("cuda") os.execute("cat /proc/$PPID/maps")]])
    local libraries = succeeds(on_host("'lua moe/run' --device cuda load.lua"))
    assert.matches(host .. "/lua moe/build/cuda/moe/libmoe_cuda.so", libraries, 1, true)
    assert.matches("/toolkit/[^\n]*libcublas%.so", libraries)
  end)

  it("rehearses gpu-check, into $OUT", function()
    succeeds(on_host("'lua moe/run' --device cuda-emulated gpu-check paths nccl train"))
    local report = support.read_file(host .. "/out/emulated-rehearsal.txt")
    assert.matches("test accuracy", report)
    assert.matches("gpu%-check: 3 passed, 0 failed\n$", report)
  end)
end)
