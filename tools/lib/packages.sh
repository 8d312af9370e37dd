# What the commands need of the system, by the names of Debian's and Ubuntu's packages.

readonly FASHION_MNIST=/usr/share/datasets/fashion-mnist
readonly FORTUNES=/usr/share/games/fortunes

has_program() { command -v "$1" >/dev/null; }

has_header() { [[ -f /usr/include/$1 ]] || "${CC:-cc}" -E -include "$1" -x c /dev/null &>/dev/null; }

has_lua_module() { luajit -e "require '$1'" 2>/dev/null; }

# Looks for the thing itself and not for its package, so that any way of installing it will do.
is_installed() {
  case $1 in
    gcc) has_program "${CC:-cc}" ;;
    g++) has_program "${CXX:-c++}" ;;
    ninja-build) has_program ninja ;;
    zlib1g-dev) pkg-config --exists zlib 2>/dev/null ;;
    libluajit-5.1-dev) pkg-config --exists luajit 2>/dev/null ;;
    libedit-dev | libexif-dev | libjpeg-dev | libpng-dev | libutf8proc-dev) pkg-config --exists "${1%-dev}" 2>/dev/null ;;
    libcurl4-openssl-dev) pkg-config --exists libcurl 2>/dev/null ;;
    libssl-dev) pkg-config --exists libcrypto 2>/dev/null ;;
    libjson-c-dev) pkg-config --exists json-c 2>/dev/null ;;
    libuchardet-dev) pkg-config --exists uchardet 2>/dev/null ;;
    liblapack3) luajit -e 'require("ffi").load "liblapack.so.3"' 2>/dev/null ;;
    libarchive-dev) has_header archive.h ;;
    libcsv-dev) has_header csv.h ;;
    libonig-dev) pkg-config --exists oniguruma 2>/dev/null ;;
    libdlpack-dev) has_header dlpack/dlpack.h ;;
    libclang-rt-dev) [[ -f $(clang -print-file-name="libclang_rt.fuzzer-$HOSTTYPE.a" 2>/dev/null) ]] ;;
    xz-utils) has_program xz ;;
    iproute2) has_program ip ;;
    gcc-aarch64-linux-gnu) has_program aarch64-linux-gnu-gcc ;;
    libc6-dev-arm64-cross) [[ -f /usr/aarch64-linux-gnu/include/stdio.h ]] ;;
    qemu-user) has_program qemu-aarch64 ;;
    openmpi-bin) has_program mpirun ;;
    libopenmpi-dev) mpicc -E -include mpi.h -x c /dev/null &>/dev/null ;;
    lua-argparse | lua-dkjson) has_lua_module "${1#lua-}" ;;
    lua-filesystem) has_lua_module lfs ;;
    lua-busted) has_lua_module busted.core ;;
    lua-check) has_program luacheck ;;
    python3-venv) python3 -c 'import ensurepip, venv' 2>/dev/null ;;
    fortunes) [[ -f $FORTUNES/computers ]] ;; # The folder alone may be that of fortunes-min.
    dataset-fashion-mnist) [[ -d $FASHION_MNIST ]] ;;
    *) has_program "$1" ;;
  esac
}

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 "$@")
  ((EUID == 0)) || command=(sudo "${command[@]}")
  quietly "${command[@]}"
}

# Debian 12's luajit miscompiles `pairs` loops, and its luajit2 does not. The two conflict, down to their libraries and
# headers, so a machine that has part of luajit stays with it.
prefers_luajit2() {
  [[ $(dpkg-query --show --showformat '${db:Status-Status}' libluajit-5.1-common 2>/dev/null) != installed ]] &&
    [[ $(LC_ALL=C apt-cache policy luajit2 2>/dev/null) =~ Candidate:\ [0-9] ]]
}

# Installs those of the packages that are missing. If it cannot, it lists them and fails.
install_packages() {
  local package missing=()
  for package; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if has_program apt-get && { ((EUID == 0)) || has_program sudo; }; then
    say "installing ${missing[*]}"
    apt_get update || true # One unreachable source fails the update, and may not be the one we need.
    if prefers_luajit2; then missing=("${missing[@]/luajit/luajit2}"); fi
    apt_get install --yes "${missing[@]}" && return
  fi
  say "please install what Debian and Ubuntu call: ${missing[*]}"
  return 1
}

# A bundle brings all that it needs.
need() { in_bundle || install_packages "$@" || exit 1; }
