#!/bin/sh
# A jump host: sshd alone, at the address $1 on the test's bridge. Its keys and log are in the working folder.
# It cuts a connection that idles for a few seconds, as a NAT does after some minutes.
set -eu
if [ $$ != 1 ]; then
    ip link show vpc >/dev/null
    exec unshare --pid --mount --net --fork --kill-child "$0" "$1" 9</proc/self/ns/net
fi

ip link add eth0 mtu 1460 type veth peer name jump mtu 1460 netns /proc/self/fd/9
nsenter --net=/proc/self/fd/9 ip link set jump master vpc up
ip address add "$1/24" dev eth0
ip link set eth0 up
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd
exec /usr/sbin/sshd -D -f /dev/null -p 2222 -h "$PWD/jump_key" -E "$PWD/jump.log" -o MaxSessions=0 \
    -o "AuthorizedKeysFile=$PWD/authorized_keys" -o StrictModes=no -o 'ChannelTimeout=direct-tcpip=6s'
