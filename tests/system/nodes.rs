//! Images, set-up, readiness gates, GPUs and Arm, on test hosts.

use std::{fs, io::Write, path::Path, time::Duration};

use crate::{
    harness::{FakeJob, PROGRAM, Status, docker, wait_until, wait_until_within},
    host::{Image, with_hosts},
    scene::assert_has,
};

#[test]
fn a_read_only_image_runs_its_own_scripts_is_set_up_and_gets_no_job_until_it_is_ready() {
    with_hosts(Image::COS, |world| {
        let url = format!("google-cos-docker-network-readiness-url={}/", world.gitlab.url());
        let options = [
            "google-metadata=startup-script=#!/bin/sh\ntouch /run/startup-script-ran",
            "google-metadata=user-data=#!/bin/sh\ntouch /run/user-data-ran",
            "google-cos-wait-for-cloud-init",
            "engine-env=HTTPS_PROXY=http://proxy.invalid:3128",
            &url,
        ];
        let keys = r#"IdleTime = 600
            [runners.spotrunner]
            sysctls = { "net.ipv4.tcp_keepalive_time" = 61, net.ipv4.ip_local_port_range = "20000 30000" }
            ready_command = '''
                test -e /run/user-data-ran
                echo "it's $https_proxy" >/run/asked
                test -e /run/ready'''"#;
        let manager = world.start_over_ssh(&options, keys);
        let id = world.enqueue(FakeJob::new([
            "echo started",
            "printf '#!/bin/sh\\necho built\\n' >tool",
            "chmod +x tool",
            "./tool",
        ]));
        let vm = world.agent_starts_on(0);
        wait_until("the gate to be tried", || {
            world.on_host(&vm, "cat /run/asked || true") == "it's http://proxy.invalid:3128"
        });
        assert_eq!((manager.metric("builders", "booting"), world.gitlab.job(id).lines_equal_to("started")), (1.0, 0));
        world.on_host(&vm, "touch /run/ready");
        assert_eq!(world.succeeded(id).lines_equal_to("built"), 1);

        let settings = "cd /proc/sys/net/ipv4; cat tcp_keepalive_time ip_local_port_range; ls /run/startup-script-ran";
        assert_eq!(world.on_host(&vm, settings), "61\n20000\t30000\n/run/startup-script-ran");
        let limits = "touch /usr/file 2>&1 || true; for folder in /home /tmp /var; do cp /bin/true $folder; $folder/true 2>&1 || true; done";
        let limits = world.on_host(&vm, limits);
        assert_eq!(
            [limits.matches("Read-only").count(), limits.matches("Permission denied").count()],
            [1, 3],
            "{limits}"
        );
    });
}

#[test]
fn a_builder_that_does_not_become_ready_in_time_is_replaced() {
    with_hosts(Image::PLAIN, |world| {
        // Only the first host has this address.
        let command = "if ip address | grep -q 10.77.0.2/; then echo no licence server; false; fi";
        let keys = format!("IdleCount = 1\n[runners.spotrunner]\nmax_wait = \"3s\"\nready_command = {command:?}");
        let manager = world.start_over_ssh(&[], &keys);
        let first = world.agent_starts_on(0);
        assert_has(
            &manager.logs("failed to boot"),
            &["waiting for ready_command", "within max_wait (3 s)", "no licence server"],
        );
        manager.has_builders("idle", 1);
        world.loses(&first);
        assert_ne!(world.vm_of(world.passes_a_job()).id, first.id);
    });
}

#[test]
fn a_builder_whose_containers_have_no_network_gets_no_job() {
    with_hosts(Image::PLAIN, |world| {
        // This port is open on the host, but not in a container.
        let options = ["google-cos-docker-network-readiness-url=http://127.0.0.1:22/"];
        let manager = world.start_over_ssh(&options, "IdleCount = 1\n[runners.spotrunner]\nmax_wait = \"8s\"");
        assert_has(&manager.logs("failed to boot"), &["waiting for the containers' network", "Connection refused"]);
    });
}

#[test]
fn a_gpu_builder_waits_for_its_driver_and_hands_the_gpus_to_the_job() {
    with_hosts(Image::PLAIN, |world| {
        let options = ["google-accelerator=count=2,type=nvidia-tesla-t4"];
        let config =
            world.pool(&options, &format!("IdleTime = 600\n{}gpus = \"all\"", docker::table_without_loading()));
        world.write_config(&config.replace(r#""google-preemptible", "#, ""));
        let manager = world.restart_over_ssh();
        let id = world.enqueue(FakeJob::new(["echo GPUs: $NVIDIA_VISIBLE_DEVICES"]));
        let vm = world.agent_starts_on(0);
        let accelerator = &vm.body["guestAccelerators"][0];
        assert_eq!(
            (&accelerator["acceleratorCount"], &vm.body["scheduling"]["onHostMaintenance"]),
            (&2.into(), &"TERMINATE".into())
        );

        let program =
            |name: &str, code: &str| format!("printf '#!/bin/sh\\n{code}' >/usr/bin/{name}; chmod +x /usr/bin/{name}");
        world.on_host(&vm, &program("nvidia-smi", "touch /run/asked; test -e /run/loaded"));
        wait_until("the driver to be asked", || world.on_host(&vm, "ls /run").contains("asked"));
        assert_eq!(manager.metric("builders", "booting"), 1.0);
        // As NVIDIA's toolkit does. Docker offers GPUs only if it finds the hook as it starts.
        let hook = program("nvidia-container-runtime-hook", "cat >/dev/null");
        world.on_host(&vm, &format!("{hook}; systemctl restart docker.service; touch /run/loaded"));
        assert_eq!(world.succeeded(id).lines_equal_to("GPUs: all"), 1);
    });
}

#[test]
fn arm_builders_get_the_agent_that_was_built_for_them_or_none_is_made() {
    with_hosts(Image::PLAIN, |world| {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let beside = |name: &str| folder.path().join(name);
        for name in ["spotrunner", "spotrunner-agent"] {
            fs::hard_link(Path::new(PROGRAM).with_file_name(name), beside(name)).unwrap();
        }
        world.write_config(&world.pool(
            &["google-machine-type=c4a-standard-2"],
            &format!("IdleTime = 600\n{}", docker::table_without_loading()),
        ));
        let missing = format!("{} cannot be read", beside("spotrunner-agent-aarch64").display());
        let mut check = std::process::Command::new(beside("spotrunner"));
        assert_has(&docker::output_of(check.arg("check").arg("--config").arg(world.path("config.toml"))), &[&missing]);
        let id = world.enqueue(FakeJob::new(["true"]));
        let manager = world.spawn(&mut world.command(&beside("spotrunner")));
        assert_has(&manager.logs("The pool can make no VM"), &[&missing]);
        assert_eq!((world.google.compute.all_vms_ever().len(), world.gitlab.job(id).status), (0, Status::Pending));

        // Test hosts have this machine's processor, so the agent is this machine's with a mark at its end.
        fs::copy(beside("spotrunner-agent"), beside("draft")).unwrap();
        fs::File::options().append(true).open(beside("draft")).unwrap().write_all(b"for Arm").unwrap();
        fs::rename(beside("draft"), beside("spotrunner-agent-aarch64")).unwrap();
        world.succeeded(id);
        let vm = world.vm_of(id);
        assert_eq!(vm.image, "cos-arm64-stable");
        assert_eq!(world.on_host(&vm, "tail -c 7 /var/lib/google/spotrunner/spotrunner-agent"), "for Arm");
    });
}

#[test]
#[ignore = "slow: installs Debian's Docker packages in a root that `scripts/test --slow` makes"]
fn slow_docker_is_really_installed_on_a_debian_root() {
    assert!(Path::new(Image::DEBIAN.root).is_dir(), "`scripts/test --slow` makes {}", Image::DEBIAN.root);
    assert!(!Path::new(Image::DEBIAN.root).join("usr/sbin/dockerd").exists());
    with_hosts(Image::DEBIAN, |world| {
        let options = [
            "google-metadata=startup-script=touch /run/own-script-ran",
            "engine-registry-mirror=https://mirror.invalid",
        ];
        let _manager = world.start_over_ssh(&options, "IdleTime = 600");
        let id = world.enqueue(FakeJob::new(["test -e /.dockerenv"]));
        wait_until_within(Duration::from_secs(600), "the job to end", || world.gitlab.job(id).status.is_final());
        world.succeeded(id);
        let report = "test -e /run/own-script-ran; grep ^Install /var/log/apt/history.log; docker info";
        assert_has(&world.on_host(&world.vm_of(id), report), &["docker.io:", "containerd:", "runc:", "mirror.invalid"]);
    });
}
