# Builds what a device needs, and sets the variables through which Lua finds it.

# The same sign that the runtime goes by.
has_gpu_driver() { luajit -e 'require("ffi").load("libcuda.so.1")' 2>/dev/null; }

# prepend VARIABLE FOLDER, for a list that is joined by colons.
prepend() { export "$1=$2${!1:+:${!1}}"; }

# use_runtime [PACKAGE...]. MOE_SANITIZED is inherited, so a ./run that a sanitized test starts is sanitized too.
use_runtime() {
  need "${RUNTIME_PACKAGES[@]}" "$@"
  if [[ ${MOE_SANITIZED:-} == 1 ]]; then
    in_bundle && die "a bundle has no sanitized build"
    export MOE_BUILD=$builds/sanitize MOE_PLAIN_LUAJIT=${MOE_PLAIN_LUAJIT:-$(command -v luajit)}
    build "$MOE_BUILD" moe_lua MOE_SANITIZE:BOOL=ON
    prepend PATH "$root/tools/sanitized"
  else
    export MOE_BUILD=$builds/release
    build "$MOE_BUILD" moe_lua
  fi
  if in_bundle; then use_bundled_lua && use_bundled_libraries; fi
  export LUA_PATH="$root/lua/?.lua;$root/lua/?/init.lua;${LUA_PATH:-;}" LUA_CPATH="$MOE_BUILD/?.so;${LUA_CPATH:-;}"
}

# Leaves out Lua's default paths: a host's own modules may be for another version.
use_bundled_lua() {
  prepend PATH "$root/vendor/bin"
  LUA_PATH="./?.lua;./?/init.lua;$root/vendor/lua/?.lua;$root/vendor/lua/?/init.lua"
  LUA_CPATH="$root/vendor/lua/?.so"
}

# Each has a folder of its own name, so that only those that the host lacks are put before the host's own.
use_bundled_libraries() {
  local missing
  mapfile -t missing < <(luajit - "$root"/vendor/lib/* <<<'for _, folder in ipairs(arg) do
    if not pcall(require("ffi").load, folder:match("[^/]*$")) then print(folder) end
  end')
  append_library_folders "${missing[@]}"
}

# build_for_tests TARGET
build_for_tests() {
  need g++
  build "$MOE_BUILD" "$1" MOE_SPECS:BOOL=ON
}

use_emulator() {
  [[ $HOSTTYPE == x86_64 ]] || die "the CUDA emulator needs an x86-64 processor"
  build_for_tests moe_cuda_emulated
  prepend MOE_BACKEND_PATH "$MOE_BUILD/spec/emulated"
}

# The nvcc on PATH may be a script that starts the real one, so the loader is asked which program ran. nvcc would say
# it too, but only where there is a C compiler.
cuda_toolkit() {
  local nvcc real=
  if nvcc=$(find_nvcc); then
    real=$(LD_DEBUG=files "$nvcc" --version 2>&1 | sed -n 's|.*transferring control: \(.*/nvcc\)$|\1|p' | tail -n 1) || true
  fi
  real=$(readlink -m "${real:-${CUDA_HOME:-/usr/local/cuda}/bin/nvcc}")
  echo "${real%/*/*}"
}

# append_library_folders FOLDER...: those that exist. MOE_HOST_LIBRARY_PATH keeps the path as it was, for PyTorch.
append_library_folders() {
  local folder
  export MOE_HOST_LIBRARY_PATH=${MOE_HOST_LIBRARY_PATH-${LD_LIBRARY_PATH:-}}
  for folder; do
    [[ -d $folder && :${LD_LIBRARY_PATH:-}: != *:"$folder":* ]] || continue
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
  done
}

# The folders of libraries in NVIDIA's Python wheels, which come with PyTorch.
wheel_library_folders() {
  "${MOE_BENCH_PYTHON:-python3}" -c 'import glob, sys
for entry in filter(None, sys.path):
    for folder in sorted(glob.glob(glob.escape(entry) + "/nvidia/*/lib")):
        print(folder)' 2>/dev/null || true
}

# The back end knows where NVIDIA's libraries were on the machine that built it, which is no help in a bundle.
use_host_toolkit() {
  local toolkit wheels
  toolkit=$(cuda_toolkit)
  mapfile -t wheels < <(wheel_library_folders)
  append_library_folders "$toolkit"/{lib64,lib,"targets/$HOSTTYPE-linux/lib"} "${wheels[@]}"
}

use_cuda() {
  build_cuda
  if in_bundle; then use_host_toolkit; fi
  prepend MOE_BACKEND_PATH "$builds/cuda/moe"
}

# use_device NAME, after use_runtime. With no name the runtime chooses, and finds a GPU only if its back end is built.
use_device() {
  case $1 in
    cuda-emulated) use_emulator ;;
    # A test that takes the emulator for a GPU asks for one.
    cuda*) if [[ ${CUDA_EMU_AS_GPU:-} == 1 ]]; then use_emulator; else use_cuda; fi ;;
    "")
      if ! has_gpu_driver; then
        return
      elif in_bundle || find_nvcc >/dev/null; then
        use_cuda
      else
        say "there is a GPU driver but no CUDA toolkit, so this runs on the CPU"
      fi
      ;;
  esac
  export MOE_DEVICE=${1%-emulated}
}
