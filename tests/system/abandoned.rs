//! Builders that no manager looks after: their run limit, their marks, and the commands that find them.

use chrono::TimeDelta;
use nix::sys::signal::Signal;
use serde_json::json;
use spotrunner_sandbox::compute::{Call, Power};

use crate::{
    harness::{World, wait_until},
    scene::{ZONE, assert_has},
};

fn plant(world: &World, name: &str, manager: &str, mark: Option<&str>, console: &str) {
    let labels = json!({"spotrunner-manager": manager, "spotrunner-pool": "old"});
    let metadata = json!({"items": [{"key": "enable-guest-attributes", "value": "TRUE"}]});
    world.google.compute.plant(
        "builds",
        ZONE,
        json!({"name": name, "labels": labels, "metadata": metadata}),
        TimeDelta::hours(1),
    );
    world.google.compute.mark(name, mark, console);
}

fn names(world: &World) -> Vec<String> {
    world.google.compute.vms().into_iter().map(|vm| vm.name).collect()
}

#[test]
fn the_run_limit_deletes_a_running_builder_and_never_a_stopped_one() {
    let world = World::new();
    let compute = &world.google.compute;
    let manager = world.start(&world.pool(&[], "IdleCount = 2\nIdleTime = 600"));
    manager.has_builders("idle", 2);
    manager.stop(Signal::SIGKILL);
    let [running, stopped] = world.has_vms(2).try_into().unwrap();
    compute.stop(&stopped.name);
    wait_until("it to stop", || compute.vms()[1].power == Power::Terminated);
    compute.pass_time(TimeDelta::hours(24));
    world.loses(&running);
    assert_eq!(compute.vms().iter().map(|vm| (vm.id, vm.ends_at)).collect::<Vec<_>>(), [(stopped.id, None)]);
}

#[test]
fn a_stray_is_deleted_once_it_is_marked_as_abandoned() {
    let world = World::new();
    plant(&world, "in-use", "one", Some("spotrunner/agent"), "");
    plant(&world, "in-use-by-console", "one", None, "spotrunner: agent started\n");
    plant(&world, "of-another", "two", Some("spotrunner/abandoned"), "");
    plant(&world, "by-attribute", "one", Some("spotrunner/abandoned"), "");
    plant(&world, "by-console", "one", None, "spotrunner: agent started\nspotrunner: builder abandoned\n");
    let manager = world.start(&format!("spotrunner.manager_id = \"one\"\n{}", world.pool(&[], "")));
    wait_until("a second sweep to end", || manager.metric("stray_builders", "") == 2.0);
    assert_eq!(names(&world), ["in-use", "in-use-by-console", "of-another"]);
    assert_eq!(world.google.compute.calls(Call::GuestAttributes), 4);
}

#[test]
fn machine_lists_every_managers_builders_and_removes_one_that_is_named() {
    let world = World::new();
    let manager =
        world.start(&format!("spotrunner.manager_id = \"one\"\n{}", world.pool(&[], "IdleCount = 1\nIdleTime = 600")));
    manager.has_builders("idle", 1);
    let own = names(&world).remove(0);
    plant(&world, "left", "two", Some("spotrunner/abandoned"), "");
    plant(&world, "working", "two", Some("spotrunner/agent"), "");
    world.google.compute.plant("builds", ZONE, json!({"name": "database"}), TimeDelta::hours(1));
    let machine = |arguments: &[&str]| world.complete(world.spotrunner(&["machine"]).args(arguments));

    assert_has(&machine(&["ls", "--all-managers"]).stdout, &["MANAGER", &own, "abandoned"]);
    let listed = machine(&["ls", "--all-managers", "-f", "{{.Name}} {{.Manager}} {{.Pool}} {{.Busy}} {{.Error}}"]);
    assert_eq!(
        listed.stdout,
        format!("{own} one test false \nleft two old false abandoned\nworking two old unknown \n")
    );
    let unused = machine(&["ls", "--all-managers", "-q", "--filter", "manager=two", "--filter", "busy=false"]);
    assert_eq!(unused.stdout, "left\n");

    assert_has(&machine(&["ssh", "left"]).stderr, &["only the manager two has the key"]);
    assert_has(&machine(&["rm", "-y", "database"]).stderr, &["does not exist"]);
    assert_eq!(machine(&["rm", "-y", "left"]).stderr, "");
    assert_has(&machine(&["rm", "-y", "working"]).stderr, &["may have a job"]);
    assert_eq!(names(&world), [&own, "database"]);
}
