//! The seconds that a runner adds before and after a job's script.

use std::{path::Path, time::Duration};

use anyhow::{Context, ensure};

use crate::{
    Figure,
    gauges::{hold, median},
    harness::{FakeJob, World, docker::bridge_address},
    image::Image,
    session::Session,
};

const OVERHEAD_JOBS: usize = 5;
const PICK_UP_JOBS: u32 = 5;
/// The default of `check_interval`.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// For what a runner does after it has sent a result.
const REST: Duration = Duration::from_millis(200);

pub fn overhead_in_docker(program: &Path, helper: Option<&Path>) -> anyhow::Result<Vec<Figure>> {
    let (image, world) = (Image::load(helper)?, World::on(bridge_address()));
    let session = Session::start(&world, program, "check_interval = 1", "docker", &image.table())?;
    let rest = || session.until("the job's containers to go", || image.containers().is_empty());
    let (first, later) = overhead(&session, rest)?;
    Ok(vec![("overhead_docker, s", later), ("overhead_docker: the first job, s", first)])
}

pub fn overhead_in_shell(program: &Path) -> anyhow::Result<Vec<Figure>> {
    let world = World::new();
    let session = Session::start(&world, program, "check_interval = 1", "shell", "")?;
    Ok(vec![("overhead_shell, s", overhead(&session, || hold(REST))?.1)])
}

/// From handing out a job that only gets its sources to its result: the first, and the median of those after it.
fn overhead(session: &Session, rest: impl Fn() -> anyhow::Result<()>) -> anyhow::Result<(f64, f64)> {
    let time = || {
        let job = session.run(FakeJob::new(["test -f README.md && echo cloned"]))?;
        ensure!(job.record.lines_equal_to("cloned") == 1, "the script found no sources:\n{}", job.record.log());
        rest()?;
        Ok((job.finished_at - job.taken_at).as_secs_f64())
    };
    let first = time()?;
    let later = (0..OVERHEAD_JOBS).map(|_| time()).collect::<anyhow::Result<_>>()?;
    Ok((first, median(later).context("no job ran")?))
}

/// From queueing a job to handing it out, at a runner that is waiting in a long poll.
pub fn pick_up(program: &Path) -> anyhow::Result<Vec<Figure>> {
    let world = World::new();
    let session = Session::start(&world, program, "concurrent = 10", "shell", "")?;
    let time = |turn: u32| {
        session.await_long_poll()?;
        // The jobs arrive evenly over a runner's cycle, as random ones would on average.
        hold(CHECK_INTERVAL * (2 * turn + 1) / (2 * PICK_UP_JOBS))?;
        let job = session.run(FakeJob::new(["true"]).variable("GIT_STRATEGY", "none"))?;
        Ok((job.taken_at - job.record.queued_at).as_secs_f64() * 1000.0)
    };
    let times = (0..PICK_UP_JOBS).map(time).collect::<anyhow::Result<_>>()?;
    Ok(vec![("pick_up, ms", median(times).context("no job ran")?)])
}
