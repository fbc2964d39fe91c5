//! What an operator sees and does: HTTP, logs, signals and the state folder.

use std::{fs, io::Write, os::unix::fs::PermissionsExt, thread};

use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sched::{CloneFlags, unshare},
    sys::signal::Signal,
};
use serde_json::Value;

use crate::{
    harness::{FakeJob, Status, World, wait_until},
    scene::assert_has,
};

#[test]
fn metrics_and_probes_tell_what_happened() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    manager.becomes_ready(true);
    let id = world.begin(world.held_job("job"));
    assert_eq!((manager.metric("jobs", "running"), manager.metric("builders", "busy")), (1.0, 1.0));
    world.release("job");
    world.succeeded(id);
    manager.has_builders("idle", 1);
    for (name, label) in
        [("jobs_finished_total", "success"), ("job_wait_seconds_count", "test"), ("boot_seconds_count", "test")]
    {
        assert_eq!(manager.metric(name, label), 1.0, "{name}");
    }
    assert!(manager.metric("api_calls_total", "gitlab") >= 3.0 && manager.metric("api_calls_total", "insert") == 1.0);
    assert_eq!((manager.get("/healthz").0, manager.get("/elsewhere").0), (200, 404));
}

#[test]
fn logs_come_in_the_format_asked_for() {
    let world = World::new();
    let log_in = |format: &str| {
        let manager =
            world.start(&format!("log_format = {format:?}\nlog_level = \"debug\"\n{}", world.runner("shell")));
        world.passes_a_job();
        let logged = (manager.logs("Job succeeded"), manager.log());
        // After TERM, the next start might see the job to its end once more.
        manager.stop(Signal::SIGQUIT);
        logged
    };
    let (line, _) = log_in("runner");
    assert!(line.starts_with("Job succeeded   ") && line.contains(" job=1"), "{line}");
    let (line, log) = log_in("text");
    assert_has(&line, &[" level=info msg=\"Job succeeded\"", " job=2"]);
    assert!(log.lines().all(|line| line.starts_with("time=")), "{log}");
    let (line, log) = log_in("json");
    let entry: Value = serde_json::from_str(&line).unwrap();
    assert_eq!((&entry["level"], &entry["job"]), (&"info".into(), &3.into()));
    assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).unwrap()["time"].is_string()), "{log}");
}

#[test]
fn quit_takes_no_more_jobs_and_waits_for_the_running_one() {
    let world = World::new();
    let mut manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let running = world.begin(world.held_job("job"));
    manager.signal(Signal::SIGQUIT);
    assert_has(&manager.becomes_ready(false), &["stopping"]);
    let late = world.enqueue(FakeJob::new(["true"]));
    world.release("job");
    assert!(manager.exit().success());
    assert_eq!([running, late].map(|id| world.gitlab.job(id).status), [Status::Success, Status::Pending]);
}

#[test]
fn hup_keeps_the_old_config_when_the_new_one_is_broken() {
    let world = World::new();
    let manager = world.start(&world.runner("shell"));
    world.passes_a_job();
    world.write_config("concurrent = ");
    manager.signal(Signal::SIGHUP);
    assert_has(&manager.logs("Keeping the old configuration"), &["config.toml:2"]);
    world.passes_a_job();
}

#[test]
fn shutdown_drain_deletes_idle_builders_and_spares_busy_ones() {
    let world = World::new();
    let config = world.pool(&[], "IdleCount = 1\nIdleTime = 600");
    let manager = world.start(&config);
    let id = world.begin(world.held_job("job"));
    manager.has_builders("idle", 1);
    manager.stop(Signal::SIGTERM);
    assert_eq!(world.google.compute.vms().len(), 2);

    let manager = world.start(&format!("machine.shutdown_drain.enabled = true\n{config}"));
    manager.has_builders("idle", 1);
    manager.stop(Signal::SIGTERM);
    assert_eq!(world.has_vms(1)[0].id, world.vm_of(id).id);
    let _manager = world.restart();
    world.release("job");
    world.succeeded(id);
}

#[test]
fn a_jobs_secrets_are_private_on_disk_and_leave_with_the_job() {
    let world = World::new();
    let manager = world.start(&world.pool(&[], "IdleTime = 600"));
    let id = world.begin(world.held_job("job").variable_with("PASSWORD", "hunter2hunter2", &["masked"]));
    let modes_of_holders = |folder| {
        let files = walkdir::WalkDir::new(world.path(folder)).into_iter().filter_map(Result::ok);
        let holds_it = |path: &std::path::Path| {
            fs::read(path).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains("hunter2"))
        };
        let holders = files.filter(|file| file.file_type().is_file() && holds_it(file.path()));
        holders
            .filter_map(|file| Some(fs::metadata(file.path()).ok()?.permissions().mode() & 0o777))
            .collect::<Vec<_>>()
    };
    assert_eq!(modes_of_holders("state"), [0o600]);
    world.release("job");
    world.succeeded(id);
    manager.has_builders("idle", 1);
    wait_until("the secret to be wiped", || modes_of_holders("state").is_empty() && modes_of_holders("vms").is_empty());
}

#[test]
fn with_its_disk_full_the_manager_takes_no_job_and_loses_none() {
    // The mount is seen only by this thread and what it starts.
    let test = thread::spawn(|| {
        unshare(CloneFlags::CLONE_NEWNS).expect("this test needs root");
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
        let world = World::new();
        fs::create_dir(world.path("state")).unwrap();
        mount(Some("tmpfs"), &world.path("state"), Some("tmpfs"), MsFlags::empty(), Some("size=128m")).unwrap();
        let manager = world.start(&world.pool(&[], "IdleTime = 600"));
        let ending = format!("seq 20000; touch {:?}", world.path("ended"));
        let running = world.begin(world.held_job("job").after_script([ending]));

        let mut filler = fs::File::create(world.path("state/filler")).unwrap();
        while filler.write_all(&[0; 1 << 16]).is_ok() {}
        assert_has(&manager.becomes_ready(false), &["disk is full"]);
        let queued = world.enqueue(FakeJob::new(["true"]));
        world.release("job");
        wait_until("the job to end", || world.path("ended").exists());
        assert_eq!(world.gitlab.job(queued).status, Status::Pending);

        filler.set_len(0).unwrap();
        let log = world.succeeded(running).log();
        assert!(log.lines().filter_map(|line| line.parse::<u32>().ok()).eq(1..=20000));
        world.succeeded(queued);
        manager.stop(Signal::SIGTERM);
        let _manager = world.restart();
        world.passes_a_job();
        umount2(&world.path("state"), MntFlags::MNT_DETACH).unwrap();
    });
    test.join().unwrap();
}

#[test]
fn shell_jobs_run_as_the_user_that_the_flag_names() {
    let world = World::new();
    for (folder, mode) in [("", 0o755), ("work", 0o777)] {
        fs::set_permissions(world.path(folder), fs::Permissions::from_mode(mode)).unwrap();
    }
    world.write_config(&world.runner("shell"));
    let start = |user| world.spawn(world.command(crate::harness::PROGRAM.as_ref()).args(["--user", user]));
    let mut refused = start("no-such-user");
    assert!(!refused.exit().success());
    assert_has(&refused.log(), &["--user", "no such user"]);

    let _manager = start("nobody");
    let script = ["echo \"$(id -un) $USER $(stat -c %U .git \"$NOTE\" | xargs)\"", "mkdir out; touch out/file"];
    let job = FakeJob::new(script).variable_with("NOTE", "text", &["file"]).artifacts(&["out"]).cache("key", &["out"]);
    let job = world.succeeded(world.enqueue(job));
    assert_eq!(job.lines_equal_to("nobody nobody nobody nobody"), 1);
    assert_has(&job.log(), &["Created cache", "Uploaded artifacts.zip"]);
}
