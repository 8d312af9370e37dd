# Keeps the CMake trees up to date. There are three, so that no command waits for a compiler it does not need:
#   release    the runtime and, once asked for, what the tests use
#   sanitize   the same under AddressSanitizer and UBSan
#   cuda       the CUDA back end alone

in_bundle() { [[ -f $root/BUNDLE ]]; }

revision() { git -C "$root" describe --always --dirty 2>/dev/null || echo unknown; }

builds=$root/build
in_bundle || builds=${MOE_BUILD_ROOT:-$builds}
if [[ $builds != /* ]]; then
  builds=$PWD/$builds
  export MOE_BUILD_ROOT=$builds # A child may run in another folder.
fi

readonly RUNTIME_PACKAGES=(gcc cmake ninja-build pkg-config zlib1g-dev luajit libluajit-5.1-dev
  libdlpack-dev libjson-c-dev libcsv-dev libuchardet-dev libutf8proc-dev libarchive-dev
  libedit-dev libjpeg-dev libpng-dev libexif-dev libcurl4-openssl-dev libssl-dev libonig-dev liblapack3
  lua-argparse lua-dkjson lua-filesystem)

# check_folder NAME PATH. CMake cannot build under these characters, or a search path would take them for its own.
check_folder() {
  local refused='[]["\;:?]'
  [[ ! $2 =~ $refused ]] || die "$1, $2, has a ${BASH_REMATCH[0]} in its path, which CMake or Lua cannot take; rename it"
}

# has_settings TREE NAME:TYPE=VALUE...
has_settings() {
  local cache=$1/CMakeCache.txt
  shift
  [[ -f $cache && $(grep -cxF "${@/#/-e}" "$cache") == "$#" ]]
}

# configure TREE [NAME:TYPE=VALUE...]. A setting that is not named keeps its value.
configure() {
  local tree=$1 settings=(MOE_DETECT:BOOL=OFF "MOE_WERROR:BOOL=${MOE_WERROR:-OFF}" "${@:2}")
  # CMake refuses the cache of a checkout that has moved.
  has_settings "$tree" "CMAKE_HOME_DIRECTORY:INTERNAL=$root" || rm -f "$tree/CMakeCache.txt"
  [[ -f $tree/build.ninja ]] && has_settings "$tree" "${settings[@]}" && return

  say "configuring ${tree#"$root"/}"
  quietly cmake -G Ninja -S "$root" -B "$tree" "${settings[@]/#/-D}" && return
  rm -f "$tree/CMakeCache.txt"
  die "CMake could not configure $tree"
}

# compile TREE TARGET. Step 0 only looks for new source files, so any later step means that something was stale.
compile() {
  local tree=$1 target=$2 name=${1#"$root"/}
  NINJA_STATUS='[%f/%t] ' ninja -C "$tree" "$target" </dev/null 2>&1 | tee "$tree/build.log" | {
    while read -r line; do
      [[ $line =~ ^\[[1-9] ]] && say "building $target in $name" && break
    done
    cat >/dev/null
  } && return
  grep -v '^\[[0-9]*/[0-9]*\] ' "$tree/build.log" >&2
  die "the build in $name failed"
}

# build TREE TARGET [NAME:TYPE=VALUE...]
build() {
  local tree=$1 target=$2
  in_bundle && return
  mkdir -p "$tree"
  {
    # Every run holds the lock for a moment, to see that nothing is stale. That is not worth a message.
    flock --wait 5 9 || { say "waiting for another build in ${tree#"$root"/}" && flock 9; }
    configure "$tree" "${@:3}"
    compile "$tree" "$target"
  } 9>"$tree/lock"
}

find_nvcc() {
  local candidate
  for candidate in "${CUDACXX:-}" nvcc "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; do
    command -v "$candidate" && return
  done
  return 1
}

# A line for each optional package that the CUDA back end was built without. It needs no GPU, as the fast paths do.
missing_gpu_headers() {
  if in_bundle; then
    grep '^built without' "$root/BUNDLE" || true
    return
  fi
  if has_settings "$builds/cuda" MOE_CUTLASS_INCLUDE:PATH=; then echo "built without CUTLASS's headers"; fi
  if has_settings "$builds/cuda" MOE_CUDNN_FRONTEND_INCLUDE:PATH=; then echo "built without cuDNN's front end"; fi
}

say_missing_gpu_headers() {
  local line
  missing_gpu_headers | while read -r line; do say "the CUDA back end was $line; see docs/installing.md"; done
}

build_cuda() {
  local nvcc
  in_bundle && return
  nvcc=$(find_nvcc) || die "the CUDA back end needs the CUDA toolkit, but nvcc is not on PATH or under CUDA_HOME"
  need "${RUNTIME_PACKAGES[@]}" g++
  CUDACXX=$nvcc build "$builds/cuda" moe_cuda MOE_CUDA:BOOL=ON \
    "MOE_CUTLASS_INCLUDE:PATH=$(cutlass_headers)" "MOE_CUDNN_FRONTEND_INCLUDE:PATH=$(cudnn_frontend_headers)"
}
