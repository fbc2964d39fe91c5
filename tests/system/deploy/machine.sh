#!/bin/sh
# Boots a copy-on-write view of a Debian root in systemd-nspawn, until standard input closes.
# It must start in a mount namespace of its own, and shares the test's private network.
# usage: machine.sh ROOT DISK [NSPAWN_OPTION]...
set -eu
root=$1 disk=$2
shift 2

mount -t tmpfs tmpfs "$disk"
mkdir "$disk/upper" "$disk/work" "$disk/root"
mount -t overlay -o "lowerdir=$root,upperdir=$disk/upper,workdir=$disk/work" overlay "$disk/root"
cd "$disk/root"
rm -f etc/machine-id
systemd-machine-id-setup --root . >/dev/null 2>&1
mkdir -p etc/systemd/system.conf.d
printf '[Manager]\nDefaultEnvironment=%s\n' "$STAND_INS" >etc/systemd/system.conf.d/stand-ins.conf
# It would look for a cloud.
touch etc/cloud/cloud-init.disabled

# With --keep-unit the machine lives in its caller's control group, so each needs a new one.
cgroups=$(
    sed -n "s|^[0-9]*:name=systemd:|$(findmnt -rno TARGET -t cgroup -O name=systemd)|p" /proc/self/cgroup
    sed -n "s|^0::|$(findmnt -rno TARGET -t cgroup2 | head -n 1)|p" /proc/self/cgroup
)
(
    for cgroup in $cgroups; do
        mkdir "$cgroup/spotrunner-test-$$"
        echo 0 >"$cgroup/spotrunner-test-$$/cgroup.procs"
    done
    exec systemd-nspawn --boot --register=no --keep-unit --network-namespace-path=/proc/$$/ns/net --quiet \
        --directory . --machine "manager-$$" --resolv-conf=off --link-journal=no --console=passive "$@"
) </dev/null >&2 &
nspawn=$!
echo $nspawn

read -r _ || true
# shellcheck disable=SC2046 # no word if the machine never booted
kill -KILL $(cat /proc/$nspawn/task/$nspawn/children) 2>/dev/null || true
wait $nspawn || true
for cgroup in $cgroups; do
    find "$cgroup/spotrunner-test-$$" -depth -type d -delete
done
