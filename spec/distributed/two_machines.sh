#!/usr/bin/env bash
# Makes a second network namespace, joined to this one alone by the link `near` to `far`. Source it in new namespaces:
#   unshare --net --pid --fork --kill-child --mount-proc bash SCRIPT FOLDER ...
# In a PID namespace of its own, every process that is left belongs to the job, and all of them end with the script.
folder=$1

unshare --net --uts sleep infinity &
other=$!
until [[ $(readlink /proc/$other/ns/net) != "$(readlink /proc/self/ns/net)" && $(</proc/$other/comm) == sleep ]]; do
  sleep 0.05
done
on_other() { nsenter --target $other --net --uts "$@"; }
ip link add near type veth peer name far netns $other
ip address add 192.0.2.1/24 dev near
on_other ip address add 192.0.2.2/24 dev far
for link in lo near; do ip link set $link up; done
for link in lo far; do on_other ip link set $link up; done
on_other sh -c 'echo other >/proc/sys/kernel/hostname'

# Like ssh over a dead link, this neither ends with the remote command nor passes signals to it.
cat >"$folder/remote-shell" <<END
#!/bin/sh
shift
setsid --fork nsenter --target $other --net --uts sh -c "\$*" </dev/null >/dev/null 2>&1
exec sleep infinity
END
chmod +x "$folder/remote-shell"

# launch COUNT ARGUMENT...: runs LuaJIT as COUNT ranks on each side.
launch() {
  mpirun --allow-run-as-root --bind-to none --host "192.0.2.1:$1,192.0.2.2:$1" --mca plm_rsh_agent "$folder/remote-shell" \
    --mca pml ob1 --mca btl self,tcp --mca oob_tcp_if_include 192.0.2.0/24 --mca btl_tcp_if_include 192.0.2.0/24 \
    --mca mpi_yield_when_idle 1 "$(command -v luajit)" "${@:2}"
}
