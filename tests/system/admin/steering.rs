//! Scaling, draining and deleting through the API, and what it says of jobs and faults.

use nix::sys::signal::Signal;
use serde_json::json;
use spotrunner_sandbox::compute::{Call, CloudFault};

use super::{Api, operator};
use crate::{
    harness::{FakeJob, Status, TOKEN, World, wait_until},
    scene::{LISTEN, ZONE, assert_has, machine},
};

fn limited_pool(world: &World, limit: u32, keys: &str) -> String {
    format!("concurrent = 4\n{LISTEN}{}limit = {limit}\n{}", world.runner("docker+machine"), machine(&[], keys))
}

#[test]
fn an_override_keeps_to_the_limit_outlasts_a_crash_and_ends_when_cleared_or_due() {
    let world = World::new();
    let period = "[[runners.machine.autoscaling]]\nPeriods = [\"* * * * * * *\"]\nIdleCount = 1";
    let manager = world.start(&limited_pool(&world, 2, period));
    let api = Api::of(&world, &manager);
    let scheduled = json!({ "idle_count": 1, "idle_time_seconds": 0, "source": "schedule", "period": "* * * * * * *", "counts_slots": false });
    assert_eq!(api.get("/pools")["pools"][0]["target"], scheduled);
    for _ in 0..2 {
        assert_eq!(api.ok("PUT /pools/test/scale", r#"{"idle_count": 5}"#)["target"]["source"], "override");
    }
    assert_eq!(api.messages("pool=test").iter().filter(|it| *it == "Idle count overridden").count(), 1);
    let pool = api.until("/pools/test", |pool| pool["builders"]["idle"] == 2);
    assert_eq!(pool["held_back_by"], "the pool is at its limit of 2");

    manager.stop(Signal::SIGKILL);
    let manager = world.restart();
    let api = Api::of(&world, &manager);
    assert_eq!(api.until("/pools/test", |pool| pool["builders"]["idle"] == 2)["target"]["idle_count"], 5);
    assert_eq!(api.ok("DELETE /pools/test/scale", "")["target"], scheduled);
    world.has_vms(1);
    assert_eq!(world.google.compute.all_vms_ever().len(), 2);

    let brief = api.ok("PUT /pools/test/scale", r#"{"idle_count": 0, "expires_in_seconds": 3}"#);
    assert!(brief["override"]["expires_at"].is_string());
    api.until("/pools/test", |pool| pool["target"] == scheduled && pool["override"].is_null());
    manager.logs("override of the idle count has expired");
}

#[test]
fn a_drain_spares_running_jobs_outlasts_a_crash_and_is_undone() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleCount = 1\nIdleTime = 600"));
    let api = Api::of(&world, &manager);
    let running = world.begin(world.held_job("job"));
    manager.has_builders("idle", 1);
    let drain = api.ok("POST /drain", "")["drain"].take();
    assert_eq!((&drain["state"], &api.ok("POST /drain", "")["drain"]), (&json!("draining"), &drain));
    assert_has(&manager.becomes_ready(false), &["draining"]);
    assert_eq!([manager.get("/healthz").0, manager.get("/health/ready").0], [200, 200]);
    assert_eq!(world.has_vms(1)[0].id, world.vm_of(running).id);

    manager.stop(Signal::SIGKILL);
    let queued = world.enqueue(FakeJob::new(["true"]));
    let manager = world.restart();
    let api = Api::of(&world, &manager);
    assert_eq!(api.get("/status")["drain"], drain);
    assert_eq!(api.get("/pools/test")["not_taking_jobs_because"], "the manager is drained");
    world.release("job");
    world.succeeded(running);
    api.until("/status", |status| status["drain"]["state"] == "drained");
    assert_eq!((world.google.compute.vms().len(), world.gitlab.job(queued).status), (0, Status::Pending));
    assert_eq!(manager.metric("draining", "test"), 1.0);

    assert_eq!(api.ok("DELETE /drain", "")["drain"], json!({ "state": "serving", "since": null }));
    world.succeeded(queued);
    manager.becomes_ready(true);
}

#[test]
fn a_drained_pool_leaves_the_others_working() {
    let world = World::new();
    let other = "glrt-t1_secondRunnerOfTheTest";
    world.gitlab.add_runner(other);
    let manager = world.start(&(world.pool(&[], "IdleCount = 1") + &world.runner_as("local", other, "shell")));
    let api = Api::of(&world, &manager);
    manager.has_builders("idle", 1);
    api.ok("POST /pools/test/drain", "");
    api.until("/pools/test", |pool| pool["drain"]["state"] == "drained");
    let queued = world.enqueue(FakeJob::new(["true"]).for_runner(TOKEN));
    world.succeeded(world.enqueue(FakeJob::new(["true"]).for_runner(other)));
    assert_eq!((world.gitlab.job(queued).status, manager.get("/readyz").0), (Status::Pending, 200));

    api.ok("POST /pools/local/drain", "");
    assert_has(&manager.becomes_ready(false), &["local: draining; test: draining"]);
    api.ok("DELETE /pools/test/drain", "");
    world.succeeded(queued);
}

#[test]
fn a_drained_builder_finishes_its_job_and_gets_no_other() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let api = Api::of(&world, &manager);
    let (kept, drained) = (world.begin(world.held_job("kept")), world.begin(world.held_job("drained")));
    let [kept_vm, drained_vm] = [kept, drained].map(|id| world.vm_of(id));
    for vm in [&kept_vm, &drained_vm] {
        assert_eq!(api.ok(&format!("POST /builders/{}/drain", vm.name), "")["draining"], true);
    }
    assert_eq!(api.ok(&format!("DELETE /builders/{}/drain", kept_vm.name), "")["draining"], false);
    manager.stop(Signal::SIGKILL);
    let manager = world.restart();
    for (name, id) in [("kept", kept), ("drained", drained)] {
        world.release(name);
        world.succeeded(id);
    }
    world.loses(&drained_vm);
    manager.has_builders("idle", 1);
    assert_eq!(world.vm_of(world.passes_a_job()).id, kept_vm.id);
    let events = Api::of(&world, &manager).get(&format!("/events?builder={}", drained_vm.name)).to_string();
    assert!(events.contains("it was drained") && !events.contains(&kept_vm.name), "{events}");
}

#[test]
fn a_busy_builder_is_deleted_only_by_force() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let api = Api::of(&world, &manager);
    let id = world.begin(world.held_job("job"));
    let vm = world.vm_of(id);
    let refusal = api.call(&format!("DELETE /builders/{}", vm.name), "");
    assert_eq!((refusal.status, &api.get(&format!("/builders/{}", vm.name))["job"]), (409, &json!(id)));

    let forced = api.call(&format!("DELETE /builders/{}?force=true", vm.name), "");
    assert_eq!((forced.status, &forced.json()["state"]), (202, &json!("deleting")));
    let job = world.finished(id);
    assert_eq!(job.failure_reason.as_deref(), Some("runner_system_failure"));
    assert_has(&job.log(), &["was deleted by an operator"]);
    world.loses(&vm);

    let idle = world.vm_of(world.passes_a_job());
    manager.has_builders("idle", 1);
    api.ok(&format!("DELETE /builders/{}", idle.name), "");
    world.loses(&idle);
}

#[test]
fn a_waiting_job_says_why_and_a_running_one_where() {
    let world = World::new();
    world.google.compute.change(|conditions| conditions.sold_out = vec![ZONE.into()]);
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let api = Api::of(&world, &manager);
    let id = world.enqueue(world.held_job("job").named("build").variable("CI_JOB_URL", "https://elsewhere.example"));
    let problem = api.problem("no_vm");
    assert_eq!(problem["subject"], "test");
    assert_has(problem["fix"].as_str().unwrap(), &["google-zone"]);
    let job = api.get("/jobs")["jobs"][0].take();
    assert_has(job["waiting_because"].as_str().unwrap(), &["gives no VM"]);
    let link = format!("{}/{}/-/jobs/{id}", world.gitlab.url(), world.gitlab.job(id).job.project);
    assert_eq!([&job["url"], &job["name"], &job["state"]], [&json!(link), &json!("build"), &json!("waiting")]);

    world.google.compute.change(|conditions| conditions.sold_out.clear());
    let job = api.until("/jobs", |jobs| jobs["jobs"][0]["stage"] == "step_script")["jobs"][0].take();
    assert_eq!((&job["builder"], &job["waiting_because"]), (&json!(world.vm_of(id).name), &json!(null)));
    assert_eq!(api.get("/status")["problems"], json!([]));
    world.release("job");
    world.succeeded(id);
    let story = ["Checking for jobs... received", "Job placed", "Job succeeded"];
    assert_eq!(api.messages(&format!("job={id}")), story);
}

#[test]
fn faults_stand_as_problems_until_they_end() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], ""));
    let api = Api::of(&world, &manager);
    world.google.compute.fail(Call::Delete, CloudFault::MissingPermission, usize::MAX);
    let vm = world.vm_of(world.passes_a_job());
    let command = format!("gcloud compute instances delete {} --project builds --zone {ZONE}", vm.name);
    let problem = api.problem("delete_stuck");
    assert_has(problem["fix"].as_str().unwrap(), &[&command]);
    assert_has(problem["commands"][0].as_str().unwrap(), &[&command]);
    assert!(manager.metric("oldest_delete_seconds", "test") > 0.0);
    world.google.compute.heal();

    world.gitlab.go_down(crate::harness::GitLabFault::Status(502));
    assert_has(api.problem("gitlab")["message"].as_str().unwrap(), &["502"]);
    assert_eq!(manager.metric("problems", "gitlab"), 1.0);
    world.gitlab.heal();
    wait_until("the problems to end", || api.get("/status")["problems"] == json!([]));
}

#[test]
fn a_project_that_cannot_be_listed_is_no_problem_once_it_has_left_the_config() {
    let world = World::new();
    world.google.compute.fail(Call::List, CloudFault::MissingPermission, usize::MAX);
    let manager = world.start(&world.pool(&[], ""));
    let api = Api::of(&world, &manager);
    assert_eq!(api.problem("stray")["subject"], "builds");
    world.write_config(&format!("{LISTEN}{}", world.runner("shell")));
    api.ok("POST /reload", "");
    api.until("/status", |status| status["problems"] == json!([]));
}

#[test]
fn a_refusal_that_is_no_stock_out_is_not_given_a_stock_outs_fix_and_ends_with_a_drain() {
    let world = World::new();
    world.google.compute.fail(Call::Insert, CloudFault::MissingPermission, usize::MAX);
    let manager = world.start(&world.pool(&[], "IdleCount = 1"));
    let api = Api::of(&world, &manager);
    let problem = api.problem("no_vm");
    assert!(!problem["fix"].as_str().unwrap().contains("google-zone"), "{problem}");
    assert_eq!(problem["commands"], json!(["spotrunner doctor"]));
    assert!(api.ok("POST /pools/test/drain", "")["held_back_by"].is_null());
}

#[test]
fn a_pool_that_has_left_the_config_keeps_no_idle_builder_and_cannot_be_scaled() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleCount = 1"));
    let api = Api::of(&world, &manager);
    let id = world.begin(world.held_job("job"));
    world.write_config(&format!("{LISTEN}{}", world.runner_as("local", TOKEN, "shell")));
    api.ok("POST /reload", "");
    assert_eq!(api.get("/pools/test")["target"]["idle_count"], 0);
    assert_eq!(api.call("PUT /pools/test/scale", r#"{"idle_count": 1}"#).status, 409);
    let cleared = operator(&world, "scale test --clear").output().unwrap();
    assert_has(&String::from_utf8(cleared.stdout).unwrap(), &["test has left the config"]);
    world.release("job");
    world.succeeded(id);
}
