//! `spotrunner machine`, with the manager running and stopped.

use std::{fs, process::Command, time::Duration};

use chrono::TimeDelta;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use spotrunner_sandbox::compute::{Call, CloudFault, Vm};

use crate::{
    harness::{Manager, Ran, World, docker::output_of, wait_until},
    host::{Image, with_hosts},
    scene::{ZONE, assert_has},
};

impl World {
    #[track_caller]
    fn machine(&self, arguments: &[&str]) -> Ran {
        self.complete(self.spotrunner(&["machine"]).args(arguments))
    }

    #[track_caller]
    fn machine_prints(&self, arguments: &[&str]) -> String {
        let ran = self.machine(arguments);
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        ran.stdout
    }

    #[track_caller]
    fn machine_refuses(&self, arguments: &[&str], why: &str) {
        let ran = self.machine(arguments);
        assert!(ran.code != 0 && ran.stderr.contains(why), "{arguments:?} gave {}: {}", ran.code, ran.stderr);
    }

    /// A manager, its job, that job's builder and an idle one.
    fn busy_and_idle(&self) -> (Manager, u64, Vm, Vm) {
        let manager = self.start(&self.pool(&["engine-label=team=web"], "IdleCount = 1\nIdleTime = 600"));
        let job = self.begin(self.held_job("a"));
        has_booted(&manager, 2);
        let busy = self.vm_of(job);
        let idle = self.has_vms(2).into_iter().find(|vm| vm.id != busy.id).unwrap();
        (manager, job, busy, idle)
    }

    fn has_vm(&self, name: &str) -> bool {
        self.google.compute.vms().iter().any(|vm| vm.name == name)
    }
}

#[track_caller]
fn has_booted(manager: &Manager, count: usize) {
    wait_until(&format!("{count} builders to boot"), || manager.log().matches("Machine created").count() == count);
}

#[test]
fn ls_has_docker_machines_columns_filters_and_templates() {
    let world = World::new();
    assert_eq!(world.machine_prints(&["ls"]), "NAME   ACTIVE   DRIVER   STATE   URL   SWARM   DOCKER   ERRORS\n");
    assert!(!world.path("state").exists());
    let (manager, _, busy, idle) = world.busy_and_idle();
    let mut names = [busy.name.as_str(), &idle.name];
    names.sort();
    let both = format!("{}\n{}\n", names[0], names[1]);
    let table = world.machine_prints(&["ls"]);
    let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row, [names[0], "-", "google", "Running", "tcp://127.0.0.1:2376", "-"]);
    assert_eq!(table.find("STATE"), table.lines().nth(2).unwrap().find("Running"));

    let (is_idle, only_idle) = (format!("name={}$", idle.name), format!("{}\n", idle.name));
    let cases: [(&[&str], &str); 9] = [
        (&[], &both),
        (&["state=running", "DRIVER=Google", "label=team=web", "pool=test"], &both),
        (&["state=Stopped", "state=Running"], &both),
        (&[&is_idle, "state=Running"], &only_idle),
        (&["busy=false"], &only_idle),
        (&[&is_idle, "state=Stopped"], ""),
        (&["driver=amazonec2"], ""),
        (&["label=team=api"], ""),
        (&["swarm=master"], ""),
    ];
    for (filters, expected) in cases {
        let filters = filters.iter().flat_map(|filter| ["--filter", filter]);
        assert_eq!(world.machine_prints(&Vec::from_iter(["ls", "-q"].into_iter().chain(filters))), expected);
    }
    let format = r#"{{.Name}}\t{{if eq .State "Running"}}{{.IP}}{{end}} {{.Busy}}"#;
    assert_eq!(
        world.machine_prints(&["ls", "--filter", &is_idle, "-f", format]),
        format!("{}\t127.0.0.1 false\n", idle.name)
    );
    let zones = world.machine_prints(&["ls", "--filter", &is_idle, "--format", r"table {{ .Zone }}\t{{ .Pool }}"]);
    assert_eq!(zones, "ZONE              POOL\neurope-north1-a   test\n");
    world.machine_refuses(&["ls", "-f", "{{.Nmae}}"], "not one of Active,");
    world.machine_refuses(&["ls", "-f", "{{.Name"], "not a Go template");
    world.machine_refuses(&["ls", "--filter", "colour=red"], "the keys are name");
    world.machine_refuses(&["ls", "--filter", "name=("], "regex");

    assert_eq!(world.machine_prints(&["ip", &busy.name, &idle.name]), "127.0.0.1\n127.0.0.1\n");
    let inspected: Value = serde_json::from_str(&world.machine_prints(&["inspect", &busy.name])).unwrap();
    assert_eq!(
        [&inspected["Driver"]["Zone"], &inspected["Driver"]["Preemptible"], &inspected["Busy"]],
        [&json!(ZONE), &json!(true), &json!(true)]
    );
    assert_eq!(
        world.machine_prints(&["inspect", "-f", "{{.Driver.IPAddress}} {{json .Pool}}", &idle.name]),
        "127.0.0.1 \"test\"\n"
    );
    world.machine_refuses(&["ip", &busy.name, "nobody"], "\"nobody\" does not exist");

    manager.stop(Signal::SIGKILL);
    world.google.compute.stop(&idle.name);
    wait_until("it to show as stopped", || world.machine_prints(&["status", &idle.name]) == "Stopped\n");
    world.machine_refuses(&["ip", &idle.name], "is not running");
    world.machine_refuses(&["ssh", &idle.name], "is not running");
    world.google.compute.preempt(&busy.name, Duration::ZERO);
    wait_until("it to show as gone", || world.machine_prints(&["status", &busy.name]) == "\n");
    world.google.compute.fail(Call::Get, CloudFault::MissingPermission, 2);
    assert_has(
        &world.machine_prints(&["ls", "-f", "{{.State}}: {{.Error}}"]),
        &["Error: Required 'compute.instances.get'"],
    );
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut unanswered = world.spotrunner(&["machine", "ls", "-t", "1", "-f", "{{.State}}"]);
    unanswered.env("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", format!("http://{}/", silent.local_addr().unwrap()));
    assert_eq!(world.complete(&mut unanswered).stdout, "Timeout\nTimeout\n");
    // Names alone need neither the config nor the cloud.
    fs::remove_file(world.path("config.toml")).unwrap();
    fs::remove_file(world.path("key.json")).unwrap();
    assert_eq!(world.machine_prints(&["ls", "-q"]), both);
}

#[test]
fn rm_goes_through_a_running_manager_and_spares_a_busy_builder_unless_forced() {
    let world = World::new();
    let (_manager, job, busy, idle) = world.busy_and_idle();
    assert_has(&world.machine_prints(&["rm", &idle.name]), &["Are you sure?"]);
    assert!(world.has_vm(&idle.name));

    let ran = world.machine(&["rm", "-y", &busy.name, &idle.name]);
    assert_eq!((ran.code, world.has_vm(&busy.name), world.has_vm(&idle.name)), (1, true, false));
    assert!(ran.stdout.ends_with(&format!("\nSuccessfully removed {}\n", idle.name)), "{}", ran.stdout);
    assert_has(&ran.stderr, &[&busy.name, "running a job", "--force"]);

    assert_has(
        &world.machine_prints(&["rm", "-f", "nobody", &busy.name]),
        &[&format!("Successfully removed {}", busy.name)],
    );
    assert!(!world.has_vm(&busy.name));
    assert_eq!(world.finished(job).failure_reason.as_deref(), Some("runner_system_failure"));
    world.passes_a_job();
}

#[test]
fn rm_works_on_a_stopped_managers_store_and_the_next_start_carries_on() {
    let world = World::new();
    let (manager, job, busy, idle) = world.busy_and_idle();
    manager.stop(Signal::SIGTERM);
    // As under systemd, the folder belongs to another user than the one who runs the commands.
    output_of(Command::new("chown").args(["-R", "nobody"]).arg(world.path("state")));
    world.machine_refuses(&["rm", "-y", &busy.name], "running a job");

    world.google.compute.fail(Call::Delete, CloudFault::MissingPermission, 1);
    world.machine_refuses(&["rm", "-y", &idle.name], "compute.instances.delete");
    assert_has(&world.machine_prints(&["ls"]), &["being deleted"]);
    world.google.compute.fail(Call::Delete, CloudFault::Unavailable, 1);
    fs::write(world.path("answer"), "Y\r\n").unwrap();
    let answered =
        world.spotrunner(&["machine", "rm", &idle.name]).stdin(fs::File::open(world.path("answer")).unwrap()).output();
    assert!(answered.unwrap().status.success() && !world.has_vm(&idle.name));
    assert_eq!(world.machine_prints(&["ls", "-q"]), format!("{}\n", busy.name));

    world.machine_prints(&["rm", "--force", &busy.name]);
    assert_eq!((world.google.compute.vms().len(), world.machine_prints(&["ls", "-q"]).as_str()), (0, ""));
    assert_eq!(output_of(Command::new("find").arg(world.path("state")).args(["!", "-user", "nobody"])), "");
    let _manager = world.restart();
    assert_eq!(world.finished(job).failure_reason.as_deref(), Some("runner_system_failure"));
    assert_eq!(world.starts_of(job), 1);
    world.passes_a_job();
}

#[test]
fn docker_machines_leftovers_are_found_by_name_and_deleted_only_when_asked() {
    let world = World::new();
    let plant = |project: &str, zone: &str, name: &'static str, tag: &str, labels: Value| {
        let body = json!({
            "name": name,
            "machineType": format!("zones/{zone}/machineTypes/n1-standard-1"),
            "tags": { "items": [tag] },
            "labels": labels,
            "networkInterfaces": [{}],
        });
        world.google.compute.plant(project, zone, body, TimeDelta::days(3));
        name
    };
    let current = plant("builds", ZONE, "runner-firstrunn-vm-1700000000-0a1b2c3d", "docker-machine", json!({}));
    let earlier = plant("builds", "us-east1-b", "runner-old-tok8-vm-1600000000-ffffffff", "docker-machine", json!({}));
    let strangers = [
        plant(
            "builds",
            ZONE,
            "runner-firstrunn-vm-1700000001-0a1b2c3d",
            "docker-machine",
            json!({ "spotrunner-manager": "other" }),
        ),
        plant("builds", ZONE, "runner-firstrunn-vm-1700000002-0a1b2c3d", "web", json!({})),
        plant("builds", ZONE, "runner-firstrunn-gpu-1700000000-0a1b2c3d", "docker-machine", json!({})),
        plant("builds", ZONE, "runner-manager", "docker-machine", json!({})),
        plant("elsewhere", ZONE, "runner-firstrunn-vm-1700000003-0a1b2c3d", "docker-machine", json!({})),
    ];
    let manager = world.start(&world.pool(&[], "IdleCount = 1\nIdleTime = 600"));
    has_booted(&manager, 1);
    let own = world.machine_prints(&["ls", "-q"]);
    assert!(own.starts_with("vm-") && own.lines().count() == 1, "{own}");

    let listed = world.machine(&["ls", "--legacy", "-f", "{{.Name}} {{.State}} {{.Zone}} {{.MachineType}}"]);
    assert_eq!(
        listed.stdout,
        format!("{current} Running {ZONE} n1-standard-1\n{earlier} Running us-east1-b n1-standard-1\n")
    );
    assert_has(&listed.stderr, &["1 of these", "token=current"]);
    assert_eq!(world.machine_prints(&["ls", "--legacy", "-q", "--filter", "token=current"]), format!("{current}\n"));
    assert_eq!(world.machine_prints(&["ip", earlier]), "127.0.0.1\n");
    world.machine_refuses(
        &["ssh", earlier],
        &format!("gcloud compute ssh {earlier} --project=builds --zone=us-east1-b"),
    );

    // The first is another manager's builder, which may be named.
    for name in &strangers[1..] {
        world.machine_refuses(&["rm", "-y", name], "does not exist");
    }
    assert!(!world.machine_prints(&[&["rm", "-f"][..], &strangers[1..]].concat()).contains("Successfully"));
    assert_eq!(world.google.compute.calls(Call::Delete), 0);
    world.machine_prints(&["rm", "-y", current, earlier, current]);
    let left: Vec<_> = world.google.compute.vms().into_iter().map(|vm| vm.name).collect();
    assert_eq!(left, [&strangers[..], &[own.trim()]].concat());
}

#[test]
fn ssh_runs_a_command_on_the_pinned_host_and_on_no_other() {
    with_hosts(Image::PLAIN, |world| {
        let gate = "[runners.spotrunner]\nready_command = \"test -e /tmp/open\"";
        let manager = world.start_over_ssh(&[], &format!("IdleCount = 1\nIdleTime = 600\n{gate}"));
        let vm = world.has_vms(1).remove(0);
        // A builder that is stuck in its boot can be entered too.
        wait_until("its agent", || world.google.compute.vms()[0].guest_attributes.contains_key("spotrunner/agent"));
        world.machine_prints(&["ssh", &vm.name, "touch /tmp/open"]);
        has_booted(&manager, 1);
        let ran = world.machine(&["ssh", &vm.name, "hostname", "-s", ";", "echo $USER >&2;", "exit 7"]);
        assert_eq!(
            (ran.code, ran.stdout.trim(), ran.stderr.as_str()),
            (7, world.on_host(&vm, "hostname").as_str(), "spotrunner\n")
        );

        manager.stop(Signal::SIGTERM);
        world.google.compute.fail(Call::Get, CloudFault::Unavailable, 1);
        let mut piped = world.spotrunner(&["machine", "ssh", &vm.name, "-T", "cat"]);
        let piped = piped.stdin(fs::File::open(world.path("config.toml")).unwrap()).output().unwrap();
        assert_eq!(piped.stdout, fs::read(world.path("config.toml")).unwrap());

        let swap = "cd /etc/ssh; cp another_key ssh_host_ed25519_key; cp another_key.pub ssh_host_ed25519_key.pub";
        world.on_host(&vm, &format!("{swap}; systemctl restart login.service"));
        wait_until("the new key to be refused", || {
            let ran = world.machine(&["ssh", &vm.name, "true"]);
            assert_eq!(ran.code, 255);
            ran.stderr.contains("Host key verification failed")
        });
    });
}
