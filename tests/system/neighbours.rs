//! What an agent does to a shared builder, and to one of the `instance` executor. The tests play the manager.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use spotrunner_sandbox::compute::Vm;

use crate::{
    harness::{World, docker::TOOLS, wait_until},
    host::{AGENT_HOME, GATEWAY, Image, restart_agent, with_hosts},
    scene::assert_has,
    slots::Slots,
};

const AWAIT_GO: &str = "until [ -e /run/gate/go ]; do sleep 0.1; done";
const GO: &str = "touch /run/gate/go";

/// Has a manager boot a builder, and then takes its place.
fn boot(world: &World) -> Vm {
    let manager = world.start_over_ssh(&[], "IdleCount = 1\nIdleTime = 600");
    manager.has_builders("idle", 1);
    manager.stop(Signal::SIGKILL);
    let vm = world.has_vms(1).remove(0);
    world.on_host(&vm, "mkdir /run/gate");
    vm
}

fn in_docker(world: &World, vm: &Vm) -> Slots {
    let volumes = ["/cache", "/run/gate:/run/gate"];
    let docker = json!({"image": TOOLS, "helper_image": TOOLS, "pull_policy": ["if-not-present"], "volumes": volumes,
"wait_for_services_timeout": -1});
    Slots::prepare(world.way_to_agent(vm), json!({"docker": docker}), json!({"slots": 64}))
}

fn fill(folder: &str, file: &str) -> String {
    format!("fallocate -l $(($(stat -f -c '%a * %S' {folder}) - 15000000)) {folder}/{file}")
}

#[test]
fn neighbours_cannot_reach_each_other_and_one_failed_clean_up_ends_no_other_job() {
    with_hosts(Image::PLAIN, |world| {
        let vm = boot(world);
        world.on_host(&vm, r#"sed -i 's|{|{ "cgroup-parent": "/ours",|' /etc/docker/daemon.json"#);
        let mut slots = in_docker(world, &vm);
        let serve = ["echo page >/tmp/index.html; httpd -h /tmp", "touch /cache/first", "echo at $(hostname -i)"];
        let mut server = slots.begin(0, &[&serve.join("; "), AWAIT_GO, "wget -qO- localhost"]);
        let address = server.prints("at ");
        assert_eq!(world.on_host(&vm, &format!("curl -sf {address}")), "page");

        let reach = format!("timeout 2 wget -qO- {address} || echo unreachable");
        let mut prober = slots.begin(63, &["test ! -e /cache/first", "echo at $(hostname -i)", &reach]);
        prober.prints("unreachable");
        // All 64 fit into the range that Docker would have given the first.
        assert_eq!(
            [&address, &prober.prints("at ")].map(|it| it.rsplit_once('.').unwrap().0),
            ["172.18.0", "172.18.252"]
        );
        let parents = "docker inspect --format {{.HostConfig.CgroupParent}} $(docker ps --quiet --filter name=slot0)";
        assert_eq!(world.on_host(&vm, parents), "/ours/spotrunner/slot0\n/ours/spotrunner/slot0");
        slots.passes(prober);

        let services = json!({"services": [{"name": TOOLS, "command": ["sh", "-c", "yes | head -c 1000000; touch /run/gate/said"]}]});
        let mut noisy = slots.start(slots.job(
            1,
            &["until [ -e /run/gate/said ]; do sleep 0.1; done", "echo said", AWAIT_GO],
            services,
        ));
        noisy.prints("said");
        let kept = world.on_host(&vm, "du -cm /var/lib/docker/containers/*/*json.log* | tail -n 1 | cut -f 1");
        assert!((1..25).contains(&kept.parse().unwrap()), "{kept} MB");
        assert_eq!(slots.release(&noisy), None);

        let mut stuck = slots.begin(1, &["echo started", AWAIT_GO]);
        stuck.prints("started");
        let borrow =
            format!("docker create --volume $(docker volume ls --quiet --filter name=slot1):/held {TOOLS} true");
        world.on_host(&vm, &borrow);
        for _ in 0..2 {
            assert_has(&slots.release(&stuck).expect("the builder is unfit"), &["cleaning up"]);
        }
        world.on_host(&vm, GO);
        server.prints("page");
        assert_eq!(server.outcome(), json!(spotrunner_job::Outcome::Success));
    });
}

#[test]
fn a_builder_that_is_never_empty_prunes_only_what_no_job_uses_and_is_then_unfit() {
    with_hosts(Image { docker_disk: "200m", ..Image::PLAIN }, |world| {
        let vm = boot(world);
        let mut slots = in_docker(world, &vm);
        world
            .on_host(&vm, "for name in running starting unused; do docker import /run/test-host/tools.tar $name; done");
        let script = ["touch /cache/kept", "echo started", AWAIT_GO, "test -e /cache/kept"];
        let mut running = slots.start(slots.job(0, &script, json!({"image": {"name": "running"}})));
        running.prints("started");
        let images = || world.on_host(&vm, "docker images --format {{.Repository}} | sort | xargs");

        let filler = slots.begin(1, &[&fill("/cache", "large")]);
        slots.passes(filler);
        assert_eq!(world.on_host(&vm, "find /var/lib/docker/volumes -name large"), "");
        assert_eq!(images(), "running spotrunner-test/tools starting unused");

        // Its own image has no container while its service's registry keeps silent.
        let mut last = slots.begin(1, &["true"]);
        last.outcome();
        let registry = TcpListener::bind((GATEWAY, 0)).unwrap();
        let services = [json!({"name": format!("{}/slow", registry.local_addr().unwrap())})];
        let mut starting =
            slots.start(slots.job(2, &["true"], json!({"image": {"name": "starting"}, "services": services})));
        starting.connection.next_unless(|log| log.contains("for starting"));
        world.on_host(&vm, &fill("/var/lib/docker", "beyond-pruning"));
        assert_has(&slots.release(&last).expect("the builder is unfit"), &["google-disk-size"]);
        assert_eq!(images(), "running spotrunner-test/tools starting");

        world.on_host(&vm, &format!("rm /var/lib/docker/beyond-pruning; {GO}"));
        assert_eq!(slots.release(&starting), None);
        slots.passes(running);
    });
}

fn without_docker(world: &World, vm: &Vm, options: &str, settings: Value, setup: Value) -> Slots {
    world.on_host(vm, &format!("systemctl stop docker.socket docker.service; {}", restart_agent(vm, options)));
    Slots::prepare(world.way_to_agent(vm), settings, setup)
}

#[test]
fn an_instance_job_runs_as_the_login_in_its_home_and_leaves_no_process() {
    with_hosts(Image::COS, |world| {
        let vm = boot(world);
        let setup = json!({
            "slots": 2, "patience": {"secs": 60, "nanos": 0}, "ready_command": "touch /run/ready",
            "sysctls": {"net.ipv4.ip_default_ttl": "77"},
        });
        let mut slots = without_docker(world, &vm, "", json!({}), setup);
        let daemon = |seconds| format!("setsid sleep {seconds} >/dev/null 2>&1 & echo started");
        let mut neighbour = slots.begin(0, &[&daemon(7000), AWAIT_GO]);
        neighbour.prints("started");
        let mut job = slots.begin(
            1,
            &[
                "test -e /run/ready; cp /bin/true ./true; ./true",
                "echo as $(id -un) $PWD $(cat /proc/self/oom_score_adj /proc/sys/net/ipv4/ip_default_ttl)",
                &format!("ls {AGENT_HOME}/state || echo kept out"),
                &format!("grep /vm{}/spotrunner/slot1 /proc/self/cgroup", vm.id),
                &daemon(7001),
                "until [ -e /run/gate/seen ]; do sleep 0.1; done",
            ],
        );
        assert_eq!(job.prints("as "), "worker /home/worker/builds/token/1/project-1 0 77");
        job.prints("kept out");
        let daemons = || {
            world.on_host(
                &vm,
                "cat /proc/[0-9]*/cmdline 2>/dev/null | tr -d '\\0' | grep -o 'sleep700[01]' | sort | xargs",
            )
        };
        wait_until("both daemons", || daemons() == "sleep7000 sleep7001");
        world.on_host(&vm, "touch /run/gate/seen");
        assert_has(&slots.passes(job), &["Using the instance executor"]);
        assert_eq!(daemons(), "sleep7000");
        world.on_host(&vm, GO);
        slots.passes(neighbour);
        assert_eq!(daemons(), "");
    });
}

#[test]
fn an_instance_gets_git_and_is_pruned_and_wiped() {
    with_hosts(Image::PLAIN, |world| {
        let vm = boot(world);
        let apt = r#"#!/bin/sh\ncase " $* " in *" install git "*) mv /run/git /usr/bin/git;; esac\n"#;
        let lose_git =
            format!("mv /usr/bin/git /run; rm -f /usr/local/bin/git; printf '{apt}' >/usr/local/bin/apt-get");
        let small_disk = "mkdir -p /srv; mount -t tmpfs -o size=100m,mode=755 tmpfs /srv; touch /srv/operators";
        world.on_host(&vm, &format!("{lose_git}; chmod +x /usr/local/bin/apt-get; {small_disk}"));
        let settings = json!({"builds_dir": "/srv/builds", "cache_dir": "/srv/cache"});
        let mut slots = without_docker(world, &vm, "--abandoned-after-seconds 5", settings, json!({"slots": 2}));
        let files = || world.on_host(&vm, "find /srv -type f ! -path '*.tmp/*' -printf '%f\\n' | sort | xargs");

        let more = json!({"cache": [{"key": "key", "paths": ["kept"]}]});
        let mut neighbour = slots.start(slots.job(0, &["git --version; touch kept; echo started", AWAIT_GO], more));
        neighbour.prints("started");
        let filler = slots.begin(1, &[&fill(".", "large")]);
        slots.passes(filler);
        assert_eq!(files(), "kept operators");

        world.on_host(&vm, GO);
        neighbour.outcome();
        assert_eq!(files(), "cache.zip kept operators");
        drop((neighbour, slots));
        wait_until("the mark", || world.google.compute.vms()[0].guest_attributes.contains_key("spotrunner/abandoned"));
        assert_eq!(files(), "operators");
    });
}
