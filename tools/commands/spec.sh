# ./run spec [--sanitize] [--parallel] [BUSTED ARGS]

readonly MAX_SHARES=4

# Without a device, the tests cover the CPU and the emulator. Either way tests that name no device use the CPU.
use_devices_under_test() {
  in_bundle || use_mpi
  build_for_tests all
  if [[ $device ]]; then
    use_device "$device"
    export MOE_TEST_DEVICES=$MOE_DEVICE
  else
    prepend MOE_BACKEND_PATH "$MOE_BUILD/spec/emulated"
  fi
  prepend MOE_BACKEND_PATH "$MOE_BUILD/spec"
  export MOE_DEVICE=cpu MOE_POISON=${MOE_POISON:-1}
}

# busted reports at its end, so for a share that has crashed or been stopped, its progress log tells what is known.
show_share() {
  grep -avE "$CLOSING_LINE" "$scratch/$1" || true
  if [[ -s $scratch/$1.progress ]] && ! grep -qaE "$CLOSING_LINE" "$scratch/$1"; then
    echo
    grep -av '^started: ' "$scratch/$1.progress" || true
    grep -a '^started: ' "$scratch/$1.progress" | tail -n 1 | sed 's/^started:/this share stopped in:/'
  fi
}

# run_in_shares [BUSTED ARGS]
run_in_shares() {
  local count index status processes=()
  count=$(nproc)
  ((count <= MAX_SHARES)) || count=$MAX_SHARES
  say "running the tests in $count shares"
  make_scratch_folder
  for ((index = 0; index < count; index++)); do
    luajit tools/spec/busted.lua "$index" "$count" "$scratch/$index.progress" "$@" </dev/null &>"$scratch/$index" &
    processes+=($!)
  done
  trap 'for index in "${!processes[@]}"; do show_share "$index"; done; exit 143' TERM
  for index in "${!processes[@]}"; do
    status=0
    wait "${processes[index]}" || status=$?
    unset 'processes[index]'
    show_share "$index"
    tally "$scratch/$index" "$status"
  done
  close_tally
}

command_spec() {
  local parallel=
  while [[ ${1:-} == --sanitize || ${1:-} == --parallel ]]; do
    if [[ $1 == --sanitize ]]; then export MOE_SANITIZED=1; else parallel=1; fi
    shift
  done
  use_runtime g++ lua-busted bzip2 xz-utils zstd iproute2
  use_devices_under_test
  cd "$root" || exit
  # Arguments may choose too few tests to share out, or ask for a listing.
  if (($#)) && [[ ! $parallel ]]; then exec luajit tools/spec/busted.lua 0 1 - "$@"; fi
  run_in_shares "$@"
}
