//! A runner's memory and CPU, idle and under load.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::ensure;
use nix::{sys::stat::Mode, unistd::mkfifo};

use crate::{
    Figure,
    gauges::{MB, hold},
    harness::{FakeJob, World, docker::bridge_address},
    image::Image,
    session::Session,
};

/// What GitLab asks for while someone watches.
const TRACE_INTERVAL_SECONDS: u32 = 3;
const SETTLING: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(4 * TRACE_INTERVAL_SECONDS as u64);
const LINE_BYTES: usize = 100;
const LINES_A_SECOND: usize = 10;

pub fn idle(program: &Path) -> anyhow::Result<Vec<Figure>> {
    let world = World::new();
    let session = Session::start(&world, program, "", "shell", "")?;
    session.await_long_poll()?;
    hold(2 * SETTLING)?;
    Ok(vec![
        ("idle: runner's anonymous memory, MB", session.process().anonymous_bytes()? / MB),
        ("idle: runner's resident memory, MB", session.process().resident_bytes()? / MB),
        ("idle: process tree's PSS, MB", session.tree_bytes() / MB),
    ])
}

/// Beside a silent job with a service, all that spotrunner does is to measure it and keep it alive.
pub fn measuring(program: &Path, helper: Option<&Path>) -> anyhow::Result<Vec<Figure>> {
    let (image, world) = (Image::load(helper)?, World::on(bridge_address()));
    let table = image.table() + "wait_for_services_timeout = -1";
    let session = Session::start(&world, program, "check_interval = 1", "docker", &table)?;
    let seconds = (3 * SETTLING + WINDOW).as_secs();
    let service =
        serde_json::json!({"services": [{"name": image.name, "alias": "service", "command": ["sleep", "999"]}]});
    let id = world.gitlab.enqueue(FakeJob::new(["echo started".into(), format!("sleep {seconds}")]).with(service))?;
    session.until("the script to start", || world.gitlab.job(id).lines_equal_to("started") > 0)?;
    let (before, began) = (session.tree.cpu()?, Instant::now());
    hold(WINDOW)?;
    let percent = (session.tree.cpu()? - before).div_duration_f64(began.elapsed()) * 100.0;
    ensure!(!world.gitlab.job(id).status.is_final(), "the job ended too soon");
    session.await_success(id)?;
    session.until("the job's containers to go", || image.containers().is_empty())?;
    Ok(vec![("measuring: process tree's CPU, % of a core", percent)])
}

pub fn load(program: &Path, jobs: u32) -> anyhow::Result<Vec<Figure>> {
    let world = World::new();
    world.gitlab.configure(|options| options.trace_interval_seconds = TRACE_INTERVAL_SECONDS);
    let (starts, stop, silence) = (world.path("starts"), world.path("stop"), world.path("silence"));
    mkfifo(&silence, Mode::S_IRWXU)?;
    let line = ".".repeat(LINE_BYTES - 1);
    // Waiting on a pipe starts no process, as `sleep` would.
    let pause = 1.0 / LINES_A_SECOND as f64;
    let turn = format!("echo $text; read -t {pause} <>{silence:?} || true; lines=$((lines + 1))");
    let script = [
        format!("echo >>{starts:?}; text={line}"),
        format!("until [ -e {stop:?} ]; do {turn}; done"),
        "echo \"printed $lines\"".into(),
    ];
    let session = Session::start(&world, program, &format!("concurrent = {jobs}"), "shell", "")?;
    let ids = world.gitlab.enqueue_all((0..jobs).map(|_| FakeJob::new(&script).variable("GIT_STRATEGY", "none")))?;
    session.until("every script to start", || fs::metadata(&starts).is_ok_and(|file| file.len() >= jobs.into()))?;
    hold(SETTLING)?;

    let (runner, began) = (session.process(), Instant::now());
    let (runners_cpu, trees_cpu) = (runner.cpu()?, session.tree.cpu()?);
    hold(WINDOW)?;
    let percent = |used: Duration| used.div_duration_f64(began.elapsed()) * 100.0;
    let (runners_cpu, trees_cpu) = (percent(runner.cpu()? - runners_cpu), percent(session.tree.cpu()? - trees_cpu));
    let figures = vec![
        ("load: runner's memory, MB", runner.resident_bytes()? / MB),
        ("load: process tree's PSS, MB", session.tree_bytes() / MB),
        ("load: runner's CPU, % of a core", runners_cpu),
        ("load: process tree's CPU, % of a core", trees_cpu),
    ];

    fs::write(stop, "")?;
    for id in ids {
        let log = session.await_success(id)?.record.log();
        let lines = log.lines().filter(|other| *other == line).count();
        ensure!(log.contains(&format!("\nprinted {lines}\n")), "the log of job {id} is not whole:\n{log}");
    }
    Ok(figures)
}
