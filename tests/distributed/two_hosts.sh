#!/usr/bin/env bash
# Runs a job of two ranks on two hosts, which are network namespaces with a veth pair between them and no other link.
#
#   unshare --user --map-root-user --net --pid --fork --kill-child --mount-proc bash two_hosts.sh MPIEXEC COMMAND...
#
# Each line of standard input is a shell command for the first host, in which `on_second` runs one on the other.
set -eu
unshare --net --mount sleep infinity &
export SECOND=$!
until [[ $(</proc/$SECOND/comm) == sleep ]]; do sleep 0.01; done
on_second() { nsenter --target "$SECOND" --net --mount --wd="$PWD" "$@"; }
ip link add wire type veth peer name wire netns "$SECOND"
# MPI finds its interfaces in /sys, which shows those of the namespace that mounted it.
setting_up='mount -t sysfs sysfs /sys && ip address add $0/24 dev wire && ip link set wire up && ip link set lo up'
sh -c "$setting_up" 192.0.2.1
on_second sh -c "$setting_up" 192.0.2.2
until grep -qx up /sys/class/net/wire/operstate && on_second grep -qx up /sys/class/net/wire/operstate; do sleep 0.01; done

# mpiexec calls this in place of ssh, as `rsh HOST COMMAND...`.
rsh=$(mktemp)
trap 'rm "$rsh"' EXIT
printf '%s\n' '#!/bin/sh' 'shift' 'exec nsenter --target "$SECOND" --net --mount --wd="$PWD" sh -c "$*"' >"$rsh"
chmod +x "$rsh"

(while read -r line; do eval "$line"; done) <&0 &
export UCX_TLS=tcp,self FI_PROVIDER=tcp  # the hosts could share memory
status=0
"$1" -launcher rsh -launcher-exec "$rsh" -localhost 192.0.2.1 -hosts 192.0.2.1,192.0.2.2 -n 2 "${@:2}" </dev/null || status=$?
echo "bytes on the wire: $(awk '/wire:/ { print $2 + $10 }' /proc/net/dev)"
for _ in {1..300}; do pgrep --full "^$2" >/dev/null && sleep 0.1 || break; done
echo "ranks left: $(pgrep --count --full "^$2")"
exit "$status"
