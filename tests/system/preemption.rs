//! VMs that are taken away, with and without notice.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use spotrunner_sandbox::compute::Power;

use crate::{
    harness::{Endpoint, FakeJob, GitLabFault, Record, World, wait_until},
    scene::{ZONE, assert_has},
};

const NOTICE: Duration = Duration::from_secs(3);

#[track_caller]
fn assert_preempted(job: &Record, vm_name: &str) {
    assert_eq!(job.failure_reason.as_deref(), Some("runner_system_failure"));
    assert_has(&job.log(), &[&format!("{vm_name} in {ZONE} was preempted at 20")]);
}

#[test]
fn the_notice_alone_ends_the_job() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], ""));
    let id = world.begin(world.held_job("job"));
    let vm = world.vm_of(id);
    world.google.compute.preempt(&vm.name, Duration::from_secs(3600));
    assert_preempted(&world.finished(id), &vm.name);
    assert_eq!(world.starts_of(id), 1);
}

#[test]
fn a_script_that_the_shutdown_kills_is_not_a_script_failure() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], ""));
    let mut job = world.held_job("job");
    job.script.push("exit 143".into());
    let id = world.begin(job);
    let vm = world.vm_of(id);
    // Frozen, the agent finds the notice and the script's exit waiting for it together.
    let agent = world.agent_of(&vm);
    kill(agent, Signal::SIGSTOP).unwrap();
    world.google.compute.preempt(&vm.name, Duration::from_secs(3600));
    world.release("job");
    kill(agent, Signal::SIGCONT).unwrap();
    assert_preempted(&world.finished(id), &vm.name);
}

#[test]
fn without_a_notice_the_clouds_verdict_ends_the_job() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], ""));
    let id = world.begin(world.held_job("job"));
    let vm = world.vm_of(id);
    world.google.compute.preempt(&vm.name, Duration::ZERO);
    assert_preempted(&world.finished(id), &vm.name);
    world.has_vms(0);
}

#[test]
fn before_its_script_starts_a_job_moves_unasked() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], ""));
    let held = world.held_job("hook");
    let hooks = serde_json::json!({ "hooks": [{ "name": "pre_get_sources_script", "script": held.script[1..] }] });
    let id = world.begin(FakeJob::new(&held.script[..1]).with(hooks));
    let first = world.vm_of(id);
    world.google.compute.preempt(&first.name, NOTICE);
    world.loses(&first);
    world.release("hook");
    assert_has(&world.succeeded(id).log(), &["was preempted", "moves to another builder"]);
    assert_ne!(world.vm_of(id).id, first.id);
    assert_eq!(world.starts_of(id), 1);
}

#[test]
fn a_rerun_waits_for_the_old_vm_to_stop_and_happens_twice_at_most() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], ""));
    let id = world.enqueue(world.held_job("job").variable("SPOTRUNNER_RERUN", "always"));
    let mut last = String::new();
    for run in 1..=3 {
        wait_until("the script to start", || world.gitlab.job(id).lines_equal_to("started") == run);
        assert!(world.google.compute.vms().iter().all(|vm| vm.name != last || vm.power == Power::Terminated));
        last = world.vm_of(id).name;
        world.google.compute.preempt(&last, NOTICE);
    }
    assert_preempted(&world.finished(id), &last);
    assert_eq!(world.starts_of(id), 3);
}

#[test]
fn the_runner_can_opt_in_to_reruns_but_none_follows_an_upload() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], "[runners.spotrunner]\nrerun = \"always\""));
    world.gitlab.fail(Endpoint::Upload, GitLabFault::Status(503), usize::MAX);
    let id = world.begin(world.held_job("job").artifacts(&["README.md"]));
    world.google.compute.preempt(&world.vm_of(id).name, Duration::ZERO);
    wait_until("the second run", || world.gitlab.job(id).lines_equal_to("started") == 2);
    let vm = world.vm_of(id);
    world.release("job");
    wait_until("an upload", || world.gitlab.calls(Endpoint::Upload) > 0);
    world.google.compute.preempt(&vm.name, NOTICE);
    let job = world.finished(id);
    assert_preempted(&job, &vm.name);
    assert_has(&job.log(), &["cannot run again"]);
}

#[test]
fn a_preempted_idle_builder_is_replaced_before_a_job_finds_it() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleCount = 1"));
    for notice in [NOTICE, Duration::ZERO] {
        manager.has_builders("idle", 1);
        let vm = world.has_vms(1).remove(0);
        world.google.compute.preempt(&vm.name, notice);
        world.loses(&vm);
        world.has_vms(1);
    }
    assert!(!world.gitlab.job(world.passes_a_job()).log().contains("preempted"));
}

#[test]
fn a_builder_that_falls_silent_and_returns_keeps_its_job() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "[runners.spotrunner]\nrerun = \"always\""));
    let id = world.begin(world.held_job("job"));
    let agent = world.agent_of(&world.vm_of(id));
    kill(agent, Signal::SIGSTOP).unwrap();
    manager.logs("Lost contact");
    kill(agent, Signal::SIGCONT).unwrap();
    world.release("job");
    assert_eq!(world.succeeded(id).lines_equal_to("released"), 1);
    assert_eq!((world.starts_of(id), world.google.compute.all_vms_ever().len()), (1, 1));
}
