//! Stock-outs, quota and placements that Google rejects.

use crate::{
    harness::{FakeJob, Status, World, wait_until},
    scene::{ZONE, assert_has},
};

fn sell_out(world: &World, entries: &[&str]) {
    world.google.compute.change(|conditions| conditions.sold_out = entries.iter().map(ToString::to_string).collect());
}

#[test]
fn placements_are_tried_in_order_and_the_platform_goes_only_where_accepted() {
    let world = World::new();
    sell_out(&world, &["n2-standard-2", ZONE]);
    world.google.compute.change(|conditions| conditions.unknown.push("n9-standard-2".into()));
    let options = [
        "google-zone=europe-north1-b",
        "google-machine-type=n2-standard-2",
        "google-machine-type=n9-standard-2",
        "google-machine-type=e2-standard-2",
        "google-min-cpu-platform=Intel Cascade Lake",
    ];
    let manager = world.start(&world.pool(&options, ""));
    let vm = world.vm_of(world.passes_a_job());
    assert_eq!(
        (vm.zone.as_str(), vm.machine_type(), vm.body.get("minCpuPlatform")),
        ("europe-north1-b", "e2-standard-2", None)
    );
    manager.logs("'n9-standard-2' does not exist");

    let orders = || manager.log().matches("Creating machine").count();
    world.loses(&vm);
    assert_eq!(orders(), 6);
    world.passes_a_job();
    assert_eq!(orders(), 7, "the refusals are remembered");
}

#[test]
fn in_a_stock_out_taken_jobs_are_told_why_and_others_stay_queued_until_it_ends() {
    let world = World::new();
    sell_out(&world, &[ZONE]);
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let taken = world.enqueue(FakeJob::new(["true"]));
    wait_until("the job to be told", || world.gitlab.job(taken).log().contains("sold out"));
    manager.becomes_ready(false);
    // A request that was already held may still bring one job.
    let later = world.gitlab.enqueue_all(vec![FakeJob::new(["true"]); 2]).unwrap();
    let refusals = || manager.metric("builder_faults_total", "");
    let before = refusals();
    wait_until("another try", || refusals() > before);
    assert_eq!(world.gitlab.job(later[1]).status, Status::Pending);

    sell_out(&world, &[]);
    [taken, later[0], later[1]].into_iter().for_each(|id| drop(world.succeeded(id)));
}

#[test]
fn a_job_fails_as_a_system_failure_after_max_wait() {
    let world = World::new();
    sell_out(&world, &[ZONE]);
    let manager = world.start(&world.pool(&[], "[runners.spotrunner]\nmax_wait = \"5s\""));
    let job = world.run(FakeJob::new(["true"]));
    assert_eq!(job.failure_reason.as_deref(), Some("runner_system_failure"));
    assert_has(&job.log(), &["max_wait"]);
    assert_eq!(manager.metric("jobs_failed_before_script_total", ""), 1.0);
}

#[test]
fn standard_vms_stand_in_for_spot_up_to_on_demand_limit() {
    let world = World::new();
    sell_out(&world, &["SPOT"]);
    let _manager = world.start(&world.pool(&[], "IdleTime = 600\n[runners.spotrunner]\non_demand_limit = 1"));
    for id in world.gitlab.enqueue_all(vec![FakeJob::new(["true"]); 3]).unwrap() {
        assert!(!world.vm_of(world.succeeded(id).id).is_spot());
    }
    assert_eq!(world.google.compute.most_vms(), 1);
}

#[test]
fn a_quota_is_named_and_its_vms_work_through_the_queue() {
    let world = World::new();
    world.google.compute.change(|conditions| conditions.quota = Some(1));
    let manager = world.start(&world.pool(&[], "IdleTime = 600").replace("concurrent = 4", "concurrent = 10"));
    let first = world.begin(world.held_job("first"));
    let second = world.enqueue(FakeJob::new(["true"]));
    assert_has(&manager.logs("Quota 'CPUS'"), &["Limit: 2.0"]);
    wait_until("the job to be told", || world.gitlab.job(second).log().contains("CPUS"));
    assert_eq!(manager.get("/readyz").0, 200, "a pool that works at its quota is able to work");
    let later = world.gitlab.enqueue_all(vec![FakeJob::new(["true"]); 6]).unwrap();
    world.release("first");
    [first, second].into_iter().chain(later).for_each(|id| drop(world.succeeded(id)));
    assert!(world.gitlab.most_running_jobs() <= 4, "the quota caps how many jobs are taken");
}
