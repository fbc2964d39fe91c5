//! What the planner is shown: builders and waiting jobs.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};

use crate::{Outdated, Placement, Policy, ProjectId, Reuse};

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
    /// Has at least one job.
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
    pub slots: Slots,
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

/// How a builder's slots are used. With one slot, its state says it all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    pub total: u32,
    pub running: u32,
    /// Will be free in a moment.
    pub settling: u32,
    /// One of them holds a job of a protected ref, or what that has left.
    pub has_protected: bool,
}

impl Slots {
    pub const fn empty(total: u32) -> Self {
        Self { total, running: 0, settling: 0, has_protected: false }
    }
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
    pub fit: Fit,
}

/// The size of builder that a job is to get.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fit {
    /// Its place in the policy's `sizes`.
    pub size: usize,
    /// It was chosen to save money, so `default` will do while that size cannot be had.
    pub is_flexible: bool,
    /// How long the job should take, if that is known.
    pub expected: Option<Duration>,
}

impl WaitingJob {
    /// Tells whether a builder may serve it.
    pub fn requirements(&self, policy: &Policy) -> impl Fn(&Builder<'_>) -> bool {
        let needed_until = self.deadline + WIND_DOWN;
        move |builder| {
            self.may_follow_on(builder, policy)
                && builder.ends_at >= needed_until
                && policy.size_of(builder.placement) == Some(self.fit.size)
        }
    }

    fn may_follow_on(&self, builder: &Builder<'_>, policy: &Policy) -> bool {
        let trusted = !(self.protected && builder.tainted);
        match policy.reuse {
            Reuse::Any => true,
            Reuse::Protect => trusted,
            Reuse::SameProject => trusted && builder.last_project.is_none_or(|project| project == self.project),
        }
    }

    /// Whether `reuse` keeps it off a builder of its size.
    pub fn is_barred_from(&self, builder: &Builder<'_>, policy: &Policy) -> bool {
        policy.size_of(builder.placement) == Some(self.fit.size)
            && (!self.may_follow_on(builder, policy) || self.endangers(builder, policy))
    }

    pub(crate) fn on_size(self, size: usize) -> Self {
        Self { fit: Fit { size, ..self.fit }, ..self }
    }

    fn taints(&self, policy: &Policy) -> bool {
        policy.privileged && !self.protected
    }

    /// The other direction of `reuse`: what the job could do to those that are there before it.
    pub fn endangers(&self, builder: &Builder<'_>, policy: &Policy) -> bool {
        policy.reuse != Reuse::Any && builder.slots.has_protected && self.taints(policy)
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

impl<'a> Builder<'a> {
    pub fn ordered(placement: &'a Placement, slots: u32, life: Duration, now: DateTime<Utc>) -> Self {
        Self {
            placement,
            state: State::Ordered { stalled: false },
            slots: Slots::empty(slots),
            created_at: now,
            ends_at: now + life,
            uses: 0,
            last_project: None,
            tainted: false,
            unfit: None,
            outdated: None,
            replacement: None,
        }
    }

    /// Notes all but the change of state.
    pub fn admit(&mut self, job: &WaitingJob, policy: &Policy) {
        (self.slots.running, self.uses) = (self.running() + 1, self.uses + 1);
        self.slots.has_protected |= job.protected;
        self.tainted |= job.taints(policy);
        self.last_project = Some(job.project);
    }

    pub fn running(&self) -> u32 {
        self.slots.running.max(u32::from(self.state == State::Busy))
    }

    /// How many more jobs it can hold, now or in a moment. A lower `jobs_per_builder` holds for earlier builders too.
    pub fn vacancies(&self, policy: &Policy) -> u32 {
        let builds_left = policy.max_builds.map_or(u32::MAX, |most| most.saturating_sub(self.uses));
        self.slots.total.min(policy.slots).saturating_sub(self.running()).min(builds_left)
    }

    pub fn has_free_slot(&self) -> bool {
        let is_ready = match self.state {
            State::Idle { .. } | State::Busy => true,
            State::Settling => self.slots.settling > 0,
            _ => false,
        };
        is_ready && self.running() + self.slots.settling < self.slots.total
    }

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
