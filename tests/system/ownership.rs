//! Jobs and builders belong to a runner's token, whatever becomes of names and places in the file.

use std::time::Duration;

use nix::sys::signal::Signal;

use crate::{
    harness::{FakeJob, Status, TOKEN, World, wait_until},
    scene::{LISTEN, assert_has, machine},
};

const OTHER: &str = "glrt-anotherRunnerOfTheTest";

fn pool(world: &World, name: &str, token: &str) -> String {
    world.runner_as(name, token, "docker+machine") + &machine(&[], "IdleTime = 600")
}

fn config(runners: &[&str]) -> String {
    format!("concurrent = 4\n{LISTEN}{}", runners.concat())
}

#[test]
fn a_removed_runners_job_never_passes_to_its_namesake_or_to_a_shell() {
    for heirs_token in [OTHER, TOKEN] {
        let world = World::new();
        world.gitlab.add_runner(OTHER);
        world.google.compute.change(|conditions| conditions.boot_time = Duration::from_secs(3600));
        let (removed, heir) = (pool(&world, "ci", TOKEN), world.runner_as("ci", heirs_token, "shell"));
        let manager = world.start(&config(&[&removed]));
        let id = world.enqueue(world.held_job("job").for_runner(TOKEN));
        world.prints(id, "Waiting for a builder");

        world.write_config(&config(&[&heir]));
        manager.logs("Configuration reloaded");
        wait_until("the job to stay with its runner", || manager.metric("jobs", "ci-removed") == 1.0);
        manager.stop(Signal::SIGTERM);
        let _manager = world.restart();
        assert_has(&world.finished(id).log(), &["removed from the config"]);
        assert_eq!(world.starts_of(id), 0);
    }
}

#[test]
fn builders_follow_their_token_when_namesakes_change_places_or_one_leaves() {
    let world = World::new();
    world.gitlab.add_runner(OTHER);
    let (first, second) = (pool(&world, "ci", TOKEN), pool(&world, "ci", OTHER));
    let manager = world.start(&config(&[&first, &second]));
    let builder_of = |token| world.vm_of(world.succeeded(world.enqueue(FakeJob::new(["true"]).for_runner(token))).id);
    let builders = [TOKEN, OTHER].map(builder_of);

    world.write_config(&config(&[&second, &first]));
    manager.logs("Configuration reloaded");
    manager.has_builders("idle", 2);
    assert_eq!([TOKEN, OTHER].map(|token| builder_of(token).id), [builders[0].id, builders[1].id]);

    manager.stop(Signal::SIGTERM);
    let manager = world.start(&config(&[&first]));
    world.loses(&builders[1]);
    manager.has_builders("idle", 1);
    assert_eq!(builder_of(TOKEN).id, builders[0].id);
}

#[test]
fn entries_that_share_a_token_keep_their_limits_under_new_names() {
    let world = World::new();
    let entry = |name| world.runner_as(name, TOKEN, "docker+machine") + "limit = 1\n" + &machine(&[], "IdleCount = 1");
    let manager = world.start(&config(&[&entry("first"), &entry("second")]));
    manager.has_builders("idle", 2);
    manager.stop(Signal::SIGTERM);

    let manager = world.start(&config(&[&entry("third"), &entry("fourth")]));
    manager.has_builders("idle", 2);
    assert_eq!(["third", "fourth"].map(|pool| manager.metric("builders", pool)), [1.0; 2]);
    assert!(!manager.log().contains("Creating machine"));
}

#[test]
fn a_rotated_token_keeps_the_builders_and_a_strange_one_does_not() {
    let world = World::new();
    let manager = world.start(&config(&[&pool(&world, "ci", TOKEN)]));
    let builder = world.vm_of(world.passes_a_job());
    manager.stop(Signal::SIGTERM);
    assert_eq!(world.complete(&mut world.spotrunner(&["reset-token", "--all-runners"])).code, 0);
    assert_ne!(world.gitlab.tokens(), [TOKEN]);
    let manager = world.restart();
    manager.has_builders("idle", 1);
    assert_eq!(world.vm_of(world.passes_a_job()).id, builder.id);

    manager.stop(Signal::SIGTERM);
    world.gitlab.add_runner(OTHER);
    let _manager = world.start(&config(&[&pool(&world, "ci", OTHER)]));
    world.loses(&builder);
}

#[test]
fn runners_that_share_a_token_or_its_start_share_no_folder() {
    let world = World::new();
    let alike = format!("{TOKEN}2");
    world.gitlab.add_runner(&alike);
    let runners = [TOKEN, TOKEN, &alike].map(|token| world.runner_as("ci", token, "shell") + "limit = 1\n");
    let _manager = world.start(&config(&runners.each_ref().map(String::as_str)));
    let mut job = world.held_job("all");
    job.script.insert(0, "echo in $CI_PROJECT_DIR".into());
    let ids = [(); 3].map(|()| world.begin(job.clone()));
    let folder = |id| world.gitlab.job(id).log().lines().find(|line| line.starts_with("in ")).unwrap().to_owned();
    assert_eq!(std::collections::BTreeSet::from(ids.map(folder)).len(), 3);
    world.release("all");
    assert_eq!(ids.map(|id| world.finished(id).status), [Status::Success; 3]);
}
