#!/bin/sh
# Makes the root of a Debian test host without Docker, once. Debian's own packages of Docker lie in its /srv/archive.
set -eu
root=/var/cache/spotrunner-test/builder
[ ! -d $root ] || exit 0
rm -rf --one-file-system $root.draft
debootstrap --variant=minbase --include=systemd,systemd-sysv,openssh-server,sudo,curl,iproute2 \
    bookworm $root.draft >/dev/null
debootstrap --variant=minbase --include=docker.io,iptables --download-only bookworm $root.draft/srv/download >/dev/null
mv $root.draft/srv/download/var/cache/apt/archives $root.draft/srv/archive
rm -r $root.draft/srv/download
mv $root.draft $root
