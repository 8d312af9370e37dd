# ./run bundle [FOLDER]

readonly BUNDLE_LIMIT_MIB=50
readonly BUNDLED_SOURCES=(run tools lua types spec examples bench docs README.md LICENSE .busted)
readonly BUNDLED_TRAIN_IMAGES=12800 BUNDLED_TEST_IMAGES=2000

# Each Lua library by the name that `require` takes, and the package that has its licence.
declare -rA BUNDLED_LIBRARIES=(
  [argparse]=lua-argparse [dkjson]=lua-dkjson [lfs]=lua-filesystem
  [busted]=lua-busted [cliargs]=lua-cliargs [luassert]=lua-luassert [mediator]=lua-mediator
  [pl]=lua-penlight [say]=lua-say [system]=lua-system [term]=lua-term
)

# The modules whose system libraries travel too. Downloads need the host's own libcurl, with its certificates.
readonly SELF_CONTAINED_MODULES=(core codecs unicode editline)
readonly NOT_VENDORED='^lib(c|m|z|gcc_s|stdc\+\+|moe)\.so' # Every host has these, or the bundle's build does.

# copy_from FOLDER TO PATH...: those of the paths that exist, with links followed.
copy_from() (
  local to=$2 path
  mkdir -p "$to"
  cd "$1" || exit
  for path in "${@:3}"; do
    if [[ -e $path ]]; then cp -RL --parents "$path" "$to"; fi
  done
)

# copy_binaries TREE TO: its libraries and programs, in their places.
copy_binaries() {
  local binaries
  mapfile -d '' binaries < <(find "$1" -name CMakeFiles -prune -o -type f -executable -printf '%P\0')
  copy_from "$1" "$2" "${binaries[@]}"
  (cd "$2" && strip --strip-unneeded -- "${binaries[@]}")
}

# A library's files may be spread over Lua's and C's search paths. The last folder is copied first, so the first wins.
copy_lua_libraries() {
  local to=$1 folder name
  luajit -e 'for folder in (package.path .. ";" .. package.cpath):gmatch("([^;?]+)/%?") do print(folder) end' |
    tac | while read -r folder; do
    [[ $folder == /* && -d $folder ]] || continue
    for name in "${!BUNDLED_LIBRARIES[@]}"; do
      copy_from "$folder" "$to" "$name" "$name.lua" "$name.so"
    done
  done
}

# copy_licence PACKAGE TO
copy_licence() {
  if [[ -f /usr/share/doc/$1/copyright ]]; then install -D -m 644 "/usr/share/doc/$1/copyright" "$2/$1"; fi
}

copy_licences() {
  local package
  for package in luajit dataset-fashion-mnist "${BUNDLED_LIBRARIES[@]}"; do copy_licence "$package" "$1"; done
}

# copy_system_libraries VENDOR_FOLDER. Another release may lack them, or have them under another number.
copy_system_libraries() {
  local module name path package
  for module in "${SELF_CONTAINED_MODULES[@]}"; do ldd "$builds/release/moe/$module.so"; done |
    awk '$2 == "=>" { print $1, $3 }' | sort -u | while read -r name path; do
    [[ ! $name =~ $NOT_VENDORED ]] || continue
    install -D "$path" "$1/lib/$name/$name"
    if package=$(dpkg-query --search "*/$name" 2>/dev/null | head -n 1); then
      copy_licence "${package%%:*}" "$1/licences"
    else
      say "no package is known to have $name, so its licence is not in the bundle"
    fi
  done
}

# This file also tells ./run to install and build nothing.
describe_bundle() {
  cat <<END
luamoe for an offline GPU host. Start with ./run gpu-check; docs/commands.md has the rest.
revision: $(revision)
system: $HOSTTYPE, $(getconf GNU_LIBC_VERSION) or later
CUDA: $("$(find_nvcc)" --version | grep -o 'release [0-9.]*')
END
  missing_gpu_headers
}

fill_bundle() {
  local to=$1
  copy_from "$root" "$to" "${BUNDLED_SOURCES[@]}"
  copy_binaries "$builds/release" "$to/build/release"
  copy_binaries "$builds/cuda" "$to/build/cuda"
  install -D "$(command -v luajit)" "$to/vendor/bin/luajit"
  copy_lua_libraries "$to/vendor/lua"
  copy_system_libraries "$to/vendor"
  copy_licences "$to/vendor/licences"
  first_images "$FASHION_MNIST" "$to/vendor/fashion-mnist" "$BUNDLED_TRAIN_IMAGES" "$BUNDLED_TEST_IMAGES"
  describe_bundle >"$to/BUNDLE"
}

command_bundle() {
  local folder=${1:-$builds/bundle} mebibytes
  [[ $# -le 1 && $folder != -* ]] || misuse "bundle takes one folder, and no options"
  in_bundle && die "this is a bundle already; copy its folder"
  [[ ! -e $folder || -f $folder/BUNDLE || (-d $folder && -z $(ls -A "$folder")) ]] ||
    die "$folder is neither empty nor an earlier bundle, so it is left alone"

  unset MOE_SANITIZED
  build_cuda
  use_runtime lua-busted dataset-fashion-mnist
  build_for_tests all
  make_scratch_folder
  fill_bundle "$scratch/bundle"

  mebibytes=$(du -s --apparent-size --block-size=1M "$scratch/bundle" | cut -f 1)
  ((mebibytes < BUNDLE_LIMIT_MIB)) || die "the bundle has $mebibytes MiB, but must stay under $BUNDLE_LIMIT_MIB"
  mkdir -p "$folder"
  find "$folder/" -mindepth 1 -delete
  cp -R "$scratch/bundle/." "$folder"
  say_missing_gpu_headers
  say "wrote $folder ($mebibytes MiB)"
}
