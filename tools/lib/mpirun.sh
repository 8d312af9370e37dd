# Starting ranks on this machine. The installed `moe` reads this file too.

# signal_ranks SIGNAL LAUNCHER COUNT. Unless all the ranks are running here, the launcher is told to end the job.
signal_ranks() {
  local children
  read -ra children < <(cat /proc/"$2"/task/*/children 2>/dev/null) || true
  if ((${#children[@]} == $3)); then kill -s "$1" "${children[@]}" || true; else kill -s HUP "$2" || true; fi 2>/dev/null
}

# mpirun ignores a failed write, so output for a file or a device goes through a process that does not. Sets `copier`.
copy_output() {
  [[ -t 1 || -p /dev/stdout || -S /dev/stdout ]] && return
  local has_both=0
  if [[ /dev/stdout -ef /dev/stderr ]]; then has_both=1; fi
  exec > >(
    trap '' INT TERM USR1 USR2
    cat || { cat >/dev/null && false; }
  )
  copier=$!
  if ((has_both)); then exec 2>&1; fi # Keeps the two in order.
}

# stand_by_mpirun COUNT COMMAND... After Ctrl-C or SIGTERM, mpirun leaves its ranks one second, which is too little for
# a save. So it runs with those blocked, and this shell passes them to the ranks. If this shell is killed, the job ends.
# shellcheck disable=SC2064 # The traps' words are meant to be filled in now.
stand_by_mpirun() {
  local shield=(env '--block-signal=INT,TERM' setpriv --pdeathsig HUP) launcher signal status signalled=1 copier=
  "${shield[@]}" true 2>/dev/null || exec "${@:2}"
  copy_output
  "${shield[@]}" "${@:2}" <&0 &
  launcher=$!
  for signal in INT TERM; do trap "signalled=1; signal_ranks $signal $launcher $1" "$signal"; done
  for signal in USR1 USR2; do trap "signalled=1; kill -s $signal $launcher 2>/dev/null || true" "$signal"; done
  while ((signalled)); do
    signalled=0 status=0
    wait "$launcher" || status=$?
  done
  if [[ $copier ]]; then
    exec >&- 2>&-
    wait "$copier" || ((status)) || status=1
  fi
  exit "$status"
}

# launch_ranks COUNT COMMAND..., and exit. Open MPI's settings go through its variables, so that the user's own win.
launch_ranks() {
  # Shared memory and loopback are all that one machine needs, and probing for more takes time.
  if [[ ! ${SLURM_JOB_ID:-} ]]; then
    export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1} OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader}
    export OMPI_MCA_oob_tcp_if_include=${OMPI_MCA_oob_tcp_if_include:-lo}
  fi
  # Unbound, each rank's threads take an equal share of the cores.
  export MOE_THREADS=${MOE_THREADS:-$(($(nproc) > $1 ? $(nproc) / $1 : 1))}
  if [[ -t 1 ]]; then export MOE_COLUMNS=${MOE_COLUMNS:-$(tput cols || echo 80)}; fi # For a progress bar.
  stand_by_mpirun "$1" mpirun --allow-run-as-root --oversubscribe --bind-to none -np "$@"
}
