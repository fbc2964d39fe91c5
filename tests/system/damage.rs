//! A state folder that has lost something, or has no room.

use std::{fs, path::PathBuf, thread};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};
use spotrunner_sandbox::compute::Call;

use crate::{
    admin::Api,
    harness::{FakeJob, Manager, Status, World, wait_until},
    scene::{LISTEN, assert_has},
};

impl World {
    /// Of the only stored job.
    fn job_file(&self, kind: &str) -> PathBuf {
        let mut files = fs::read_dir(self.path("state/jobs")).unwrap().map(|entry| entry.unwrap().path());
        files.next().unwrap().with_extension(kind)
    }

    fn corrupt_the_database(&self) {
        let _ = fs::remove_file(self.path("state/state.db-wal"));
        fs::write(self.path("state/state.db"), "not a database".repeat(1000)).unwrap();
    }

    /// Starts a held job, and kills the manager.
    fn interrupt(&self, config: &str) -> u64 {
        let manager = self.start(config);
        let id = self.begin(self.held_job("job").variable("SPOTRUNNER_RERUN", "always"));
        manager.stop(Signal::SIGKILL);
        id
    }

    #[track_caller]
    fn tells_of_damage(&self, manager: &Manager, parts: &[&str]) {
        let api = Api::of(self, manager);
        api.problem("damaged_state");
        assert_has(&api.get("/status")["problems"].to_string(), parts);
    }
}

#[test]
fn a_local_job_outlasts_a_corrupt_database() {
    let world = World::new();
    let id = world.interrupt(&format!("{LISTEN}{}", world.runner("shell")));
    world.corrupt_the_database();
    let manager = world.restart();
    world.tells_of_damage(&manager, &["state.db was damaged", "damaged-"]);
    world.release("job");
    assert_eq!((world.succeeded(id).lines_equal_to("released"), world.starts_of(id)), (1, 1));
    let api = Api::of(&world, &manager);
    manager.signal(Signal::SIGHUP);
    api.until("/status", |status| status["problems"] == serde_json::json!([]));
}

#[test]
fn a_script_on_a_forgotten_builder_is_not_started_again() {
    for (more_losses, cause) in [(&[][..], "its record of builder"), (&["record", "log"], "its record of this job")] {
        let world = World::new();
        let id = world.interrupt(&world.pool(&[], ""));
        world.corrupt_the_database();
        more_losses.iter().for_each(|kind| fs::remove_file(world.job_file(kind)).unwrap());
        let manager = world.restart();
        assert_eq!(world.finished(id).failure_reason.as_deref(), Some("runner_system_failure"));
        assert_has(&manager.log(), &[cause, "may still be running"]);
        assert_eq!((world.starts_of(id), world.google.compute.all_vms_ever().len()), (1, 1));
        world.release("job");
    }
}

#[test]
fn a_lost_log_or_a_cut_payload_costs_neither_the_job_nor_its_builder() {
    let world = World::new();
    let id = world.interrupt(&world.pool(&[], "IdleTime = 600"));
    let payload = fs::read(world.job_file("payload")).unwrap();
    fs::write(world.job_file("payload"), &payload[..payload.len() - 20]).unwrap();
    fs::remove_file(world.job_file("log")).unwrap();
    let manager = world.restart();
    world.tells_of_damage(&manager, &["The log of job 1"]);
    world.release("job");
    let job = world.succeeded(id);
    assert_eq!(["started", "released"].map(|line| job.lines_equal_to(line)), [1, 1]);
    manager.has_builders("idle", 1);
    assert_eq!(world.google.compute.calls(Call::Delete), 0);
}

#[test]
fn a_job_without_its_payload_is_named_and_stopped() {
    let world = World::new();
    world.interrupt(&format!("{LISTEN}{}", world.runner("shell")));
    fs::remove_file(world.job_file("payload")).unwrap();
    let manager = world.restart();
    world.tells_of_damage(&manager, &["job 1 of group/project", "cancel it there"]);
    let is_empty = |folder| fs::read_dir(world.path(folder)).unwrap().next().is_none();
    wait_until("its files and its agent to go", || is_empty("state/jobs") && is_empty("state/agents"));
    world.passes_a_job();
}

#[test]
fn a_job_that_two_managers_have_died_of_is_failed_by_the_third() {
    let world = World::new();
    world.google.compute.change(|conditions| conditions.boot_time = std::time::Duration::from_secs(3600));
    let mut manager = world.start(&world.pool(&[], ""));
    let id = world.enqueue(FakeJob::new(["true"]));
    world.prints(id, "Waiting for a builder");
    let key: u64 = world.job_file("payload").file_stem().unwrap().to_str().unwrap().parse().unwrap();
    for _ in 0..2 {
        wait_until("the job to wait", || manager.metric("jobs", "waiting") == 1.0);
        assert_eq!(world.gitlab.job(id).status, Status::Running);
        manager.stop(Signal::SIGKILL);
        // What a death in the midst of reading it leaves.
        let mut marks = fs::read(world.path("state/reading")).unwrap();
        marks[..8].copy_from_slice(&key.to_le_bytes());
        fs::write(world.path("state/reading"), marks).unwrap();
        manager = world.restart();
    }
    assert_has(&world.finished(id).log(), &["died twice"]);
}

#[test]
fn without_inodes_the_manager_takes_no_job_and_says_why() {
    // The mount is seen only by this thread and what it starts.
    let test = thread::spawn(|| {
        unshare(CloneFlags::CLONE_NEWNS).expect("this test needs root");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        let world = World::new();
        fs::create_dir(world.path("state")).unwrap();
        let options = Some("size=128m,nr_inodes=100");
        mount(Some("tmpfs"), &world.path("state"), Some("tmpfs"), MsFlags::empty(), options).unwrap();
        let manager = world.start(&format!("{LISTEN}{}", world.runner("shell")));
        manager.becomes_ready(true);

        let names = (0..).map(|number| world.path(format!("state/filler-{number}")));
        let fillers: Vec<_> = names.take_while(|name| fs::write(name, "").is_ok()).collect();
        assert_has(&Api::of(&world, &manager).problem("disk").to_string(), &["inodes"]);
        let id = world.enqueue(FakeJob::new(["true"]));
        wait_until("its last request to end", || world.gitlab.runner(crate::harness::TOKEN).held_requests == 0);
        manager.becomes_ready(false);
        assert_eq!(world.gitlab.job(id).status, Status::Pending);

        fillers.into_iter().for_each(|name| fs::remove_file(name).unwrap());
        world.succeeded(id);
        umount2(&world.path("state"), MntFlags::MNT_DETACH).unwrap();
    });
    test.join().unwrap();
}
