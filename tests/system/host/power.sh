#!/bin/sh
# Runs one test host until it powers off or standard input closes. Prints its serial console.
# It must start in a test's private network namespace, which has the bridge `vpc`.
# Settings come from the environment: see mod.rs.
set -eu
ip link show vpc >/dev/null

# The host gets a cgroup of its own under each of ours, and sees no other.
CGROUPS=$(findmnt --raw --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,OPTIONS | while read -r mount type options; do
    while IFS=: read -r _ controllers path; do
        case $type,$options, in
        cgroup2,*) [ -z "$controllers" ] || continue ;;
        *",${controllers:-none}",*) ;;
        *) continue ;;
        esac
        echo "$mount:$mount${path%/}/spotrunner-test-$$"
    done </proc/self/cgroup
done)
export CGROUPS

mkfifo "$DISK/console"
cat <>"$DISK/console" &
console=$!
exec 8<&0 9</proc/self/ns/net
unshare --pid --mount --net --uts --ipc --fork --kill-child "$(dirname "$0")/boot.sh" </dev/null 8<&- &
host=$!
(
    read -r _ <&8 || true
    # The cable goes first, so that no peer is told of the end.
    ip link delete "$LINK" || true
    kill -KILL "$host"
) &
switch=$!
wait "$host" || true
kill "$switch" "$console" 2>/dev/null || true

for cgroup in $CGROUPS; do
    for _ in $(seq 50); do
        if [ -d "${cgroup#*:}" ] && ! find "${cgroup#*:}" -depth -type d -delete 2>/dev/null; then sleep 0.1; else break; fi
    done
done
