//! Many jobs through real processes, while VMs are preempted and the manager is killed, stopped and reloaded.

use std::{
    collections::BTreeMap,
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use spotrunner_sandbox::compute::Power;

use crate::harness::{FakeJob, Record, Status, World, wait_until, wait_until_within};

const LINES: u32 = 20;
/// A run in which no job ends for this long has hung.
const LONGEST_STALL: Duration = Duration::from_secs(180);

#[test]
fn a_short_soak() {
    soak(40);
}

#[test]
#[ignore = "takes several minutes: cargo test --test system the_full_soak -- --ignored --nocapture"]
fn the_full_soak() {
    soak(1000);
}

#[test]
fn terms_under_load_fail_no_job() {
    terms(12);
}

#[test]
#[ignore = "takes several minutes: cargo test --test system five_hundred_terms -- --ignored --nocapture"]
fn five_hundred_terms() {
    terms(500);
}

/// Builders serve two jobs each, so that at any moment some jobs wait for a boot while others run or upload.
fn terms(count: usize) {
    let world = World::new();
    let (gitlab, compute) = (&world.gitlab, &world.google.compute);
    compute.change(|conditions| conditions.boot_time = Duration::from_millis(500));
    gitlab.add_runner("glrt-local");
    let script = [&format!("echo $CI_JOB_ID >>{:?}", world.path("starts")), "sleep 0.5", "seq 50000 >numbers"];
    let job = FakeJob::new(script).artifacts(&["numbers"]);
    let config = world.pool(&[], "IdleTime = 2\nMaxBuilds = 2").replace("concurrent = 4", "concurrent = 8");
    let mut manager = world.start(&(config + &world.runner_as("local", "glrt-local", "shell") + "limit = 2\n"));
    let (mut random, mut met) = (fastrand::Rng::with_seed(2), BTreeMap::<&str, usize>::new());
    for _ in 0..count {
        gitlab.enqueue_all(vec![job.clone(); 8 - gitlab.count(|job| job.status == Status::Pending)]).unwrap();
        // This places the signal, every fifth time within the start.
        sleep(Duration::from_millis(if random.u8(..5) == 0 { random.u64(..60) } else { random.u64(60..1200) }));
        manager.signal(Signal::SIGTERM);
        manager.exit();
        for job in gitlab.jobs().iter().filter(|job| job.status.is_live()) {
            let stage = match (job.log().contains("Using "), world.starts_of(job.id), job.artifacts.len()) {
                (false, ..) => "waiting",
                (_, 0, _) => "preparing",
                (_, _, 0) => "running or uploading",
                _ => "reporting",
            };
            *met.entry(stage).or_default() += 1;
        }
        manager = world.restart();
    }
    wait_until_within(LONGEST_STALL, "every job to end", || gitlab.count(|job| !job.status.is_final()) == 0);
    for job in gitlab.jobs() {
        let (id, log) = (job.id, job.log());
        assert_eq!((job.status, world.starts_of(id), job.artifacts.len()), (Status::Success, 1, 1), "job {id}:\n{log}");
        assert!(!log.contains("moves to"), "job {id}:\n{log}");
    }
    wait_until_within(LONGEST_STALL, "every VM to go", || compute.vms().is_empty());
    println!("{count} TERMs, {} jobs, all passed once. The TERMs met jobs that were {met:?}", gitlab.jobs().len());
}

fn soak(count: usize) {
    let world = World::new();
    let (gitlab, compute, started) = (&world.gitlab, &world.google.compute, Instant::now());
    compute.change(|conditions| conditions.boot_time = Duration::from_millis(300));
    // QUIT waits for a held request.
    gitlab.configure(|options| options.long_poll = Duration::from_secs(2));
    let script = [
        format!("echo $CI_JOB_ID >>{:?}", world.path("starts")),
        format!("for n in $(seq {LINES}); do echo line $n; sleep 0.05; done"),
    ];
    let job = |number: usize| {
        FakeJob::new(&script).variable("SPOTRUNNER_RERUN", if number.is_multiple_of(2) { "always" } else { "never" })
    };
    gitlab.enqueue_all((0..count).map(job)).unwrap();
    let config = world.pool(&[], "IdleTime = 2").replace("concurrent = 4", "concurrent = 8");
    let config = config.replace("[runners.machine]", "limit = 8\n[runners.machine]");
    let mut manager = world.start(&config);

    let mut received = Vec::new();
    let mut random = fastrand::Rng::with_seed(1);
    let (mut kills, mut preemptions, mut progress) = (Vec::new(), 0, (0, Instant::now()));
    use Signal::*;
    let mut signals = [SIGKILL, SIGTERM, SIGHUP, SIGKILL, SIGQUIT, SIGTERM].into_iter().cycle();
    let mut sent = BTreeMap::<_, usize>::new();
    while gitlab.count(|job| job.status == Status::Pending || (job.status.is_live() && job.heard_from)) > 0 {
        // These pauses pace the faults; nothing is waited for by them.
        sleep(Duration::from_millis(random.u64(500..2000)));
        let running = compute.vms().into_iter().filter(|vm| vm.power == Power::Running).collect::<Vec<_>>();
        if let Some(vm) = random.choice(running) {
            compute.preempt(&vm.name, Duration::from_millis(random.choice([0, 1000]).unwrap()));
            preemptions += 1;
        }
        sleep(Duration::from_millis(random.u64(500..2000)));
        assert!(manager.is_running());
        let signal = signals.next().unwrap();
        *sent.entry(signal.as_str()).or_default() += 1;
        manager.logs("Starting spotrunner");
        if signal == SIGHUP {
            world.write_config(&config.replace("name = \"test\"", &format!("name = \"test-{}\"", random.u8(..))));
            manager.signal(signal);
            continue;
        }
        manager.signal(signal);
        kills.extend((signal == SIGKILL).then(Instant::now));
        assert!(manager.exit().success() || signal == SIGKILL);
        received.extend(manager.log().lines().filter_map(received_job));
        manager = world.restart();
        let ended = gitlab.count(|job| job.status.is_final());
        progress = if ended > progress.0 { (ended, Instant::now()) } else { progress };
        assert!(progress.1.elapsed() < LONGEST_STALL, "no job has ended since job {ended}");
    }
    manager.becomes_ready(true);
    wait_until("the manager to hold no job", || manager.metric("jobs", "") == 0.0);
    wait_until_within(LONGEST_STALL, "every VM to go", || compute.vms().is_empty());

    let mut starts = BTreeMap::<u64, usize>::new();
    fs::read_to_string(world.path("starts"))
        .unwrap()
        .lines()
        .for_each(|id| *starts.entry(id.parse().unwrap()).or_default() += 1);
    let mut outcomes = BTreeMap::<&str, usize>::new();
    for job in gitlab.jobs() {
        assert!(job.status.is_final() || !received.contains(&job.id), "job {} was received and then lost", job.id);
        *outcomes.entry(judge(&job, starts.get(&job.id).copied().unwrap_or(0), &kills)).or_default() += 1;
    }
    assert!(compute.most_vms() <= 8 && preemptions > 0 && !received.is_empty());
    let (vms, seconds) = (compute.all_vms_ever().len(), started.elapsed().as_secs());
    println!("{count} jobs, {sent:?}, {preemptions} preemptions, {vms} VMs made, 0 left, {seconds} s: {outcomes:#?}");
}

fn received_job(line: &str) -> Option<u64> {
    line.strip_prefix("Checking for jobs... received")?.split_once("job=")?.1.split(' ').next()?.parse().ok()
}

fn judge(job: &Record, starts: usize, kills: &[Instant]) -> &'static str {
    let (id, log) = (job.id, job.log());
    let reruns = log.matches("runs again").count();
    let may_rerun = job.job.variables[0]["value"] == "always";
    assert!(starts <= 1 + reruns && reruns <= if may_rerun { 2 } else { 0 }, "job {id} started {starts} times:\n{log}");
    let last_run = log.rsplit("Using builder").next().unwrap();
    let lines: Vec<u32> = last_run.lines().filter_map(|line| line.strip_prefix("line ")?.parse().ok()).collect();
    assert!(lines.iter().copied().eq(1..=lines.len() as u32), "job {id} has a gap or a repeat:\n{log}");
    match job.status {
        Status::Success => {
            assert!(starts >= 1 && lines.len() as u32 == LINES, "job {id} passed without running:\n{log}");
            if reruns > 0 {
                "passed after a rerun"
            } else if log.contains("moves to") {
                "passed after a move"
            } else {
                "passed"
            }
        }
        Status::Failed => {
            assert_eq!(job.failure_reason.as_deref(), Some("runner_system_failure"), "job {id}:\n{log}");
            assert!(log.contains("was preempted") && (!may_rerun || reruns == 2), "job {id} failed needlessly:\n{log}");
            "failed as preempted"
        }
        // GitLab cannot take a job back, so one whose payload had not reached the disk at a kill is stranded.
        _ => {
            let taken_at = job.taken_at.unwrap();
            let gap = kills.iter().map(|&kill| kill.max(taken_at) - kill.min(taken_at)).min().unwrap();
            assert!(gap < Duration::from_secs(1) && !job.heard_from && starts == 0, "job {id} was lost:\n{log}");
            println!("job {id} was handed out within {gap:?} of a kill");
            "stranded: handed out at the instant of a kill"
        }
    }
}
