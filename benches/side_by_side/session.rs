//! One runner of either make, fresh, with a GitLab and a folder of its own.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};

use crate::{
    gauges::{Cgroup, Process, until},
    harness::{FakeJob, Manager, Record, Status, World},
};

const PATIENCE: Duration = Duration::from_secs(180);

pub struct Session<'a> {
    world: &'a World,
    token: String,
    /// Holds the runner and all that it starts, detached or not, and ends them with the session.
    pub tree: Cgroup,
    runner: Manager,
}

/// Marks what a run leaves in Docker. As long as the part of its token that gitlab-runner names volumes by.
pub fn mark() -> String {
    format!("b{:07}", std::process::id())
}

impl<'a> Session<'a> {
    /// `global` holds top-level keys, and `more` follows the head of the runner's table.
    pub fn start(world: &'a World, program: &Path, global: &str, executor: &str, more: &str) -> anyhow::Result<Self> {
        let token = format!("{}SideBySide", mark());
        world.gitlab.add_runner(&token);
        let runner = world.runner_as("bench", &token, executor);
        let config = format!("{global}\n[spotrunner]\nmanager_id = {:?}\n{runner}{more}", mark());
        fs::write(world.path("config.toml"), config)?;
        let tree = Cgroup::new()?;
        let runner = world.spawn(tree.confine(&mut world.command(program))?);
        let session = Self { world, token, tree, runner };
        session.until("the first job request", || world.gitlab.runner(&session.token).requests > 0)?;
        Ok(session)
    }

    pub fn process(&self) -> Process {
        Process(self.runner.pid())
    }

    /// The proportional set size of the runner and all that it started.
    pub fn tree_bytes(&self) -> f64 {
        // A process may end between the list and the look.
        self.tree.processes().into_iter().filter_map(|process| process.proportional_bytes().ok()).sum()
    }

    pub fn await_long_poll(&self) -> anyhow::Result<()> {
        self.until("a long poll", || self.world.gitlab.runner(&self.token).held_requests > 0)
    }

    pub fn run(&self, job: FakeJob) -> anyhow::Result<Finished> {
        self.await_success(self.world.gitlab.enqueue(job)?)
    }

    pub fn await_success(&self, id: u64) -> anyhow::Result<Finished> {
        self.until(&format!("job {id} to end"), || self.world.gitlab.with_job(id, |job| job.status.is_final()))?;
        let record = self.world.gitlab.job(id);
        ensure!(record.status == Status::Success, "job {id} failed:\n{}", record.log());
        let (taken_at, finished_at) = record.taken_at.zip(record.finished_at).context("the job has no times")?;
        Ok(Finished { record, taken_at, finished_at })
    }

    pub fn until(&self, what: &str, mut is_so: impl FnMut() -> bool) -> anyhow::Result<()> {
        until(what, PATIENCE, || self.process().resident_bytes().map(|_| is_so())).inspect_err(|_| {
            let log = self.runner.log();
            eprintln!("{}", &log[log.floor_char_boundary(log.len().saturating_sub(2000))..]);
        })
    }
}

pub struct Finished {
    pub record: Record,
    pub taken_at: Instant,
    pub finished_at: Instant,
}
