//! What the planner is shown: builders and waiting jobs.

use chrono::{DateTime, TimeDelta, Utc};

use crate::{Outdated, Placement, ProjectId, Reuse};

/// Life that a builder must have beyond a job's deadline, for stopping the job and reading its log.
pub const WIND_DOWN: TimeDelta = TimeDelta::minutes(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Asked of the cloud. `stalled` means that the cloud is not answering.
    Ordered {
        stalled: bool,
    },
    Booting,
    /// Will be idle in a moment: it is cleaning up after a job, or being adopted after a restart.
    Settling,
    Idle {
        since: DateTime<Utc>,
    },
    Busy,
    /// Has no job and does not answer.
    Unreachable,
    Deleting(Removal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Asked,
    /// The VM may be running, and there is no telling for how long.
    Stuck,
    /// The cloud has accepted the delete or stopped the VM, so it no longer counts towards `limit`.
    Accepted,
}

#[derive(Clone, Debug)]
pub struct Builder<'a> {
    pub placement: &'a Placement,
    pub state: State,
    pub created_at: DateTime<Utc>,
    /// When the cloud will end the VM, at the earliest.
    pub ends_at: DateTime<Utc>,
    pub uses: u32,
    pub last_project: Option<ProjectId>,
    /// Has run a privileged job of an unprotected ref.
    pub tainted: bool,
    /// Why it must get no more jobs.
    pub unfit: Option<&'a str>,
    /// How it differs from a builder made now, apart from its placement and age, which the planner can see.
    pub outdated: Option<Outdated>,
    pub replacement: Option<Replacement>,
}

/// How far the builder that was made to take another's place has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replacement {
    UnderWay,
    Ready,
}

impl Replacement {
    pub fn by(successor: State) -> Option<Self> {
        successor.is_in_service().then_some(if successor.is_new() { Self::UnderWay } else { Self::Ready })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct WaitingJob {
    pub project: ProjectId,
    pub protected: bool,
    pub deadline: DateTime<Utc>,
    /// The builder, by index, on which it has failed before its script.
    pub avoids: Option<usize>,
}

impl WaitingJob {
    /// Tells whether a builder may serve it.
    pub fn requirements(&self, reuse: Reuse) -> impl Fn(&Builder<'_>) -> bool {
        let needed_until = self.deadline + WIND_DOWN;
        move |builder| {
            let trusted = !(self.protected && builder.tainted);
            let allowed = match reuse {
                Reuse::Any => true,
                Reuse::Protect => trusted,
                Reuse::SameProject => trusted && builder.last_project.is_none_or(|project| project == self.project),
            };
            allowed && builder.ends_at >= needed_until
        }
    }
}

impl State {
    pub fn is_in_service(self) -> bool {
        !matches!(self, Self::Unreachable | Self::Deleting(_))
    }

    /// Counts towards `MaxGrowthRate`.
    pub fn is_new(self) -> bool {
        matches!(self, Self::Ordered { .. } | Self::Booting)
    }
}

impl Builder<'_> {
    pub fn is_coming(&self) -> bool {
        self.state.is_new() || self.state == State::Settling
    }

    pub fn idle_since(&self) -> Option<DateTime<Utc>> {
        match self.state {
            State::Idle { since } => Some(since),
            _ => None,
        }
    }
}
