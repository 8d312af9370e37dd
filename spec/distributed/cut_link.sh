#!/usr/bin/env bash
# Runs a job on two network namespaces, cuts the link between them, and reports how the job ends.
#   cut_link.sh FOLDER SECONDS
set -euo pipefail
# shellcheck source=spec/distributed/two_machines.sh
source "$(dirname "$0")/two_machines.sh"
cd "$folder"

cat >job.lua <<'END'
assert(package.loadlib(os.getenv("MOE_BUILD") .. "/spec/libslow_fork.so", "*"))
local moe = require "moe"
moe.parallel.init() -- Starting may take longer than the timeout below.
local world = moe.parallel.init({ timeout = 3 }).world
for step = 1, math.huge do
  world:all_reduce(moe.ones { 4 })
  if step == 10 then io.open("running", "w"):close() end
end
END

launch 1 job.lua >log 2>&1 &
launcher=$!
while [[ ! -f running && -d /proc/$launcher ]]; do sleep 0.05; done
[[ -f running ]] || { cat log && exit 1; }
on_other ip link set far down

# Sets `left` to the names of the job's processes.
list_processes() {
  local path
  left=()
  for path in /proc/[0-9]*; do
    [[ ${path#/proc/} != @(1|"$other") ]] && read -r _ name state _ <"$path/stat" && [[ $state != Z ]] && left+=("$name")
  done 2>/dev/null || true
}

for ((deadline = SECONDS + $2; SECONDS < deadline; )); do
  sleep 0.2
  list_processes
  ((${#left[@]})) || break
done
cat log
echo "left: ${left[*]:-nothing}"
((${#left[@]})) || wait $launcher || echo "the launcher has failed"
