//! Several jobs on one builder, as the manager handles them.

use std::{collections::BTreeSet, fs, time::Duration};

use nix::sys::signal::Signal;
use serde_json::json;
use spotrunner_link::{Connection, Hosts, RealHosts};
use spotrunner_protocol::{Frame, FromAgent, RunId, ToAgent};
use spotrunner_sandbox::compute::Vm;

use crate::{
    admin::{Api, exchange, operator},
    harness::{FakeJob, Manager, Status, World, docker, docker::output_of, wait_until, wait_until_within},
    host::{Image, with_hosts},
    scene::assert_has,
};

const THREE_SLOTS: &str = "IdleTime = 600\n[runners.spotrunner]\njobs_per_builder = 3\n";

/// Held jobs of these names, once all of their scripts run on the pool's only VM.
#[track_caller]
fn together<const N: usize>(world: &World, names: [&str; N]) -> [u64; N] {
    let ids = names.map(|name| world.begin(world.held_job(name)));
    assert_eq!(world.google.compute.all_vms_ever().len(), 1);
    ids
}

fn format_of_state(world: &World) -> u32 {
    let database = rusqlite::Connection::open(world.path("state/state.db")).unwrap();
    database.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
}

#[test]
fn a_burst_boots_only_the_builders_that_it_fills_and_each_job_has_its_own_folder_and_id() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], THREE_SLOTS));
    let mut job = world.held_job("all");
    job.script.insert(0, format!("echo $CI_CONCURRENT_ID $CI_PROJECT_DIR >>{:?}", world.path("places")));
    let ids = world.gitlab.enqueue_all(vec![job; 4]).unwrap();
    ids.iter().for_each(|id| world.prints(*id, "started"));
    world.release("all");
    ids.iter().for_each(|id| drop(world.succeeded(*id)));
    assert_eq!(world.google.compute.all_vms_ever().len(), 2);
    let places = fs::read_to_string(world.path("places")).unwrap();
    let (numbers, folders): (BTreeSet<_>, BTreeSet<_>) = places.lines().filter_map(|it| it.split_once(' ')).unzip();
    assert_eq!((numbers.len(), folders.len()), (4, 4), "{places}");
}

#[test]
fn a_cancel_a_timeout_and_a_flood_leave_the_neighbour_alone() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], THREE_SLOTS));
    let [neighbour, canceled, dropped] = together(&world, ["neighbour", "others", "others"]);
    world.gitlab.cancel(canceled);
    world.gitlab.force_cancel(dropped);
    assert_eq!(world.finished(canceled).status, Status::Canceled);
    let late = world.run(world.held_job("others").with(json!({ "runner_info": { "timeout": 3 } })));
    assert_eq!(late.failure_reason.as_deref(), Some("job_execution_timeout"));
    let flood = world.succeeded(world.enqueue(FakeJob::new(["seq 3000000"])));
    assert_has(&flood.log(), &["other job"]);
    world.release("neighbour");
    assert_eq!((world.succeeded(neighbour).lines_equal_to("released"), world.starts_of(neighbour)), (1, 1));
}

#[test]
fn each_job_outlives_the_manager_and_a_drain_opens_the_way_back_to_format_1() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], THREE_SLOTS));
    let ids = together(&world, ["first", "others", "others"]);
    manager.stop(Signal::SIGKILL);
    assert_eq!(format_of_state(&world), 2);
    world.release("first");
    let manager = world.restart();
    world.succeeded(ids[0]);
    let api = Api::of(&world, &manager);
    let later = world.begin(world.held_job("others"));
    api.ok("POST /drain", "");
    world.release("others");
    for id in ids.into_iter().chain([later]) {
        assert_eq!((world.succeeded(id).lines_equal_to("released"), world.starts_of(id)), (1, 1));
    }
    api.until("/status", |status| status["drain"]["state"] == "drained");
    assert_eq!(format_of_state(&world), 1);
}

#[test]
fn a_preemption_is_judged_for_each_job() {
    let world = World::new();
    let _manager = world.start(&world.pool(&[], THREE_SLOTS));
    let [once] = together(&world, ["all"]);
    let again = world.begin(world.held_job("all").variable("SPOTRUNNER_RERUN", "always"));
    let vm = world.vm_of(once);
    assert_eq!(world.vm_of(again).id, vm.id);
    world.google.compute.preempt(&vm.name, Duration::from_secs(2));
    assert_eq!(world.finished(once).failure_reason.as_deref(), Some("runner_system_failure"));
    wait_until("the rerun", || world.starts_of(again) == 2);
    world.release("all");
    world.succeeded(again);
    assert_eq!(world.starts_of(once), 1);
}

#[test]
fn an_outdated_builder_finishes_its_jobs_and_gets_no_more() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], THREE_SLOTS));
    let [old] = together(&world, ["old"]);
    world.write_config(&world.pool(&["google-label=edition:2"], THREE_SLOTS));
    output_of(&mut operator(&world, "reload"));
    Api::of(&world, &manager).until("/pools/test", |pool| pool["held_back_by"].is_null());
    assert_ne!(world.vm_of(world.passes_a_job()).id, world.vm_of(old).id);
    assert_has(&output_of(&mut operator(&world, "builders")), &["earlier settings, and is replaced once it is empty"]);
    assert_eq!(manager.log().matches("no more jobs, to replace it").count(), 1);
    world.release("old");
    world.succeeded(old);
    world.loses(&world.vm_of(old));
}

#[test]
fn the_api_the_command_and_the_page_list_all_of_a_builders_jobs() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], THREE_SLOTS));
    let ([first, second], api) = (together(&world, ["all", "all"]), Api::of(&world, &manager));
    let builder = &api.get("/builders")["builders"][0];
    assert_eq!(json!([builder["job"], builder["jobs"], builder["slots"]]), json!([first, [first, second], 3]));
    assert!(api.get("/jobs")["jobs"].as_array().unwrap().iter().all(|job| job["builder"] == builder["name"]));
    assert_has(&output_of(&mut operator(&world, "builders")), &[&format!(" {first},{second} ")]);
    let page = exchange(&api.address, "GET /", &[&format!("Authorization: Bearer {}", api.token)], "");
    assert_has(&page.body, &[&format!("#{first} #{second}")]);
}

const HELD_IN_DOCKER: [&str; 2] = ["echo started", "until [ -e /released ]; do sleep 0.2; done"];
const RELEASE_IN_DOCKER: &str = "for it in $(docker ps --quiet); do docker exec $it touch /released || true; done";

fn boot_with_two_sessions(world: &World) -> (Manager, Vm) {
    let manager = world.start_over_ssh(&[], &format!("IdleCount = 1\n{THREE_SLOTS}"));
    manager.has_builders("idle", 1);
    let vm = world.has_vms(1).remove(0);
    let limit = "sed -i 's/sshd -D/& -o MaxSessions=2/' /etc/systemd/system/login.service; systemctl daemon-reload";
    world.on_host(&vm, &format!("{limit}; systemctl restart login.service"));
    manager.logs("In contact with the machine");
    (manager, vm)
}

#[test]
fn more_jobs_than_sshd_allows_sessions_run_on_one_builder() {
    with_hosts(Image::PLAIN, |world| {
        let (_manager, vm) = boot_with_two_sessions(world);
        let job = FakeJob::new(HELD_IN_DOCKER);
        let ids = world.gitlab.enqueue_all(vec![job; 3]).unwrap();
        ids.iter().for_each(|id| world.prints(*id, "started"));
        world.on_host(&vm, RELEASE_IN_DOCKER);
        assert!(ids.iter().all(|id| world.vm_of(world.succeeded(*id).id).id == vm.id));
    });
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_other_on_its_ssh_session() {
    const BYTES: usize = 12_000_000;
    with_hosts(Image::PLAIN, |world| {
        let config = world.pool(&[], &format!("{THREE_SLOTS}{}", docker::table_without_loading()));
        world.write_config(&config.replacen("executor", "output_limit = 20000\nexecutor", 1));
        let manager = world.restart_over_ssh();
        let flood = format!("yes {} | head -c {BYTES} || true", "x".repeat(999));
        let job = world.begin(FakeJob::new(["echo started", &flood, "sleep 600"]));
        manager.stop(Signal::SIGKILL);

        let (state, run) = (world.path("state"), RunId { job, attempt: 0 });
        let builder = spotrunner_store::builders_in(&state).unwrap().remove(0);
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let link = RealHosts::new(&state, false).unwrap().vm(builder.name.as_str(), &builder.access.unwrap());
            let attach = async || {
                let mut connection = Connection::open(&*link).await.unwrap();
                connection.send(ToAgent::Attach { run, offset: 0 }).await.unwrap();
                connection
            };
            let (_unread, mut other, mut read) = (attach().await, attach().await, 0);
            while read < BYTES {
                match tokio::time::timeout(Duration::from_secs(90), other.next()).await.unwrap().unwrap() {
                    Frame::Log { bytes, .. } => read += bytes.len(),
                    Frame::Message(FromAgent::Progress { .. }) => {}
                    Frame::Message(message) => panic!("after {read} bytes: {message:?}"),
                }
            }
        });
    });
}

#[test]
#[ignore = "slow: waits 2 minutes for an SSH session"]
fn a_job_that_is_refused_an_ssh_session_moves_and_its_neighbour_stays() {
    with_hosts(Image::PLAIN, |world| {
        let (_manager, vm) = boot_with_two_sessions(world);
        let neighbour = world.begin(FakeJob::new(HELD_IN_DOCKER));
        world.on_host(&vm, "rm /home/*/.ssh/authorized_keys");
        let refused = world.enqueue(FakeJob::new(["true"]));
        wait_until_within(Duration::from_secs(240), "the move", || world.gitlab.job(refused).status == Status::Success);
        assert_has(&world.succeeded(refused).log(), &["gave the job no SSH session"]);
        world.on_host(&vm, RELEASE_IN_DOCKER);
        world.succeeded(neighbour);
        world.loses(&vm);
    });
}
