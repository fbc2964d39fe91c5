//! Crashes, upgrades, lost state and changed identities.

use std::{fs, path::Path};

use nix::sys::signal::Signal;
use serde_json::json;
use spotrunner_sandbox::{
    compute::Call,
    gitlab::{Endpoint, GitLabFault},
};

use crate::{
    harness::{FakeJob, PROGRAM, Status, TOKEN, World, wait_until},
    scene::{LISTEN, assert_has, machine},
};

#[test]
fn a_log_stays_exact_through_kills_and_stops() {
    let world = World::new();
    let mut manager = world.start(&world.pool(&[], ""));
    let hold = world.path("hold-job");
    let count = format!("n=0; while [ -e {hold:?} ]; do n=$((n + 1)); echo line $n; sleep 0.02; done; echo total $n");
    let id = world.begin(FakeJob::new([&world.held_job("job").script[..2], &[count]].concat()));
    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGKILL, Signal::SIGINT] {
        manager.stop(signal);
        let length = world.gitlab.job(id).trace.len();
        manager = world.restart();
        wait_until("the log to grow", || world.gitlab.job(id).trace.len() > length);
    }
    world.release("job");
    let log = world.succeeded(id).log();
    let numbers = |prefix| log.lines().filter_map(move |line| line.strip_prefix(prefix)?.parse::<u32>().ok());
    assert!(numbers("line ").eq(1..=numbers("total ").next().unwrap()));
    assert_eq!((world.starts_of(id), world.google.compute.all_vms_ever().len()), (1, 1));
}

#[test]
fn a_job_that_ended_meanwhile_is_delivered_and_use_counts_survive() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600\nMaxBuilds = 2"));
    let mut job = world.held_job("job");
    job.script.push(format!("touch {:?}; exit 3", world.path("ended")));
    let id = world.begin(job);
    let vm = world.vm_of(id);
    manager.stop(Signal::SIGKILL);
    world.release("job");
    wait_until("the script to end", || world.path("ended").exists());

    let manager = world.restart();
    let job = world.finished(id);
    assert_eq!(
        (job.failure_reason.as_deref(), job.exit_code, job.lines_equal_to("released")),
        (Some("script_failure"), Some(3), 1)
    );
    manager.has_builders("idle", 1);
    assert_eq!(world.vm_of(world.passes_a_job()).id, vm.id);
    world.loses(&vm);
}

#[test]
fn a_vm_ordered_just_before_a_crash_is_not_leaked() {
    let world = World::new();
    world.google.compute.fail(Call::Insert, spotrunner_sandbox::compute::CloudFault::LoseAnswer, usize::MAX);
    let manager = world.start(&world.pool(&[], ""));
    let id = world.enqueue(FakeJob::new(["true"]));
    world.has_vms(1);
    manager.stop(Signal::SIGKILL);
    world.google.compute.heal();
    let _manager = world.restart();
    world.succeeded(id);
    world.has_vms(0);
    assert_eq!(world.google.compute.all_vms_ever().len(), 1);
}

#[test]
fn another_version_finishes_the_job_and_retires_the_old_agent() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let id = world.begin(world.held_job("job"));
    let old = world.vm_of(id);
    manager.stop(Signal::SIGTERM);

    // A manager tells versions apart by the agent program beside it.
    let other = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    fs::hard_link(PROGRAM, other.path().join("spotrunner")).unwrap();
    fs::write(other.path().join("spotrunner-agent"), "another version").unwrap();
    let _manager =
        world.spawn(world.command(&other.path().join("spotrunner")).arg("--rehearse").arg(world.path("vms")));
    world.release("job");
    assert_eq!(world.succeeded(id).lines_equal_to("released"), 1);
    world.loses(&old);
    world.passes_a_job();
}

#[test]
fn after_losing_its_state_a_manager_clears_up_builders_once_they_stop() {
    let world = World::new();
    // Where a machine has no id of its own, this file is what outlasts the state.
    fs::write(world.path(".runner_system_id"), "s_0123456789ab").unwrap();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let orphan = world.vm_of(world.passes_a_job());
    assert_eq!(world.gitlab.runner(TOKEN).last_request["system_id"], "s_0123456789ab");
    manager.stop(Signal::SIGKILL);
    fs::remove_dir_all(world.path("state")).unwrap();

    let manager = world.restart();
    assert_has(&manager.logs("not in its store"), &[&orphan.name]);
    manager.stop(Signal::SIGTERM);
    assert_eq!(world.google.compute.calls(Call::Delete), 0);
    world.google.compute.stop(&orphan.name);
    let _manager = world.restart();
    world.loses(&orphan);
}

#[test]
fn a_second_manager_with_the_same_id_or_state_harms_no_job() {
    let world = World::new();
    let _first = world.start(&format!("spotrunner.manager_id = \"twin\"\n{}", world.pool(&[], "")));
    let id = world.begin(world.held_job("job"));

    let mut on_same_state = world.restart();
    assert_eq!(on_same_state.exit().code(), Some(1));
    assert_has(&on_same_state.log(), &["state folder", "another"]);

    let mut command = world.command(Path::new(PROGRAM));
    let twin = world.spawn(command.env("STATE_DIRECTORY", world.path("twin")).arg("--rehearse").arg(world.path("vms")));
    assert_has(&twin.logs("not in its store"), &["manager_id"]);
    wait_until("its sweep to end", || twin.metric("stray_builders", "") == 1.0);
    assert_eq!(world.google.compute.calls(Call::Delete), 0);
    world.release("job");
    world.succeeded(id);
}

#[test]
fn builders_stay_through_a_rename_and_go_with_their_runner_after_their_job() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let first = world.begin(world.held_job("first"));
    manager.stop(Signal::SIGTERM);
    let renamed = [world.runner_as("renamed", TOKEN, "docker+machine"), machine(&[], "IdleTime = 600")];
    let manager = world.start(&format!("concurrent = 2\n{LISTEN}{}", renamed.concat()));
    let second = world.begin(world.held_job("second"));
    world.release("first");
    world.succeeded(first);
    wait_until("its builder to idle", || manager.metric("builders", r#"pool="renamed",state="idle""#) == 1.0);

    world.gitlab.add_runner("glrt-unrelated");
    world.write_config(&world.runner_as("local", "glrt-unrelated", "shell"));
    manager.signal(Signal::SIGHUP);
    world.has_vms(1);
    assert_eq!(world.gitlab.job(second).status, Status::Running);
    world.release("second");
    world.succeeded(second);
    world.has_vms(0);
}

#[test]
fn a_job_that_arrives_while_the_manager_is_stopping_is_run_by_the_next() {
    let world = World::new();
    world.gitlab.fail(Endpoint::Request, GitLabFault::HoldAnswer, 1);
    let id = world.enqueue(FakeJob::new(["echo passed"]));
    let mut manager = world.start(&world.runner("shell"));
    wait_until("the job to be handed out", || world.gitlab.job(id).status.is_live());
    manager.signal(Signal::SIGTERM);
    manager.logs("Taking no more jobs");
    world.gitlab.heal();
    assert!(manager.exit().success());
    assert_eq!(world.gitlab.job(id).lines_equal_to("passed"), 0);

    let _manager = world.restart();
    assert_eq!(world.succeeded(id).lines_equal_to("passed"), 1);
}

#[test]
fn an_agent_enforces_the_timeout_with_no_manager() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], ""));
    let script = [format!("sleep 600 & echo $! >{:?}", world.path("pid")), "echo started".into(), "wait".into()];
    let id = world.begin(FakeJob::new(script).with(json!({ "runner_info": { "timeout": 25 } })));
    manager.stop(Signal::SIGKILL);
    let command = format!("/proc/{}/cmdline", fs::read_to_string(world.path("pid")).unwrap().trim());
    wait_until("the script to be ended", || fs::read(&command).unwrap_or_default().is_empty());

    let _manager = world.restart();
    assert_eq!(world.finished(id).failure_reason.as_deref(), Some("job_execution_timeout"));
}
