//! Where a job's stages run: in containers, or in a shell of this host.

pub mod docker;
mod lifeline;
mod shell;
mod task_output;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use lifeline::Lifeline;
use spotrunner_job::{Assignment, Job};
use task_output::TaskOutput;
use tokio_util::sync::CancellationToken;

use crate::{
    Program,
    fault::Fault,
    host::{Cgroup, Lease},
    log::{Log, LogWriter},
    task::{Place, Task, Work},
    usage::Meter,
};

/// How long a script has to end after `TERM`.
const GRACE: Duration = Duration::from_secs(10);

/// All that is known about the job at hand.
pub struct Context {
    pub job: Job,
    pub assignment: Assignment,
    pub log: Log,
    pub meter: Meter,
    pub program: Program,
    /// Set on a builder that is the agent's own.
    pub lease: Option<Arc<Lease>>,
    /// Set on a shared builder.
    pub private_images: Option<docker::PrivateImages>,
    /// The helper image was pulled when the builder was prepared.
    pub helper_is_fresh: bool,
    /// How long a transfer waits for a server that is away.
    pub outage: Duration,
    /// How long Docker may stay silent.
    pub docker_patience: Duration,
    /// `CI_JOB_STATUS`, once the script has ended.
    pub status: OnceLock<&'static str>,
}

/// Asks a script to end.
#[derive(Default)]
pub struct Stop {
    pub asked: CancellationToken,
    /// The whole job is over, so no one waits long.
    pub urgent: CancellationToken,
}

#[async_trait]
pub trait Executor: Send {
    fn name(&self) -> &'static str;

    /// May be dropped half-way. With `may_overlap`, it may leave to the background what `work` does not need.
    async fn prepare(&mut self, may_overlap: bool) -> Result<(), Fault>;

    /// Is cancelled once `finish_preparing` is certain to fail.
    fn failure_in_background(&self) -> tokio_util::sync::CancellationToken {
        Default::default()
    }

    /// Whether `prepare` has left something to `finish_preparing`.
    fn is_preparing(&self) -> bool {
        false
    }

    /// False if the overlap has turned out to matter. All is then undone, and the job needs a new executor.
    async fn finish_preparing(&mut self) -> Result<bool, Fault> {
        Ok(true)
    }

    /// Gives the exit code. If it is dropped half-way, the work ends no later than the next call.
    async fn work(&mut self, work: Work) -> Result<i32, Fault>;

    /// The user who must be given the job's files, if they are not writable by all.
    fn files_owner(&self) -> Option<(u32, u32)> {
        None
    }

    /// Waits for what `prepare` began in the background, and fails if the builder could not do it.
    async fn confirm_start(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Runs the author's commands, and gives the exit code.
    async fn script(&mut self, text: &str, stop: &Stop) -> Result<i32, Fault>;

    /// Names those that have died and are not named yet. None is heard from afterwards.
    async fn end_services(&mut self) {}

    /// Has the container of the job's own script run again and wait, so that it can be entered.
    async fn hold(&mut self) -> anyhow::Result<()> {
        anyhow::bail!("only a container can be held")
    }

    /// False if `prepare` did not get far enough for `work`.
    fn can_work(&self) -> bool {
        true
    }

    /// Removes all that was made for the job.
    async fn tear_down(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

pub fn for_job(context: &Arc<Context>) -> Box<dyn Executor> {
    match &context.job.settings.docker {
        Some(settings) => Box::new(docker::Containers::new(context.clone(), settings.clone())),
        None => Box::new(shell::Shell(context.clone())),
    }
}

impl Context {
    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.lease.as_ref()?.cgroup.as_deref()
    }

    /// Where the kernel counts all of a shell job's work.
    pub fn shells_cgroup(&self) -> Option<PathBuf> {
        self.cgroup().filter(|_| self.job.settings.docker.is_none())?.folder()
    }

    /// Whether the kernel has killed the job to free its builder's memory. If so, the log is told once.
    pub fn explain_kill(&self) -> bool {
        let Some(cgroup) = self.cgroup().filter(|cgroup| cgroup.was_killed()) else { return false };
        cgroup.explain_kill().iter().for_each(|why| self.log.error(why));
        self.meter.note_lack_of_machine_memory();
        true
    }

    /// Keeps an image's repository or a volume from being pruned.
    async fn claim(&self, name: &str) {
        if let Some(lease) = &self.lease {
            lease.claim.add(name).await;
        }
    }

    /// The line that makes `spotrunner-agent task` do `work`.
    fn task_line(&self, work: Work) -> String {
        let job = &self.job;
        let mut environment = if work.needs_environment() { job.variables.environment() } else { Vec::new() };
        environment.extend(self.status.get().map(|status| ("CI_JOB_STATUS".into(), status.to_string())));
        let task = Task {
            place: Place { project: job.folders.project.clone().into(), temp: job.folders.temp.clone().into() },
            environment,
            open_umask: job.settings.docker.is_some() && !job.flag("FF_DISABLE_UMASK_FOR_DOCKER_EXECUTOR"),
            work,
            outage: self.outage,
        };
        serde_json::to_string(&task).expect("all of a task's paths came from text") + "\n"
    }
}
