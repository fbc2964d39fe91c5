//! What the manager's tasks tell its loop. The loop alone changes the tables of jobs and builders.

use std::{
    fmt,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use chrono::{DateTime, Utc};
use spotrunner_cloud::{Shape, Survey};
use spotrunner_config::Runner;
use spotrunner_gitlab::ApiError;
use spotrunner_link::Link;
use spotrunner_pool::{BuilderName, Placement, Removal, RunnerId};
use spotrunner_protocol::{Access, CacheUse};
use spotrunner_store::{BootPhase, BuilderEnd, Claim, GivenSize, JobKey, Setback, Slot};
use tokio::sync::{mpsc, oneshot, watch};

use crate::{builder_handle::BuilderHandle, runners::FalseStart, taken_job::TakenJob};

pub enum Event {
    Polled { request: JobKey, answer: Polled },
    Surveyed { runner: RunnerId, shape: Box<Shape>, survey: Result<Arc<Survey>, String> },
    Builder { name: BuilderName, news: BuilderNews },
    Job { key: JobKey, news: JobNews },
}

pub enum Polled {
    Job(Box<TakenJob>),
    Nothing { last_update: Option<String>, long_polling: bool },
    Failed(ApiError),
}

pub enum BuilderNews {
    /// The cloud is not answering the create call.
    Stalled,
    Created,
    Passed(BootPhase, Duration),
    Ready {
        access: Access,
        link: Arc<dyn Link>,
        slots: u32,
    },
    Answering,
    Silent,
    /// Silent for long, though the cloud says that it runs.
    Unresponsive,
    Released(Claim),
    Unfit(String),
    /// Of preemption, with time left for its jobs.
    Notice,
    Ended(BuilderEnd),
    Removal(Removal),
    /// Several calls to delete it have failed in a row.
    DeleteFailing,
    /// The cloud says that it runs no more.
    Halted,
    Gone,
}

pub enum JobNews {
    NeedsHost(HostRequest),
    Attempt(AttemptNews),
    /// It has failed, and its agent keeps its container until then.
    Held(BuilderName, DateTime<Utc>),
    /// It has reached its script elsewhere, so this builder was at fault.
    Blames(Setback),
    /// Whether it would run again, should the preemption that it has notice of cut it off.
    NeedsStandby(bool),
    /// The next job can have its checkout and volumes, while its containers are still being removed.
    LeftItsFolders,
    /// The outcome is stored, and the job needs its host no more.
    Vacated,
    Reported,
}

/// What a job teaches about its runner.
pub enum AttemptNews {
    /// It has its first host, after this long.
    Placed(Duration),
    /// Its script may begin. It was allowed these images, and needed no credentials of its own for them.
    Started(Option<BuilderName>, Vec<String>),
    FalseStart(Option<BuilderName>, Box<FalseStart>),
    /// An attempt has ended, and had caches.
    UsedCaches(CacheUse),
}

impl JobNews {
    pub fn concerns_the_plan(&self) -> bool {
        !matches!(self, Self::Attempt(_) | Self::LeftItsFolders)
    }
}

pub struct HostRequest {
    pub attempt: u32,
    /// The attempt has a builder already, from before a restart.
    pub is_resuming: bool,
    /// An earlier attempt's script may still be running.
    pub is_rerun: bool,
    /// The builder of that script.
    pub left_behind: Option<BuilderName>,
    /// The builder on which it has failed before its script.
    pub avoids: Option<BuilderName>,
    /// The builder on which its last attempt ended for want of memory.
    pub outgrown: Option<BuilderName>,
    pub size: Option<GivenSize>,
    /// Its runner was out of the config when it resumed, so no size could be chosen.
    pub lacks_runner: bool,
    /// Those that a builder can pull before it is given the job.
    pub images: Vec<String>,
    pub reply: oneshot::Sender<Offered>,
    pub why_waiting: watch::Sender<Option<Wait>>,
    /// Stays set, since the builder that it was kept off may be deleted to make way.
    pub was_barred: AtomicBool,
}

#[derive(Clone, PartialEq)]
pub enum Wait {
    /// For one of the `concurrent` jobs to end.
    Turn,
    /// For the jobs on a shared builder to end.
    Emptying { is_barred: bool },
    /// For a new builder, since `reuse` has kept it off the free ones.
    Barred,
    /// With the fault that holds the pool back, if any.
    Builder(Option<String>),
}

impl Wait {
    const BARRED: &str = "the runner's `reuse` keeps this job off the free builders, for what they have run";

    /// `None` if a builder is simply on its way.
    pub fn cause(&self) -> Option<String> {
        Some(match self {
            Self::Turn => "as many jobs are running as `concurrent` allows".into(),
            Self::Emptying { is_barred: true } => format!("no VM can be added, and {}", Self::BARRED),
            Self::Emptying { .. } => {
                "no VM can be added, and the free slots are on builders that are to be replaced".into()
            }
            Self::Barred => Self::BARRED.into(),
            Self::Builder(fault) => fault.clone()?,
        })
    }

    /// `max_wait` is for faults. A wait for other jobs may take as long as they do.
    pub fn is_bounded(&self) -> bool {
        matches!(self, Self::Builder(_) | Self::Barred)
    }
}

impl HostRequest {
    pub fn explain(&self, wait: Wait) {
        if *self.why_waiting.borrow() != Some(wait.clone()) {
            self.why_waiting.send_replace(Some(wait));
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Turn => return formatter.write_str("Waiting for another job to end, since `concurrent` are running"),
            Self::Emptying { .. } => "Waiting for a builder to empty",
            Self::Barred | Self::Builder(_) => "Waiting for a builder",
        })?;
        self.cause().iter().try_for_each(|cause| write!(formatter, ": {cause}"))
    }
}

pub enum Offered {
    Vm(Slot, Box<Lease>),
    Local(Slot, Arc<Runner>),
    BuilderIsGone,
    RunnerIsGone,
    RunnerIsBack(Arc<Runner>),
}

pub struct Lease {
    pub name: BuilderName,
    pub project: String,
    pub placement: Placement,
    pub is_warm: bool,
    /// The job's own, on a builder that has several.
    pub slot: Option<u32>,
    pub slots: u32,
    /// The builder's, counting this job.
    pub uses: u32,
    pub neighbours: usize,
    pub link: Arc<dyn Link>,
    pub handle: Arc<BuilderHandle>,
    /// `None` for a job whose runner has left the config.
    pub runner: Option<Arc<Runner>>,
}

#[derive(Clone)]
pub struct Events(pub mpsc::Sender<Event>);

impl Events {
    pub async fn send(&self, event: Event) {
        // The loop is gone only when the process is about to end, and then no task may take another step.
        if self.0.send(event).await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}
