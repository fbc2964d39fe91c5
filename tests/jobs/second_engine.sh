#!/bin/sh
# Becomes the Docker engine of another root, as process 1 of new namespaces: ROOT FOLDER AGENT
set -eu
[ $$ = 1 ]
cd "$2"
mkdir upper work root data sockets
mount -t overlay overlay -o "lowerdir=$1,upperdir=upper,workdir=work" root
mount -t proc proc root/proc
mount -t tmpfs tmpfs root/run
mount --rbind /sys root/sys
mount --rbind /dev root/dev
# The agent announces itself on the serial port, which must not be this machine's.
[ ! -e root/dev/ttyS0 ] || mount --bind /dev/null root/dev/ttyS0
mount --mkdir --bind data root/var/lib/docker
mount --mkdir --bind sockets "root$2/sockets"
mount --mkdir --bind --read-only "${3%/*}" "root${3%/*}"
cd root
pivot_root . mnt
umount --lazy /mnt
ip link set lo up
exec tini -- dockerd --host=unix:///var/run/docker.sock --host="unix://$2/sockets/docker.sock" \
    --cgroup-parent=/spotrunner-test
