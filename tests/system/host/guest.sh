#!/bin/sh
# Does at boot what Google's guest environment does. Runs inside a test host.
set -eu
[ -d /run/test-host ]
metadata() {
    path=$1
    shift
    curl -sSf -H 'Metadata-Flavor: Google' "$@" "http://$GCE_METADATA_HOST/computeMetadata/v1/instance/$path"
}

metadata attributes/ssh-keys -w '\n' | while IFS=: read -r user key; do
    useradd --create-home --password '*' --shell /bin/sh "$user"
    mkdir "/home/$user/.ssh"
    echo "$key" >"/home/$user/.ssh/authorized_keys"
done
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/another_key
if [ -e /lib/systemd/system/docker.service ]; then
    systemctl start docker.service
fi
systemctl start login.service
echo "guest: booted"

case $PUBLISHED_KEY in
own) metadata guest-attributes/hostkeys/ssh-ed25519 -X PUT --data "$(cut -d ' ' -f 2 /etc/ssh/ssh_host_ed25519_key.pub)" ;;
another)
    metadata guest-attributes/hostkeys/ssh-ed25519 -X PUT --data "$(cut -d ' ' -f 2 /etc/ssh/another_key.pub)"
    # The start-up script would publish the true one.
    exit
    ;;
esac
metadata attributes/startup-script -o /run/test-host/startup-script
sh /run/test-host/startup-script
