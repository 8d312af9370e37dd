# ./run [[-i] FILE.lua [ARGS]], ./run doctor, ./run --version

# wants_data FOLDER FILE [ARGS]: the script names a data set's folder, and is not told to read another.
wants_data() {
  [[ -f $2 && " ${*:3} " != *" --data"[=\ ]* ]] && ! in_bundle && grep -qF -- "$1" "$2"
}

command_script() {
  local launcher=(luajit)
  case ${1:-} in
    "" | -i | --version | doctor)
      ((ranks == 1)) || misuse "-n needs a script, and cannot go with the REPL"
      launcher+=("$root/lua/moe/command.lua" "${@:1:1}")
      (($# == 0)) || shift
      ;;
  esac
  (($# == 0)) || [[ -e $1 && ! -d $1 ]] || misuse "'$1' is neither a script nor a command"
  use_runtime
  use_device "$device"
  if [[ ${launcher[-1]} == doctor ]]; then say_missing_gpu_headers; fi
  (($#)) || exec "${launcher[@]}"
  if wants_data "$FASHION_MNIST" "$@"; then install_packages dataset-fashion-mnist || true; fi
  if wants_data "$FORTUNES" "$@"; then install_packages fortunes || true; fi
  if ((ranks > 1)); then start_ranks "$ranks" luajit "$@"; fi
  if is_one_of_several_ranks; then use_mpi; fi
  exec "${launcher[@]}" "$@"
}
