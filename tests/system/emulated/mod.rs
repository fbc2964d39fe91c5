//! Builders with a kernel of their own: QEMU guests with Debian 13. A boot takes minutes, so each has many checks.

mod guests;
mod measures;
mod shares;

use std::{fs, time::Duration};

use axum::{Router, routing::get};
use guests::{in_guest, with_guest};
use serde_json::json;
use spotrunner_sandbox::{Server, compute::Vm};

use crate::{
    harness::{
        FakeJob, GitLab, Manager, World,
        docker::{self, BUSYBOX, TOOLS},
        qemu::{self, CONTAINERD_STORE, DESCRIBE_ENGINE},
        registry::{PASSWORD, Registry, USER},
        wait_until,
    },
    host::GATEWAY,
    scene::assert_has,
};

const DOCKER_KEYS: &str = "privileged = true\nvolumes = ['/certs/client']\nwait_for_services_timeout = 150";
/// The stand-in cuts the power after this. Google allows 30 s, which an emulated shutdown may need more than.
const SHUTDOWN_TIME: Duration = Duration::from_secs(30 * qemu::SLOWNESS as u64);
const DOWNLOAD_BYTES: usize = 2_000_000;

#[test]
#[ignore = "emulated: boots a QEMU guest"]
fn emulated_a_builder_works_from_its_boot_to_its_preemption() {
    with_guest("{}", |world| {
        let vm = works_as_a_builder(world, "overlay2");
        a_soft_off_is_a_preemption(world, &vm.0, || {});
    });
}

#[test]
#[ignore = "emulated: boots a QEMU guest"]
fn emulated_a_builder_works_on_the_containerd_store_and_is_preempted_without_notice() {
    with_guest(CONTAINERD_STORE, |world| {
        let vm = works_as_a_builder(world, "overlayfs");
        a_soft_off_is_a_preemption(world, &vm.0, || {
            let cut_off = ". /seed/settings; iptables -I INPUT -p tcp --sport ${GCE_METADATA_HOST#*:} -j DROP";
            in_guest(cut_off);
        });
    });
}

#[test]
#[ignore = "emulated: boots a QEMU guest"]
fn emulated_doctor_passes_its_trials_and_sees_a_simulated_preemption() {
    with_guest("{}", |world| {
        world.set_quotas(&[]);
        // The stand-in deletes no VM before this is over, and doctor waits for that.
        world.google.compute.change(|conditions| conditions.maintenance_notice = SHUTDOWN_TIME / 10);
        world.write_config(
            &world.pool(&[], &format!("{}{}{DOCKER_KEYS}", world.bucket(""), docker::table_without_loading())),
        );
        let report = world.path("report.md");
        let ran = world.complete(world.spotrunner(&["doctor", "--boot", "--preempt", "--report"]).arg(&report));
        println!("{}", ran.stdout);
        assert_has(&ran.stdout, &["ok         service", "saved 8 MB", "small durable writes", "ok         preemption"]);
        assert_has(&ran.stdout, &["ok         delete", "0 failed"]);
        assert_has(&fs::read_to_string(report).unwrap(), &[&format!("spotrunner: Docker {}", qemu::docker_version())]);
    });
}

fn works_as_a_builder(world: &World, storage_driver: &str) -> (Vm, Manager) {
    let keys = format!("IdleTime = 3600\n[runners.spotrunner]\nmax_wait = '20m'\n{}", world.bucket(""));
    let options = ["google-metadata=startup-script=echo own script ran"];
    world.write_config(&world.pool(&options, &format!("{keys}{}{DOCKER_KEYS}", docker::table_without_loading())));
    let manager = world.restart_over_ssh();
    let vm = step("the boot and a first job", || world.vm_of(world.passes_a_job()));
    assert_has(&vm.console, &["own script ran"]);

    let machine = in_guest("cat /etc/debian_version /proc/sys/kernel/osrelease; sshd -V; ip route show default");
    let [debian, kernel, sshd] = machine.lines().collect::<Vec<_>>()[..] else { panic!("{machine}") };
    assert!(debian.starts_with("13.") && kernel.contains("-cloud-") && sshd.starts_with("OpenSSH_10."), "{machine}");
    let engine = in_guest(DESCRIBE_ENGINE);
    assert_eq!(engine, format!("{} 2 {storage_driver}", qemu::docker_version()));
    println!("Debian {debian}, Linux {kernel}, {sshd}, Docker {engine}");

    the_agent_installed_docker();
    step("a service and a cache", || a_job_has_a_service_and_a_cache(world));
    step("Docker-in-Docker", || an_image_is_built_and_pushed(world));
    step("out of memory", || a_job_that_takes_all_memory_fails_alone(world));
    step("pruning", || a_filling_disk_is_pruned(world, &manager));
    the_late_user_cost_no_lock_out();
    (vm, manager)
}

/// Prints how long it took.
fn step<T>(name: &str, run: impl FnOnce() -> T) -> T {
    let (began, result) = (std::time::Instant::now(), run());
    println!("{name}: {} s", began.elapsed().as_secs());
    result
}

fn the_late_user_cost_no_lock_out() {
    let log = in_guest("journalctl --unit ssh.service --output short-monotonic");
    let before_login = log.split_once("Accepted publickey").expect("the manager has logged in").0;
    let refusals = before_login.matches(": Invalid user").count();
    // The second shows that sshd was counting.
    assert!(refusals >= 2 && before_login.contains("deferred penalty"), "{log}");
    assert!(!log.contains("activating ipv4 penalty") && !log.contains("drop connection"), "{log}");
    println!("{refusals} logins were refused, with no lock-out");
}

fn the_agent_installed_docker() {
    assert!(!qemu::root().join("usr/sbin/dockerd").exists());
    let installed = in_guest("grep ^Install: /var/log/apt/history.log | tail -n 1");
    assert_has(&installed, &["docker.io:", "docker-cli:", "containerd:", "runc:", "apparmor:", "iptables:"]);
}

fn a_job_has_a_service_and_a_cache(world: &World) {
    let service = json!({
        "name": TOOLS, "alias": "web", "command": ["sh", "-c", "echo served >/tmp/page; exec httpd -f -h /tmp"],
        "variables": [{"key": "HEALTHCHECK_TCP_PORT", "value": "80"}],
    });
    let first = FakeJob::new(["wget -O cached web/page"]).with(json!({"services": [service]}));
    world.succeeded(world.enqueue(first.cache("key", &["cached"])));
    assert_eq!(world.google.storage.objects().len(), 1);
    let second = FakeJob::new(["cat cached"]).variable("GIT_STRATEGY", "clone").cache("key", &["cached"]);
    assert_eq!(world.succeeded(world.enqueue(second)).lines_equal_to("served"), 1);
}

fn an_image_is_built_and_pushed(world: &World) {
    in_guest("sh /seed/dind_image.sh");
    let registry = Registry::start(GATEWAY.into());
    let routes = Router::new().route("/large", get(async || vec![b'x'; DOWNLOAD_BYTES]));
    let server = Server::start(GATEWAY.into(), routes).unwrap();
    let repository = world.gitlab.repository(GitLab::PROJECT).unwrap();
    fs::copy(docker::archive(BUSYBOX), repository.folder.join("base.tar")).unwrap();
    let dockerfile = format!("FROM scratch\nADD base.tar /\nRUN wget -qO /large {}/large\n", server.url());
    repository.commit(&[("Dockerfile", &dockerfile)]).unwrap();

    let (host, image) = (&registry.host, "docker:dind");
    let service = json!({"name": image, "command": ["dockerd", format!("--insecure-registry={host}")]});
    let job = FakeJob::new([
        "echo $DOCKER_HOST",
        &format!("docker build --quiet --tag {host}/built ."),
        &format!("docker run --rm --memory 64m {host}/built sh -c 'stat -c %s /large; cat /sys/fs/cgroup/memory.max'"),
        &format!("echo {PASSWORD} | docker login --username {USER} --password-stdin {host}"),
        &format!("docker push --quiet {host}/built"),
    ]);
    let job =
        job.variable("DOCKER_TLS_CERTDIR", "/certs").with(json!({"image": {"name": image}, "services": [service]}));
    let job = world.succeeded(world.enqueue(job));
    let lines = ["tcp://docker:2376", &DOWNLOAD_BYTES.to_string(), &(64 << 20).to_string()];
    assert_eq!(lines.map(|line| job.lines_equal_to(line)), [1; 3]);
    assert!(registry.folder.path().join("data/docker/registry/v2/repositories/built/_manifests/tags/latest").exists());
}

/// With no limit of its own, as by default, the job meets the kernel's killer for the whole machine.
fn a_job_that_takes_all_memory_fails_alone(world: &World) {
    let hog = "dd if=/dev/zero of=/dev/null bs=1000M count=99";
    let job = world.run(FakeJob::new([format!("{hog} & first=$!; {hog} & wait -n")]));
    assert_eq!((job.failure_reason.as_deref(), job.exit_code), (Some("script_failure"), Some(137)));
    assert_has(&job.log(), &["The job ran out of memory on the whole machine", "A larger machine type"]);
    assert_has(&in_guest("dmesg"), &["global_oom", "(dd)"]);
}

fn a_filling_disk_is_pruned(world: &World, manager: &Manager) {
    manager.has_builders("idle", 1);
    // Just past the fifth that must stay free, so that only the removal of docker:dind makes room.
    in_guest("fallocate --length $(($(stat -f -c '(%a - %b / 5) * %S' /) + 60000000)) /filler");
    world.passes_a_job();
    manager.has_builders("idle", 1);
    assert_eq!(in_guest("rm /filler; docker images --format {{.Repository}}:{{.Tag}}"), TOOLS);
}

fn a_soft_off_is_a_preemption(world: &World, vm: &Vm, before: fn()) {
    // A shutdown's TERM makes this script fail by itself.
    let id = world.begin(FakeJob::new(["trap 'exit 1' TERM", "echo started", "sleep 3600 & wait"]));
    before();
    world.google.compute.preempt(&vm.name, SHUTDOWN_TIME);
    let job = step("from the soft-off to the job's end", || world.finished(id));
    assert_eq!(job.failure_reason.as_deref(), Some("runner_system_failure"));
    assert_has(&job.log(), &["was preempted"]);
    let console = || world.google.compute.all_vms_ever().remove(0).console;
    step("the rest of the shutdown", || {
        wait_until("the guest to power off", || console().contains("reboot: Power down"))
    });
}
