#!/bin/sh
# Turns a test host's copy of this machine into a cloud image. Runs inside the host, before systemd.
set -eu
[ "$PPID" = 1 ] && [ -d /run/test-host ] || exit 1

# Nothing starts but what is named below.
rm -rf /lib/systemd/system/*.wants /lib/systemd/system-generators /etc/systemd/system /etc/systemd/system.conf.d \
    /etc/docker /etc/default/docker /etc/containerd /etc/ssh/ssh_host_* /etc/profile.d/* /etc/apt/sources.list* \
    /etc/apt/apt.conf.d/* /var/lib/apt/lists/* /var/lib/google /usr/sbin/policy-rc.d /usr/local/bin/docker*
mkdir -p /etc/systemd/system/docker.service.d /etc/systemd/system.conf.d /etc/docker /etc/sudoers.d
ln -sf /bin/true /sbin/modprobe
: >/etc/resolv.conf
printf '127.0.0.1 localhost %s\n' "$LINK" >/etc/hosts
echo '{ "storage-driver": "overlay2", "exec-opts": ["native.cgroupdriver=cgroupfs"] }' >/etc/docker/daemon.json

cat >/etc/systemd/system.conf.d/guest.conf <<END
[Manager]
DefaultEnvironment=GCE_METADATA_HOST=$GCE_METADATA_HOST PUBLISHED_KEY=$PUBLISHED_KEY
END
cat >/etc/systemd/system/guest.service <<END
[Unit]
Wants=systemd-journald.socket systemd-journald.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -c 'exec /run/test-host/guest.sh >/dev/ttyS0 2>&1'
END
# Unlike Debian's own unit, this one takes every process of a login with it when it stops.
cat >/etc/systemd/system/login.service <<END
[Service]
RuntimeDirectory=sshd
ExecStart=/usr/sbin/sshd -D -E /var/log/sshd.log -f /dev/null -o SetEnv=GCE_METADATA_HOST=$GCE_METADATA_HOST
END
printf 'Defaults env_keep += GCE_METADATA_HOST\nALL ALL=NOPASSWD: ALL\n' >/etc/sudoers.d/guest
# There is no registry to pull from.
cat >/etc/systemd/system/docker.service.d/images.conf <<END
[Service]
ExecStartPost=/usr/bin/docker import /run/test-host/tools.tar $TOOLS_IMAGE
END

if [ "$HAS_DOCKER" = false ]; then
    # Docker's package is put together again from its files, and moved to an archive of its own.
    mkdir -p /srv/archive /srv/docker.io/DEBIAN /srv/apparmor/DEBIAN
    cd /srv
    dpkg-query --listfiles docker.io | grep -v '^/usr/share\|^/etc\|^/\.$\|^/lib$' | grep '^/' |
        tar --create --no-recursion --files-from - 2>/dev/null | tar --extract --directory docker.io
    dpkg-query --show --showformat 'Package: docker.io\nVersion: ${Version}\nArchitecture: ${Architecture}\n' docker.io >docker.io/DEBIAN/control
    cp /var/lib/dpkg/info/docker.io.postinst docker.io/DEBIAN/postinst
    # Empty, since the real one would load its profiles into this machine's kernel.
    printf 'Package: apparmor\nVersion: 0\nArchitecture: all\n' >apparmor/DEBIAN/control
    for package in docker.io apparmor; do
        printf 'Maintainer: Test <test@example.com>\nDescription: %s\n' $package >>$package/DEBIAN/control
        dpkg-deb -Znone --build $package archive/$package.deb >/dev/null
        cat $package/DEBIAN/control
        printf 'Filename: ./%s.deb\nSize: %s\n' $package "$(stat -c %s archive/$package.deb)"
        printf 'SHA256: %s\n\n' "$(sha256sum <archive/$package.deb | cut -c -64)"
        rm -r $package
    done >archive/Packages
    echo 'deb [trusted=yes] file:/srv/archive ./' >/etc/apt/sources.list
    dpkg --remove --force-depends --no-triggers docker.io >/dev/null 2>&1

    # As at a first boot, something holds apt's lock: here, until apt has failed once.
    printf '#!/bin/sh\n/usr/bin/apt-get "$@" || { touch /run/apt-failed; exit 100; }\n' >/usr/local/bin/apt-get
    chmod +x /usr/local/bin/apt-get
    perl -MFcntl -e 'open LOCK, ">", "/var/lib/apt/lists/lock"; $whole = pack "s x30", F_WRLCK;
        fcntl LOCK, F_SETLK, $whole or die; sleep 1 until -e "/run/apt-failed"' &
fi
