//! `spotrunner demo`.

use std::{fs, path::Path, process::Command};

use nix::sys::signal::Signal;

use crate::{
    harness::{Endpoint, Manager, PROGRAM, TOKEN, World},
    scene::{assert_has, machine},
};

fn demo(world: &World, arguments: &[&str]) -> Manager {
    let mut command = Command::new(PROGRAM);
    command.arg("demo").args(arguments).current_dir(world.path("")).env("TMPDIR", world.path("work"));
    world.spawn(command.envs(world.google.environment()))
}

#[track_caller]
fn assert_nothing_is_left_in(folder: &Path) {
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
    let mark = format!("HOME={}", folder.display());
    let environments =
        fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read(entry.ok()?.path().join("environ")).ok());
    assert_eq!(
        environments.filter(|bytes| String::from_utf8_lossy(bytes).contains(&mark)).count(),
        0,
        "processes are left"
    );
}

#[test]
fn the_demo_runs_its_pipeline_and_leaves_nothing_behind() {
    let world = World::new();
    let mut demo = demo(&world, &[]);
    assert!(demo.exit().success());
    let expected = [
        "Fake:",
        "| cache miss",
        "| cache hit",
        "| Hello from commit",
        "beside 1 other job",
        "deletes builder-",
        "Size: small (e2-small), chosen by `auto`",
        "8 jobs passed",
        "now stands at 1.",
    ];
    assert_has(&demo.log(), &expected);
    assert_nothing_is_left_in(&world.path("work"));
}

#[test]
fn ctrl_c_in_mid_burst_leaves_nothing_behind() {
    let world = World::new();
    let demo = demo(&world, &["--serve"]);
    demo.logs("Burst");
    assert_eq!(demo.logs("/metrics").matches("http://127.0.0.1:").count(), 1);
    demo.logs("`shard 1/4` passed");
    demo.stop(Signal::SIGINT);
    assert_nothing_is_left_in(&world.path("work"));
}

#[test]
fn a_users_pools_are_rehearsed_without_their_address_token_keys_or_scripts() {
    let world = World::new();
    let hook = format!("pre_build_script = \"touch {}\"\n", world.path("touched").display());
    let schedule = "[[runners.machine.autoscaling]]\nPeriods = [\"* * * * * * *\"]\nIdleCount = 500";
    let pools = [
        [
            world.runner("docker+machine"),
            hook,
            machine(&["google-machine-type=c3-standard-4"], "MaxBuilds = 1"),
            world.bucket(""),
        ],
        [world.runner_as("big", TOKEN, "docker+machine"), machine(&[], schedule), world.runner("shell"), String::new()],
    ];
    world.write_config(&format!("concurrent = 2\n{}", pools.concat().concat()));
    let mut demo = demo(&world, &["--config", "config.toml"]);
    assert!(demo.exit().success());
    assert_has(
        &demo.log(),
        &[
            "Spot c3-standard-4 in europe-north1-a",
            "MaxBuilds = 1",
            "cut down",
            "the pool keeps 3 idle",
            "6 jobs passed",
        ],
    );
    let outside = (
        world.gitlab.calls(Endpoint::Request),
        world.google.compute.all_vms_ever().len(),
        world.google.storage.answers().len(),
    );
    assert_eq!((outside, world.path("touched").exists()), ((0, 0, 0), false));
    assert_nothing_is_left_in(&world.path("work"));
}

#[test]
fn a_file_without_a_pool_is_rehearsed_in_a_shell() {
    let world = World::new();
    let hook = format!("pre_build_script = \"touch {}\"\n", world.path("touched").display());
    world.write_config(&format!("concurrent = 4\n{}{hook}[runners.docker]\nimage = 'absent'", world.runner("docker")));
    let mut demo = demo(&world, &["--config", "config.toml"]);
    assert!(demo.exit().success());
    assert_has(&demo.log(), &["has no pool", "| cache hit", "passed on this machine", "6 jobs passed.\n"]);
    assert_eq!((world.gitlab.calls(Endpoint::Request), world.path("touched").exists()), (0, false));
    assert_nothing_is_left_in(&world.path("work"));
}
