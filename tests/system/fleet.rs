//! The floor, rolling replacement, and several managers under one token.

use std::{collections::BTreeSet, path::Path};

use nix::sys::signal::Signal;
use spotrunner_sandbox::compute::{Call, Vm};

use crate::{
    harness::{Manager, PROGRAM, Status, World, wait_for, wait_until},
    scene::assert_has,
};

fn with_floor(world: &World, floor: u32, options: &[&str], keys: &str) -> String {
    world.pool(options, &format!("[runners.spotrunner]\nmin_builders = {floor}\n{keys}"))
}

fn limited(config: String, limit: u32) -> String {
    config.replace("[runners.machine]", &format!("limit = {limit}\n[runners.machine]"))
}

fn reload(world: &World, manager: &Manager, config: &str) {
    world.write_config(config);
    manager.signal(Signal::SIGHUP);
}

#[track_caller]
fn comes_to_have(world: &World, count: usize, is_new: impl Fn(&Vm) -> bool) {
    wait_until(&format!("{count} VMs, all new"), || {
        let vms = world.google.compute.vms();
        vms.len() == count && vms.iter().all(&is_new)
    });
}

/// From the log: `+` for each builder that became ready, and `-` for each that was sent away.
fn comings_and_goings(manager: &Manager) -> String {
    let mark = |line: &str| {
        [("Machine created", '+'), ("Removing machine", '-')].into_iter().find(|(text, _)| line.contains(text))
    };
    manager.log().lines().filter_map(mark).map(|(_, mark)| mark).collect()
}

#[test]
fn the_floor_counts_busy_builders_and_outlasts_idle_time_and_preemption() {
    let world = World::new();
    let compute = &world.google.compute;
    let manager = world.start(&with_floor(&world, 2, &[], ""));
    manager.has_builders("idle", 2);
    let first = world.begin(world.held_job("all"));
    manager.has_builders("idle", 1);
    assert_eq!(compute.calls(Call::Insert), 2);
    let others = [(); 2].map(|()| world.begin(world.held_job("all")));
    world.has_vms(3);
    world.release("all");
    others.into_iter().chain([first]).for_each(|id| drop(world.succeeded(id)));
    let victim = world.has_vms(2).remove(0);
    compute.preempt(&victim.name, std::time::Duration::ZERO);
    world.loses(&victim);
    world.has_vms(2);
    assert_eq!(compute.calls(Call::Insert), 4);
    assert_has(&manager.logs("Creating machine"), &["min_builders = 2"]);
}

#[test]
fn a_new_shape_rolls_in_one_at_a_time_with_the_new_builder_first_and_no_job_cut_short() {
    let world = World::new();
    let manager = world.start(&with_floor(&world, 3, &[], ""));
    manager.has_builders("idle", 3);
    let job = world.begin(world.held_job("it"));
    let busy = world.vm_of(job);
    reload(&world, &manager, &with_floor(&world, 3, &["google-disk-size=40"], ""));
    let is_new = |vm: &Vm| vm.body["disks"][0]["initializeParams"]["diskSizeGb"] == "40";
    comes_to_have(&world, 3, |vm| is_new(vm) || vm.id == busy.id);
    world.release("it");
    world.succeeded(job);
    comes_to_have(&world, 3, is_new);
    assert_eq!(comings_and_goings(&manager), "++++-+-+-");
    assert_has(&manager.logs("Removing machine"), &["was made with earlier settings, and its replacement is ready"]);
}

#[test]
fn a_static_cluster_gives_up_one_idle_builder_at_a_time_even_across_a_restart() {
    let world = World::new();
    let manager = world.start(&limited(with_floor(&world, 2, &[], ""), 2));
    manager.has_builders("idle", 2);
    manager.stop(Signal::SIGTERM);
    let manager = world.start(&limited(with_floor(&world, 2, &["google-machine-type=e2-small"], ""), 2));
    comes_to_have(&world, 2, |vm| vm.machine_type() == "e2-small");
    manager.has_builders("idle", 2);
    assert_eq!((comings_and_goings(&manager).as_str(), world.google.compute.most_vms()), ("-+-+", 2));
}

#[test]
fn a_new_image_in_the_family_waits_for_a_maintenance_period() {
    let world = World::new();
    let compute = &world.google.compute;
    let config = |years| with_floor(&world, 1, &[], &format!("maintenance_periods = [\"* * * * * * {years}\"]"));
    let manager = world.start(&config("1999"));
    manager.has_builders("idle", 1);
    compute.change(|conditions| drop(conditions.families.insert("cos-stable".into(), "cos-next".into())));
    manager.signal(Signal::SIGHUP);
    assert_has(&manager.logs("The pool has a new image"), &["cos-next"]);
    assert_eq!((world.vm_of(world.passes_a_job()).image.as_str(), compute.calls(Call::Insert)), ("cos-stable", 1));
    reload(&world, &manager, &config("2000-2099"));
    comes_to_have(&world, 1, |vm| vm.image == "cos-next");
    assert_eq!(comings_and_goings(&manager), "++-");
    assert_has(&manager.logs("Removing machine"), &["has an earlier image"]);
}

#[test]
fn a_builder_that_nears_max_age_is_replaced_before_it_goes() {
    let world = World::new();
    let manager = world.start(&with_floor(&world, 1, &[], ""));
    manager.has_builders("idle", 1);
    let old = world.has_vms(1).remove(0);
    manager.stop(Signal::SIGTERM);
    let born = chrono::Utc::now() - chrono::TimeDelta::hours(22);
    let store = rusqlite::Connection::open(world.path("state/state.db")).unwrap();
    store.execute("UPDATE builders SET record = json_set(record, '$.created_at', ?1)", [born.to_rfc3339()]).unwrap();
    drop(store);
    let manager = world.restart();
    comes_to_have(&world, 1, |vm| vm.id != old.id);
    assert_eq!(comings_and_goings(&manager), "+-");
    assert_has(&manager.logs("Removing machine"), &["is nearing max_age"]);
}

#[test]
fn of_three_managers_under_one_token_losing_one_loses_only_its_own_job() {
    let world = World::new();
    let compute = &world.google.compute;
    world.write_config(&with_floor(&world, 1, &[], "").replace("concurrent = 4", "concurrent = 1"));
    let start = |name: &str| {
        let mut command = world.command(Path::new(PROGRAM));
        world.spawn(command.arg("--rehearse").arg(world.path("vms")).env("STATE_DIRECTORY", world.path(name)))
    };
    let [lost, second, third] = ["first", "second", "third"].map(start);
    let jobs = [(); 3].map(|()| world.begin(world.held_job("all")));
    let owners: BTreeSet<_> =
        world.has_vms(3).iter().map(|vm| vm.body["labels"]["spotrunner-manager"].to_string()).collect();
    assert_eq!(owners.len(), 3);

    let its_job =
        wait_for("the first manager's job", || jobs.into_iter().find(|id| lost.log().contains(&world.vm_of(*id).name)));
    let its_vm = world.vm_of(its_job);
    lost.stop(Signal::SIGKILL);
    // A stopped VM is what a manager deletes at once if it takes it for its own.
    compute.stop(&its_vm.name);
    world.release("all");
    jobs.into_iter().filter(|id| *id != its_job).for_each(|id| drop(world.succeeded(id)));
    let lists = compute.calls(Call::List);
    second.stop(Signal::SIGTERM);
    let second = start("second");
    wait_until("a search for strays", || compute.calls(Call::List) > lists);
    world.passes_a_job();
    assert_eq!((world.gitlab.job(its_job).status, compute.calls(Call::Delete)), (Status::Running, 0));
    assert!(!second.log().contains(&its_vm.name) && !third.log().contains(&its_vm.name));

    let _back = start("first");
    assert_eq!(world.finished(its_job).failure_reason.as_deref(), Some("runner_system_failure"));
    world.loses(&its_vm);
    assert_eq!(jobs.map(|id| world.starts_of(id)), [1; 3]);
}
