# ./run lint [CHECK...]

readonly CHECKS=(clang-format stylua luacheck lua-language-server shellcheck flake8 clang-tidy)
readonly CONDA_PACKAGES=(stylua=2.5.2 lua-language-server=3.17.1)

# each_file PATTERN... -- [XARGS OPTION...] COMMAND...: over the files in git or on their way there.
each_file() {
  local patterns=() file
  while [[ $1 != -- ]]; do
    patterns+=("$1")
    shift
  done
  git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}" | while read -r -d '' file; do
    if [[ -f $file ]]; then printf '%s\0' "$file"; fi
  done | xargs -0 --no-run-if-empty "${@:2}"
}

# Debian has neither of these. The folder is named after the pins, so that a new pin is a new install.
need_conda_packages() {
  local pins=${CONDA_PACKAGES[*]}
  local prefix=$builds/lint/${pins//[ =]/-}
  if [[ ! -f $prefix/complete ]]; then
    has_program micromamba ||
      die "lint gets $pins from conda-forge, and needs micromamba on PATH for that: see https://mamba.readthedocs.io"
    say "installing $pins into ${prefix#"$root"/}"
    rm -rf "$prefix"
    quietly micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "${CONDA_PACKAGES[@]}" || die "micromamba could not install $pins"
    touch "$prefix/complete"
  fi
  prepend PATH "$prefix/bin"
  prepend PATH "$prefix/libexec/lua-language-server/bin" # Its wrapper in bin/ fails in a path with spaces.
}

# For clang-tidy, which rejects GCC's flags for scheduling and for linking. Building build.ninja finds new source files.
list_compile_commands() {
  need "${RUNTIME_PACKAGES[@]}" g++ libopenmpi-dev
  build "$builds/lint/tree" build.ninja MOE_SPECS:BOOL=ON MOE_MPI:BOOL=ON
  sed -E 's/ -f(sched|no-fat-lto)[a-z0-9-]*//g' "$builds/lint/tree/compile_commands.json" >"$builds/lint/compile_commands.json"
}

prepare() {
  case $1 in
    stylua | lua-language-server) need_conda_packages ;;
    luacheck) need lua-check ;;
    clang-tidy) need clang-tidy && list_compile_commands ;;
    *) need "$1" ;;
  esac
}

check_clang-format() { each_file '*.[ch]' '*.cpp' '*.cu' '*.cuh' -- clang-format --dry-run --Werror; }

check_stylua() { each_file '*.lua' .busted .luacheckrc -- stylua --check; }

check_luacheck() { each_file '*.lua' .busted .luacheckrc -- luacheck --quiet --no-color; }

# .luarc.json leaves the tests out.
check_lua-language-server() {
  lua-language-server --check "$root" --checklevel Warning --logpath "$builds/lint/log" |
    sed -E 's/\x1b\[[0-9;]*m//g; s/.*\r//' # Without its colours and its progress bar.
}

# Started from the entry points, it follows each `source` and so knows the variables that the parts share.
check_shellcheck() {
  each_file run .ci/run packaging/moe.in 'tools/find-*' tools/sanitized/luajit -- shellcheck --external-sources --check-sourced
}

check_flake8() { each_file '*.py' -- flake8 --max-line-length 120; }

# One file to a process: in a second file the analyzer no longer recognizes va_start.
check_clang-tidy() {
  each_file '*.c' -- -n 1 -P "$(nproc)" clang-tidy --quiet -p "$builds/lint" 2>&1 | sed '/ generated\.$/d'
}

command_lint() {
  local checks=("$@") check failed=0
  (($#)) || checks=("${CHECKS[@]}")
  for check in "${checks[@]}"; do
    check_choice check "$check" "${CHECKS[@]}"
  done
  cd "$root" || exit
  need git
  git rev-parse --is-inside-work-tree &>/dev/null || die "lint needs a git checkout"

  for check in "${checks[@]}"; do
    prepare "$check"
    say "$check"
    quietly "check_$check" || failed=$((failed + 1))
  done
  echo "lint: $((${#checks[@]} - failed)) passed, $failed failed"
  ((failed == 0))
}
