//! The settings that may let a job take over its builder: all but those that are known to be harmless.

use spotrunner_job::{
    DockerSettings, EngineSettings, JobSettings, VolumeSpec,
    lexical_path::{absolute, within},
};

/// Docker's default set, and three that reach no further than the container's own processes.
const CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP \
    SETGID SETPCAP SETUID SYS_CHROOT IPC_LOCK SYS_NICE SYS_PTRACE";
/// Made for users without privileges.
const DEVICES: &str = "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/kvm /dev/fuse /dev/net/tun";
/// They hold no socket, which works on a read-only mount too, and no key to the host.
const READABLE_PATHS: &str = "/etc/ssl/certs /etc/pki/ca-trust /etc/ca-certificates /etc/gitlab-runner/certs \
    /etc/docker/certs.d /etc/localtime /etc/timezone /etc/hosts /usr /lib /var/lib/nvidia";
const RUNTIMES: &str = "runc crun runsc nvidia kata kata-runtime sysbox-runc";
const ENGINE_FLAGS: &str = "bip data-root debug default-address-pool default-shm-size default-ulimit dns dns-opt \
    dns-search experimental fixed-cidr fixed-cidr-v6 icc insecure-registry ip6tables ipv6 label live-restore log-driver \
    log-level log-opt max-concurrent-downloads max-concurrent-uploads max-download-attempts mtu no-new-privileges \
    registry-mirror storage-driver storage-opt userland-proxy userns-remap";

/// The keys, as the file spells them.
pub(crate) fn keys(docker: &DockerSettings, engine: &EngineSettings, job: &JobSettings) -> Vec<&'static str> {
    // Every field is named, so that a new one cannot be added without being judged.
    #[rustfmt::skip]
    let DockerSettings {
        privileged, services_privileged, cap_add, security_opt, services_security_opt, devices, services_devices,
        device_cgroup_rules, volumes, volumes_from, volume_driver, volume_driver_ops, pid_mode, ipcmode, network_mode,
        runtime,
        // These choose images, or only restrict.
        host: _, image: _, helper_image: _, helper_image_flavor: _, pull_policy: _, allowed_pull_policies: _,
        allowed_images: _, allowed_services: _, allowed_users: _, allowed_privileged_images: _,
        allowed_privileged_services: _, disable_entrypoint_overwrite: _, services: _, services_limit: _, cap_drop: _,
        // These stay within the container's namespaces, or within storage that is apart for protected refs.
        volume_keep: _, disable_cache: _, cache_dir: _, wait_for_services_timeout: _, resources: _,
        service_resources: _, cpuset_mems: _, shm_size: _, oom_kill_disable: _, oom_score_adjust: _, network_mtu: _,
        enable_ipv6: _, dns: _, dns_search: _, extra_hosts: _, links: _, hostname: _, mac_address: _, user: _,
        group_add: _, userns_mode: _, tmpfs: _, services_tmpfs: _, sysctls: _, ulimit: _, container_labels: _,
        log_options: _,
    } = docker;
    let is_harmless_capability = |name: &String| is_among(CAPABILITIES, name.to_uppercase().trim_start_matches("CAP_"));
    let is_harmless_device = |device: &String| is_among(DEVICES, device.split(':').next().unwrap_or_default());
    let only_restricts = |option: &String| option.starts_with("no-new-privileges");
    let is_harmless_flag =
        |flag: &String| is_among(ENGINE_FLAGS, flag.trim_start_matches('-').split('=').next().unwrap_or_default());
    let builds = absolute("/", job.builds_dir.as_deref().unwrap_or("builds"));
    let harmless = [
        ("privileged", !privileged),
        ("services_privileged", *services_privileged != Some(true)),
        ("cap_add", cap_add.iter().all(is_harmless_capability)),
        ("security_opt", security_opt.iter().all(only_restricts)),
        ("services_security_opt", services_security_opt.iter().all(only_restricts)),
        ("devices", devices.iter().all(is_harmless_device)),
        ("services_devices", services_devices.values().flatten().all(is_harmless_device)),
        ("device_cgroup_rules", device_cgroup_rules.is_empty()),
        ("volumes", volumes.iter().all(|volume| is_harmless_volume(VolumeSpec::parse(volume), &builds))),
        ("volumes_from", volumes_from.is_empty()),
        ("volume_driver", volume_driver.as_deref().is_none_or(|driver| driver == "local")),
        // With others, the local driver mounts any folder or device.
        (
            "volume_driver_ops",
            volume_driver_ops.is_empty()
                || volume_driver_ops.get("type").is_some_and(|kind| kind == "tmpfs")
                    && !volume_driver_ops.get("o").is_some_and(|options| options.contains("bind")),
        ),
        ("pid_mode", pid_mode.is_none()),
        ("ipcmode", ipcmode.as_deref().is_none_or(|mode| is_among("none private shareable", mode))),
        ("network_mode", network_mode.as_deref().is_none_or(|mode| mode != "host" && !mode.starts_with("container:"))),
        ("runtime", runtime.as_deref().is_none_or(|name| is_among(RUNTIMES, name))),
        ("engine-opt", engine.flags.iter().all(is_harmless_flag)),
    ];
    harmless.into_iter().filter(|(_, is_harmless)| !is_harmless).map(|(key, _)| key).collect()
}

fn is_harmless_volume(volume: VolumeSpec<'_>, builds: &str) -> bool {
    let Some(path) = volume.source else { return true };
    if !path.contains('/') {
        // All jobs get a volume of Docker's that has a name, and with it any checkouts that it holds.
        let place = absolute(builds, volume.destination);
        return within(&place, builds).or(within(builds, &place)).is_none();
    }
    let (path, is_read_only) =
        (absolute("/", path), volume.mode.is_some_and(|mode| mode.split(',').any(|it| it == "ro")));
    is_read_only && READABLE_PATHS.split_whitespace().any(|folder| within(folder, &path).is_some())
}

fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn keys_of(docker: Value, flag: &str) -> Vec<&'static str> {
        keys(
            &serde_json::from_value(docker).unwrap(),
            &EngineSettings { flags: vec![flag.into()], ..Default::default() },
            &JobSettings::default(),
        )
    }

    #[test]
    fn each_way_to_the_host_is_named() {
        let ways = [
            ("privileged", json!(true)),
            ("services_privileged", json!(true)),
            ("cap_add", json!(["CHOWN", "sys_admin"])),
            ("cap_add", json!(["ALL"])),
            ("security_opt", json!(["seccomp=unconfined"])),
            ("services_security_opt", json!(["apparmor:unconfined"])),
            ("devices", json!(["/dev/sda:/dev/null"])),
            ("services_devices", json!({"docker:*": ["/dev/mem"]})),
            ("device_cgroup_rules", json!(["b 8:* rwm"])),
            ("volumes", json!(["/etc:/host"])),
            ("volumes", json!(["/etc/ssl/certs:/certs"])),
            ("volumes", json!(["/usr/../run:/run:ro"])),
            ("volumes", json!(["/run/containerd/containerd.sock:/socket:ro"])),
            ("volumes", json!(["/cache", "/var/run/docker.sock:/var/run/docker.sock"])),
            ("volumes", json!(["checkouts:/builds"])),
            ("volumes_from", json!(["tools"])),
            ("volume_driver", json!("local-persist")),
            ("volume_driver_ops", json!({"type": "tmpfs", "o": "bind", "device": "/"})),
            ("pid_mode", json!("host")),
            ("ipcmode", json!("host")),
            ("network_mode", json!("host")),
            ("runtime", json!("our-own")),
        ];
        for (key, value) in ways {
            assert_eq!(keys_of(json!({ key: value }), "--mtu=1460"), [key], "{value}");
        }
        assert_eq!(keys_of(json!({}), "--host=tcp://0.0.0.0:2375"), ["engine-opt"]);
    }

    #[test]
    fn usual_settings_are_harmless() {
        let docker = json!({
            "volumes": ["/cache", "/certs/client:rw", "shared:/shared", "/etc/ssl/certs/own.pem:/own.pem:ro,z"],
            "cap_add": ["CAP_NET_RAW", "SYS_PTRACE"],
            "security_opt": ["no-new-privileges:true"],
            "devices": ["/dev/kvm"],
            "volume_driver_ops": {"type": "tmpfs", "device": "tmpfs", "o": "size=1g"},
            "network_mode": "bridge",
            "runtime": "nvidia",
            "services_privileged": false,
        });
        assert_eq!(keys_of(docker, "--registry-mirror=https://mirror.gcr.io"), [""; 0]);
    }
}
