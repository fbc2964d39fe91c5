//! `docker-autoscaler` and `instance` runners, whose builders are made from an instance group's template.

use std::{fs, path::Path};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use spotrunner_sandbox::{
    Account,
    compute::{Call, Group},
};

use crate::{
    admin::{Api, exchange, operator},
    harness::{FakeJob, PROGRAM, Status, TOKEN, World, docker, docker::output_of, wait_for, wait_until},
    host::{Image, with_hosts},
    scene::{LISTEN, ZONE, assert_has, machine},
    shapes::assert_made_with,
};

const TEMPLATES: &str = "https://www.googleapis.com/compute/v1/projects/builds/global/instanceTemplates";
const WARM: &str = "policy = [{ idle_count = 1, idle_time = '10m' }]";

fn template(machine_type: &str) -> Value {
    let disk = json!({ "sourceImage": "projects/builds/global/images/family/own", "diskType": "pd-ssd" });
    json!({
        "machineType": machine_type,
        "disks": [{ "boot": true, "autoDelete": true, "initializeParams": disk }],
        "networkInterfaces": [{ "network": "global/networks/default", "accessConfigs": [{ "type": "ONE_TO_ONE_NAT" }] }],
        "labels": { "team": "ci", "tier": "low" },
        "tags": { "items": ["own"] },
        "metadata": { "items": [{ "key": "kept", "value": "1" }, { "key": "mirror", "value": "old" }] },
    })
}

impl World {
    /// A config whose `keys` begin in `[runners.autoscaler]`. Its group is empty, and has the template `first`.
    pub fn autoscaler(&self, executor: &str, keys: &str) -> String {
        self.google.compute.change(|conditions| {
            conditions.templates.insert("first".into(), template("n2-standard-2"));
            conditions.templates.insert("second".into(), template("n2-standard-8"));
        });
        self.set_group(ZONE, Value::Null);
        let group = format!("plugin_config = {{ name = 'ci', project = 'builds', zone = '{ZONE}' }}");
        format!(
            "concurrent = 4\n{LISTEN}{}[runners.autoscaler]\nplugin = 'googlecloud'\n{group}\n{keys}\n",
            self.runner(executor)
        )
    }

    pub fn set_group(&self, place: &str, more: Value) {
        let group = Group { place: place.into(), template: "first".into(), more };
        self.google.compute.change(|conditions| drop(conditions.groups.insert("ci".into(), group)));
    }
}

/// Names the sandbox's key, so that only it can work.
pub fn with_own_key(world: &World, config: &str) -> String {
    fs::rename(world.path("key.json"), world.path("own.json")).unwrap();
    fs::write(world.path("key.json"), Account::new().unwrap().key_file()).unwrap();
    config.replace("name = 'ci'", &format!("name = 'ci', credentials_file = {:?}", world.path("own.json")))
}

#[test]
fn each_executor_runs_jobs_under_its_own_name_with_the_listed_permissions() {
    for executor in ["docker-autoscaler", "instance"] {
        let world = World::new();
        world.write_config(&world.autoscaler(executor, "max_use_count = 1\nconnector_config.username = 'ann'"));
        let listed = world.listed_permissions(&["required"]);
        world.grant_only(&listed);
        let _manager = world.restart();
        let job = world.succeeded(world.enqueue(FakeJob::new(["true"])));
        assert_has(&job.log(), &["standard n2-standard-2 in europe-north1-a"]);
        assert_eq!(world.gitlab.runner(TOKEN).last_request["info"]["executor"], executor);
        let vm = world.vm_of(job.id);
        assert_made_with(&vm, &[("/labels/team", json!("ci")), ("/tags/items", json!(["docker-machine", "own"]))]);
        assert!(vm.metadata("ssh-keys").unwrap().starts_with("ann:"));
        world.has_vms(0);
        let demanded = world.google.account.rights.demanded();
        let of_groups = Vec::from_iter(demanded.iter().filter(|name| name.contains("Group")));
        assert_eq!(of_groups, ["compute.instanceGroupManagers.get"]);
    }
}

#[test]
fn an_instance_job_gets_the_environment_of_an_ssh_session() {
    with_hosts(Image::PLAIN, |world| {
        let keys = format!("capacity_per_instance = 2\nconnector_config.username = 'ann'\n{WARM}");
        world.write_config(&world.autoscaler("instance", &keys));
        let manager = world.restart_over_ssh();
        manager.has_builders("idle", 1);
        let environment =
            r#"printf '# Java\nexport JAVA_OPTS=-a $b\nPATH="/opt/bin:/usr/bin:/bin"\n' >/etc/environment"#;
        world.on_host(&world.has_vms(1)[0], environment);
        let job = world.succeeded(world.enqueue(FakeJob::new([r#"echo "$(id -un) $JAVA_OPTS $PATH $SUDO_USER.""#])));
        assert_eq!(job.lines_equal_to("ann -a $b /opt/bin:/usr/bin:/bin ."), 1, "{}", job.log());
    });
}

#[test]
fn docker_is_not_touched_until_instance_ready_command_has_passed() {
    with_hosts(Image::PLAIN, |world| {
        let command = r#"connector_config.username = 'ann'
            instance_ready_command = "echo $(id -un) \"$PWD\" 'a $HOME' >/tmp/asked; test -e /run/ready""#;
        world.write_config(
            &world.autoscaler("docker-autoscaler", &format!("{command}\n{}", docker::table_without_loading())),
        );
        let _manager = world.restart_over_ssh();
        let (job, vm) = (world.enqueue(FakeJob::new(["true"])), world.agent_starts_on(0));
        wait_until("the command to be tried", || {
            world.on_host(&vm, "cat /tmp/asked || true") == "ann /home/ann a $HOME"
        });
        let is_set_up = || world.on_host(&vm, "iptables -t mangle -S").contains("TCPMSS");
        assert!(!is_set_up());
        world.on_host(&vm, "touch /run/ready");
        world.succeeded(job);
        assert!(is_set_up());
    });
}

#[test]
fn a_regional_group_gives_its_zones_main_version_machine_types_and_overrides() {
    let world = World::new();
    let config = world.autoscaler("docker-autoscaler", WARM).replace(ZONE, "europe-west1");
    let version =
        |name: &str, size: Value| json!({ "instanceTemplate": format!("{TEMPLATES}/{name}"), "targetSize": size });
    let selections = json!({
        "a": { "rank": 2, "machineTypes": ["e2-standard-4"] },
        "b": { "rank": 1, "machineTypes": ["n2-standard-4", "n2d-standard-4"] },
    });
    world.set_group(
        "europe-west1",
        json!({
            "instanceTemplate": format!("{TEMPLATES}/gone"),
            "versions": [version("canary", json!({ "fixed": 1 })), version("second", json!({ "calculated": 2 }))],
            "instanceFlexibilityPolicy": { "instanceSelections": selections },
            "allInstancesConfig": { "properties": { "labels": { "tier": "high" }, "metadata": { "mirror": "new" } } },
        }),
    );
    world.google.compute.change(|it| it.sold_out = vec!["n2-standard-4".into(), "europe-west1-b".into()]);
    let _manager = world.start(&config);
    let vm = &world.has_vms(1)[0];
    assert_made_with(
        vm,
        &[
            ("/machineType", json!("zones/europe-west1-c/machineTypes/n2d-standard-4")),
            ("/labels/team", json!("ci")),
            ("/labels/tier", json!("high")),
        ],
    );
    assert_eq!([vm.metadata("kept"), vm.metadata("mirror")], [Some("1"), Some("new")]);
}

#[test]
fn own_zones_machine_types_and_spot_apply_to_the_groups_template() {
    let world = World::new();
    let own =
        "zones = ['europe-west4-a', 'europe-west4-b']\nmachine_types = ['n2-standard-2', 'n4-standard-2']\nspot = true";
    world.google.compute.change(|it| it.sold_out = vec!["n2-standard-2".into(), "europe-west4-a".into()]);
    let _manager = world.start(&world.autoscaler("instance", &format!("{WARM}\n[runners.spotrunner]\n{own}")));
    assert_made_with(
        &world.has_vms(1)[0],
        &[
            ("/machineType", json!("zones/europe-west4-b/machineTypes/n4-standard-2")),
            ("/disks/0/initializeParams/diskType", json!("zones/europe-west4-b/diskTypes/hyperdisk-balanced")),
            ("/scheduling/provisioningModel", json!("SPOT")),
        ],
    );
}

#[test]
fn builders_outlast_a_restart_and_are_replaced_when_the_group_has_changed() {
    let world = World::new();
    let manager = world.start(&world.autoscaler("docker-autoscaler", &format!("max_instances = 1\n{WARM}")));
    let first = world.vm_of(world.passes_a_job());
    manager.stop(Signal::SIGTERM);
    // Its size is gitlab-runner's business.
    world.set_group(ZONE, json!({ "targetSize": 3 }));
    let mut manager = world.restart();
    assert_eq!(world.vm_of(world.passes_a_job()).id, first.id);

    let versions = json!([{ "instanceTemplate": format!("{TEMPLATES}/second") }]);
    let relabelled =
        json!({ "versions": versions, "allInstancesConfig": { "properties": { "labels": { "tier": "high" } } } });
    for (group, tier) in [(json!({ "versions": versions }), "low"), (relabelled, "high")] {
        let earlier = world.has_vms(1).remove(0);
        manager.stop(Signal::SIGTERM);
        world.set_group(ZONE, group);
        manager = world.restart();
        world.loses(&earlier);
        let large = json!(format!("zones/{ZONE}/machineTypes/n2-standard-8"));
        assert_made_with(&world.vm_of(world.passes_a_job()), &[("/machineType", large), ("/labels/tier", json!(tier))]);
    }
}

#[test]
fn a_group_that_is_missing_or_unfit_makes_no_vm_and_takes_no_job() {
    let world = World::new();
    let (compute, job) = (&world.google.compute, world.enqueue(FakeJob::new(["true"])));
    let config = world.autoscaler("instance", "");
    let regional = json!({ "versions": [{ "instanceTemplate": format!("{TEMPLATES}/first").replace("global", "regions/europe-north1") }] });
    let manager = world.start(&config.replace(ZONE, "europe-north1"));
    assert_has(&manager.logs("ci in europe-north1 does not exist"), &["a group in a single zone needs that zone"]);
    manager.stop(Signal::SIGTERM);

    world.set_group(ZONE, regional);
    let manager = world.start(&format!("{config}[runners.spotrunner]\nzones = ['us-east1-b']"));
    manager.logs("is for europe-north1, so no VM can be made in us-east1-b");
    manager.stop(Signal::SIGTERM);

    compute.change(|conditions| drop(conditions.families.insert("own".into(), "windows-2025".into())));
    let manager = world.start(&config);
    manager.logs("is Windows, which is not supported");
    assert_eq!((compute.calls(Call::Insert), world.gitlab.job(job).status), (0, Status::Pending));
    compute.change(|conditions| conditions.families.clear());
    world.succeeded(job);
}

#[test]
fn credentials_file_serves_the_manager_and_the_machine_commands() {
    let world = World::new();
    let _manager = world.start(&with_own_key(&world, &world.autoscaler("docker-autoscaler", WARM)));
    let vm = world.vm_of(world.passes_a_job());
    let status = world.complete(&mut world.spotrunner(&["machine", "status", &vm.name]));
    assert_eq!(status.stdout.trim(), "Running", "{}", status.stderr);
}

#[test]
fn builders_are_deleted_with_their_own_credentials_after_their_runner_has_left_the_file() {
    let world = World::new();
    let manager = world.start(&with_own_key(&world, &world.autoscaler("docker-autoscaler", WARM)));
    manager.has_builders("idle", 1);
    manager.stop(Signal::SIGTERM);
    let _manager = world.start(&world.runner_as("other", "glrt-other", "shell"));
    world.has_vms(0);
}

#[test]
fn a_builder_whose_credentials_file_is_gone_names_it() {
    let world = World::new();
    let manager = world.start(&with_own_key(&world, &world.autoscaler("docker-autoscaler", WARM)));
    manager.has_builders("idle", 1);
    manager.stop(Signal::SIGTERM);
    fs::remove_file(world.path("own.json")).unwrap();
    let manager = world.start(&world.runner_as("other", "glrt-other", "shell"));
    assert_has(&manager.logs("credentials_file is gone"), &["own.json"]);
}

#[test]
fn a_reload_does_not_retire_a_working_runner_for_a_mistake() {
    let world = World::new();
    let config = world.autoscaler("instance", WARM) + &world.runner_as("other", TOKEN, "shell");
    let manager = world.start(&config);
    manager.has_builders("idle", 1);
    world.write_config(&config.replace("idle_count = 1", "idle_count = 1, timezone = 'Europe/Helsinky'"));
    assert_has(&manager.logs("Keeping the old configuration"), &["Helsinky"]);
}

#[test]
fn a_runner_that_never_worked_keeps_no_other_from_being_removed() {
    let world = World::new();
    let kept = world.autoscaler("instance", "policy = [{ timezone = 'Helsinky' }]")
        + &world.runner_as("other", TOKEN, "shell");
    let manager = world.start(&(kept.clone() + &world.runner_as("test-large", "glrt-large", "shell")));
    let api = Api::of(&world, &manager);
    let has_pools = |count| api.until("/pools", |answer| answer["pools"].as_array().unwrap().len() == count);
    has_pools(2);
    world.write_config(&kept);
    output_of(&mut operator(&world, "reload"));
    has_pools(1);
}

#[test]
fn a_credentials_file_that_is_no_key_is_named_and_not_quoted() {
    let world = World::new();
    let config = with_own_key(&world, &world.autoscaler("instance", ""));
    fs::write(world.path("own.json"), r#"{ "type": "service_account", "private_key": ["s3cr3t"] }"#).unwrap();
    let manager = world.start(&config);
    assert_has(&manager.logs("own.json is not a credentials file"), &["credentials_file"]);
    assert!(!manager.log().contains("s3cr3t"));
}

#[test]
fn the_operator_is_told_of_slots_and_in_the_files_own_keys() {
    let world = World::new();
    let keys = "capacity_per_instance = 2\nmax_instances = 2\npolicy = [{ idle_count = 3, idle_time = '10m' }]";
    let manager = world.start(&world.autoscaler("instance", keys));
    manager.logs("the pool keeps 3 free slots");
    let wants = |builders| {
        let line = format!("spotrunner_idle_target{{pool=\"test\"}} {builders}\n");
        wait_until(&line, || {
            exchange(&Api::of(&world, &manager).address, "GET /metrics", &[], "").body.contains(&line)
        });
    };
    wants(2);
    world.begin(FakeJob::new(["echo started", "sleep 600"]));
    wants(1);
    let say = |command| output_of(&mut operator(&world, command));
    assert_has(&say("pools"), &["3 free slots (idle_count)", "the pool has max_instances = 2"]);
    assert_has(&say("scale test 1"), &["test keeps 1 free slot, by override"]);
}

#[test]
fn scale_throttle_spaces_the_orders_after_its_burst() {
    let world = World::new();
    let keys = "scale_throttle = { limit = 1, burst = 2 }\npolicy = [{ idle_count = 4 }]";
    let started = chrono::Utc::now();
    let _manager = world.start(&world.autoscaler("instance", keys));
    let last = world.has_vms(4).iter().map(|vm| vm.created_at).max().unwrap();
    assert!((last - started).num_milliseconds() >= 2000, "{started} {last}");
}

#[test]
fn an_order_that_is_withdrawn_before_its_turn_costs_no_call() {
    let world = World::new();
    let keys = "scale_throttle = { limit = 1, burst = 1 }\npolicy = [{ idle_count = 60 }]";
    let manager = world.start(&world.autoscaler("instance", &format!("max_instances = 60\n{keys}")));
    let calls = |call| world.google.compute.calls(call);
    wait_until("a queue of orders", || calls(Call::Insert) > 0 && manager.metric("builders", "booting") > 40.0);
    assert_eq!(world.complete(&mut world.spotrunner(&["drain", "--wait"])).code, 0);
    assert!(calls(Call::Delete) < 30 && world.google.compute.vms().is_empty(), "{}", calls(Call::Delete));
}

#[test]
fn delete_instances_on_shutdown_empties_only_its_own_pool() {
    let world = World::new();
    let kept = world.runner_as("kept", TOKEN, "docker+machine") + &machine(&[], "IdleCount = 1");
    let manager =
        world.start(&(world.autoscaler("instance", &format!("delete_instances_on_shutdown = true\n{WARM}")) + &kept));
    manager.has_builders("idle", 2);
    manager.stop(Signal::SIGTERM);
    let left = wait_for("one VM", || Some(world.google.compute.vms()).filter(|vms| vms.len() == 1));
    assert_eq!(left[0].body["labels"]["spotrunner-pool"], "kept");
}

#[test]
fn use_common_build_dir_leaves_the_token_and_slot_out_of_the_path() {
    for (is_common, depth) in [(true, "2"), (false, "4")] {
        let world = World::new();
        let keys = format!("max_use_count = 1\n[runners.instance]\nuse_common_build_dir = {is_common}");
        let _manager = world.start(&world.autoscaler("instance", &keys));
        let job = FakeJob::new([r#"echo "${CI_PROJECT_DIR#$CI_BUILDS_DIR/}" | tr / '\n' | wc -l"#]);
        assert_eq!(world.succeeded(world.enqueue(job)).lines_equal_to(depth), 1);
    }
}

#[test]
fn register_takes_a_template_or_asks_for_the_group() {
    let world = World::new();
    let config = world.autoscaler("instance", WARM);
    fs::write(world.path("template.toml"), &config[config.find("[[runners]]").unwrap()..]).unwrap();
    fs::write(world.path("answers"), "\nasked\ndocker-autoscaler\nalpine\nci\nbuilds\neurope-west1\n").unwrap();
    let register = |more: &[&str]| {
        let mut command = world.spotrunner(&["register", "-u", &world.gitlab.url(), "-t", TOKEN]);
        command.args(more).current_dir(world.path("")).stdin(fs::File::open(world.path("answers")).unwrap());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    register(&["-n", "--template-config", "template.toml"]);
    register(&[]);
    assert_has(&register(&["-n", "--executor", "instance"]), &["takes no job until its [runners.autoscaler]"]);
    assert_has(
        &world.complete(&mut world.spotrunner(&["check"])).stdout,
        &["\"test\" (instance)", "always 1 idle", "\"asked\" (docker-autoscaler)", "group ci in europe-west1,"],
    );
}

#[test]
fn demo_rehearses_both_executors_without_asking_for_their_groups() {
    let world = World::new();
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/autoscaler.toml");
    let mut command = std::process::Command::new(PROGRAM);
    command.arg("demo").arg("--config").arg(example).env("TMPDIR", world.path("work"));
    let mut demo = world.spawn(command.envs(world.google.environment()));
    assert!(demo.exit().success());
    assert_has(&demo.log(), &["Spot n2-standard-4 in europe-north1-a", "standard e2-standard-2", "6 jobs passed"]);
    assert_eq!(world.google.compute.calls(Call::Group), 0);
}
