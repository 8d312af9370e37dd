# ./run gpu-check [--out FOLDER] [PART...]
# With --device cuda-emulated it is a rehearsal: the same steps, cut down to what the emulator can do in minutes.

readonly DEFAULT_PARTS=(overview tests memcheck racecheck train)
readonly PARTS=("${DEFAULT_PARTS[@]}" paths nccl bench comparisons)

# The overview is these parts, each with the percentage of one part's time by which it must end. So each has a share
# that no hang before it can take, and whatever those before it have left.
readonly OVERVIEW=(paths:12 nccl:18 bench:82 comparisons:100)

# racecheck watches only kernels in an unnamed namespace, since NVIDIA's have hazards that are no bugs. CI checks that
# all of ours have this in their mangled names.
readonly OUR_KERNELS=_GLOBAL__N_

is_rehearsal() { [[ $device == cuda-emulated ]]; }

# Stops a command, with all that it started, after `seconds`. In its own process group it hears no Ctrl-C.
limited() {
  timeout --kill-after 5 "$seconds" "$@" &
  trap 'kill $!; exit 130' INT TERM
  wait $!
}

# For a program that shares out its own time, and should have some left to report in.
most_of_the_time() { awk "BEGIN { print 0.95 * $seconds }"; }

# limited_specs [BUSTED ARGS]: those tagged #cuda, under the command in `wrapper`.
limited_specs() {
  local too_large=()
  if is_rehearsal; then too_large=(--filter-out 'wide tokens'); fi
  limited "${wrapper[@]}" "$root/run" --device "$device" spec --parallel --tags cuda "${too_large[@]}" "$@"
}

part_paths() {
  MOE_FAST_PATHS=all=off "$root/run" --device "$device" --version
  limited "$root/run" --device "$device" "$root/bench/gpu/self_checks.lua" "$(most_of_the_time)"
}

part_nccl() { limited "$root/run" --device "$device" spec spec/distributed/parallel_spec.lua --tags nccl; }

part_comparisons() { limited_specs spec/backends/cuda spec/tensor/attention_spec.lua; }

part_tests() { limited_specs; }

# under_sanitizer TOOL [BUSTED ARGS]: the comparisons with the reference, which reach every kernel.
under_sanitizer() {
  local wrapper=(compute-sanitizer --tool "$1" --target-processes all --error-exitcode 1)
  if [[ $1 == racecheck ]]; then wrapper+=(--kernel-name "kns=$OUR_KERNELS" --kernel-name-exclude regex=^_ZN7cutlass); fi
  if is_rehearsal; then
    echo "without ${wrapper[*]}, which needs a GPU"
    wrapper=()
  fi
  limited_specs spec/ops spec/backends/cuda/{experts,attention}_spec.lua spec/tensor/attention_spec.lua \
    --filter-out 'finite diff' "${@:2}"
}

part_memcheck() { under_sanitizer memcheck; }

# It is far slower, and watches only shared memory, so the families that use none are left out.
part_racecheck() { under_sanitizer racecheck --filter-out '^elementwise' --filter-out '^shapes'; }

part_train() {
  local images=("$BUNDLED_TRAIN_IMAGES" "$BUNDLED_TEST_IMAGES") steps=300 least=70 source=$FASHION_MNIST
  if is_rehearsal; then images=(8 8) steps=1 least=0; fi
  if in_bundle; then source=$root/vendor/fashion-mnist; fi
  first_images "$source" "$scratch/images" "${images[@]}" || return
  limited "$root/run" --device "$device" "$root/examples/train.lua" \
    --data "$scratch/images" --out "$scratch/run" --steps "$steps" | tee "$scratch/train.log" || return
  [[ $(tail -n 1 "$scratch/train.log") =~ ^test\ accuracy\ ([0-9]+)\. ]] && ((BASH_REMATCH[1] >= least)) && return
  echo "the run should end with a test accuracy of at least $least%"
  return 1
}

# A rehearsal has PyTorch beside it, on the CPU, only if MOE_BENCH_PYTHON names one.
part_bench() {
  local options=(--time-limit "$(most_of_the_time)")
  if is_rehearsal; then
    options+=(--tiny --seconds 0 --repeats 1 --label "the CUDA emulator" --peer-device cpu)
    local -x OMP_NUM_THREADS=1
    [[ ${MOE_BENCH_PYTHON:-} ]] || options+=(--alone)
  fi
  limited "$root/run" --device "$device" "$root/bench/gpu.lua" "${options[@]}"
}

describe_host() {
  echo "== $(date -u '+%F %T') UTC, parts: $*"
  if in_bundle; then tail -n +2 "$root/BUNDLE"; else echo "revision: $(revision)"; fi
  if is_rehearsal; then
    echo "device: the CUDA emulator on a CPU. Nothing here ran on a GPU."
  else
    timeout 20 nvidia-smi --query-gpu=name,compute_cap,memory.total,driver_version --format=csv || true
  fi
}

# run_part NAME SECONDS adds to `outcomes` and `failed`.
run_part() {
  local seconds=$2 started=$SECONDS status=0 wrapper=() outcome
  printf '\n== %s\n' "$1"
  "part_$1" </dev/null || status=$?
  case $status in
    0) outcome=passed ;;
    124) outcome="FAILED: out of time" ;;
    *) outcome="FAILED with status $status" ;;
  esac
  outcomes+=("$1 $outcome ($((SECONDS - started)) s)")
  echo "== ${outcomes[-1]}"
  failed=$((failed + (status != 0)))
}

run_overview() {
  local started=$SECONDS entry left
  for entry in "${OVERVIEW[@]}"; do
    left="$part_seconds * ${entry#*:} / 100 - $((SECONDS - started))"
    run_part "${entry%:*}" "$(awk "BEGIN { print ($left > 0.01 ? $left : 0.01) }")" # To timeout, 0 is no limit.
  done
}

run_parts() {
  local part outcomes=() failed=0
  describe_host "$@"
  for part; do
    if [[ $part == overview ]]; then run_overview; else run_part "$part" "$part_seconds"; fi
  done
  printf '%s\n' "" "== summary" "${outcomes[@]}" "gpu-check: $((${#outcomes[@]} - failed)) passed, $failed failed"
  ((failed == 0))
}

# Builds everything now, so that no part spends its time on that.
prepare_gpu_check() {
  # What is inherited could put the emulator in the GPU's place.
  unset MOE_BACKEND_PATH MOE_SANITIZED CUDA_EMU_AS_GPU
  use_runtime lua-busted dataset-fashion-mnist
  if is_rehearsal; then
    export CUDA_EMU_AS_GPU=1
  else
    has_gpu_driver || die "gpu-check needs a GPU, and this machine has no NVIDIA driver"
    (use_cuda && luajit -e 'os.exit(require("moe").device_count("cuda") > 0)') ||
      die "gpu-check needs a GPU, and the CUDA back end finds none"
    PATH=$PATH:$(cuda_toolkit)/bin
  fi
  in_bundle || use_mpi
  build_for_tests all
}

command_gpu-check() {
  local folder=${OUT:-$builds} parts=() report=gpu-check.txt mark='' part_seconds=450
  while (($#)); do
    if [[ $1 == --out ]]; then
      [[ ${2:-} ]] || misuse "--out needs a folder"
      folder=$2
      shift
    else
      check_choice part "$1" "${PARTS[@]}"
      parts+=("$1")
    fi
    shift
  done
  ((${#parts[@]})) || parts=("${DEFAULT_PARTS[@]}")
  device=${device:-cuda}
  [[ $device == cuda* ]] || misuse "gpu-check cannot run on the device '$device'"
  if is_rehearsal; then report=emulated-rehearsal.txt mark='[emulated, no GPU] ' part_seconds=1800; fi
  part_seconds=${MOE_PART_SECONDS:-$part_seconds}
  [[ $part_seconds =~ ^[0-9]*\.?[0-9]+$ ]] || misuse "MOE_PART_SECONDS needs a number, not '$part_seconds'"

  prepare_gpu_check
  make_scratch_folder
  mkdir -p "$folder"
  say "adding to $folder/$report"
  run_parts "${parts[@]}" 2>&1 | sed --unbuffered "s/^/$mark/" | tee --append "$folder/$report"
}
