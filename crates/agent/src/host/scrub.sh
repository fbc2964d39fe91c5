# shellcheck shell=sh
# Runs as root on a builder whose disk is about to become an image. Any failure is a reason to make none.
login=$1 agent_folder=$2 booted_at=$3 docker_drop_in=$4 docker_root=$5

# An image has the disk's free blocks too, so a secret is overwritten.
destroy() {
    for file; do
        if [ -f "$file" ] && [ ! -L "$file" ]; then
            shred -n 1 "$file" 2>/dev/null || :
            rm -f "$file"
        fi
    done
}

# These would make the users and keys again, or go on writing.
for unit in google-guest-agent-manager google-guest-compat-manager google-guest-agent google-osconfig-agent \
    docker.socket docker containerd syslog.socket rsyslog; do
    systemctl stop $unit 2>/dev/null || :
done
if systemctl is-active --quiet docker; then
    echo "Docker does not stop"
    exit 1
fi

# What the base image came with stays.
for home in /root /home/*; do
    for place in .ssh .docker .config/gcloud .gsutil .aws .netrc .git-credentials .bash_history; do
        [ ! -e "$home/$place" ] || find "$home/$place" -type f -newermt "@$booted_at" |
            while IFS= read -r file; do destroy "$file"; done
    done
done
for user in "$login" $(cat /var/lib/google/google_users 2>/dev/null); do
    # A file system that keeps no time of birth gives 0.
    born=$(stat -c %W "/home/$user" 2>/dev/null) || born=0
    [ "$born" = 0 ] || [ "$born" -ge "$booted_at" ] || continue
    if [ "$user" != root ] && id "$user" >/dev/null 2>&1; then
        # It complains of the login that this very script came through.
        userdel --force --remove "$user" 2>/dev/null || :
        rm -rf "/home/${user:?}"
        if grep -q "^$user:" /etc/passwd; then
            echo "the user $user cannot be removed"
            exit 1
        fi
    fi
done
destroy /var/lib/google/google_users /etc/passwd- /etc/shadow- /etc/group- /etc/gshadow- /etc/subuid- /etc/subgid-

# Container-Optimized OS keeps its host keys in the second place.
destroy /etc/ssh/ssh_host_* /mnt/stateful_partition/etc/ssh/ssh_host_*
destroy /etc/google_instance_id /var/lib/dbus/machine-id /var/lib/systemd/random-seed \
    /var/lib/systemd/credential.secret /etc/docker/key.json "$docker_root/engine-id" /var/lib/dhcp/*.leases \
    /var/lib/google/spotrunner-user-startup-script
# systemd makes a new id for an empty file. At a first boot it lays the id over the file.
umount /etc/machine-id 2>/dev/null || :
[ ! -s /etc/machine-id ] || : >/etc/machine-id

# It keeps a copy of the metadata, with the user data.
if [ -d /var/lib/cloud ]; then
    find /var/lib/cloud -type f -newermt "@$booted_at" | while IFS= read -r file; do destroy "$file"; done
    rm -rf /var/lib/cloud/instance /var/lib/cloud/instances
fi
# Any option but a plain mirror may hold a secret. The agent quotes each, and writes the file again.
if sed 's/"--registry-mirror=[^"@]*"//g' "$docker_drop_in" 2>/dev/null | grep -q '"'; then
    destroy "$docker_drop_in"
fi

journalctl --relinquish-var 2>/dev/null || :
rm -rf /var/log/journal/*
find /var/log -type f -size +0 -newermt "@$booted_at" -exec truncate -s 0 {} +
rm -f "$agent_folder"/../spotrunner-agent "$agent_folder"/early-pulls "$agent_folder"/manager-roots
destroy "$agent_folder/agent.log"

sync
# Google bills only the blocks that hold something.
fstrim --all 2>/dev/null || :
sync
