#!/bin/sh
# A builder's start-up script. Publishes the SSH host keys, which not every image does, and then
# runs the start-up script that this one displaced.
metadata() {
    path=$1
    shift
    curl -sf -m 10 --noproxy '*' -H 'Metadata-Flavor: Google' "$@" \
        "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/$path"
}

publish_host_keys() {
    cat /etc/ssh/ssh_host_*_key.pub /mnt/stateful_partition/etc/ssh/ssh_host_*_key.pub 2>/dev/null |
        while read -r algorithm key _; do
            case $algorithm in ssh-ed25519 | ecdsa-*) ;; *) continue ;; esac
            # The serial console serves where guest attributes are turned off.
            echo "spotrunner-host-key $algorithm $key ."
            metadata "instance/guest-attributes/hostkeys/$algorithm" -X PUT --data "$key" >/dev/null
        done
}

for _ in $(seq 60); do
    published=$(publish_host_keys)
    [ -z "$published" ] || break
    sleep 1
done
echo "$published"

# /tmp and /var are noexec on Container-Optimized OS.
own=/var/lib/google/spotrunner-user-startup-script
mkdir -p /var/lib/google
if metadata instance/attributes/spotrunner-user-startup-script -o $own ||
    metadata project/attributes/startup-script -o $own; then
    chmod 700 $own
    # As under Google's own runner, a script without a #! line is for bash.
    exec bash -c "$own"
fi
