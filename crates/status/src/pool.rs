use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{BuilderState, Drain, DrainState, JobState, RecentWaits, word};

/// One `[[runners]]` entry. One that runs jobs on the manager's own host has no builders and no target.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Pool {
    /// The runner's name as a slug, with `-2`, `-3` for repeats.
    pub id: String,
    pub name: String,
    pub executor: String,
    pub limit: Option<u32>,
    /// Builders that are kept, busy or idle, unless the pool is drained.
    pub min_builders: u32,
    /// Absent for a runner without builders.
    pub jobs_per_builder: Option<u32>,
    pub drain: Drain,
    pub builders: BuilderCounts,
    /// Those of them that stand in for Spot VMs.
    #[serde(default)]
    pub standard_builders: u32,
    /// The most VMs that the config allows, whatever the override says. Absent for a runner without builders.
    pub most_vms: Option<u32>,
    pub jobs: JobCounts,
    #[serde(default)]
    pub recent_waits: RecentWaits,
    /// A fault keeps it from taking any job.
    #[serde(default)]
    pub stalled: bool,
    pub target: Option<Target>,
    /// Stays stored, without effect, while the pool is drained.
    #[serde(rename = "override")]
    pub scale: Option<Override>,
    /// The schedule's next change within a week, to the minute. An override or a drain outranks it.
    pub next_change: Option<ScheduledChange>,
    /// What keeps the pool from growing.
    pub held_back_by: Option<String>,
    /// Why jobs for this runner are left in GitLab's queue.
    pub not_taking_jobs_because: Option<String>,
    /// The image from `spotrunner bake` that new builders boot from.
    pub baked_image: Option<String>,
    /// Why a pool with `use_baked_image` boots from its base image.
    pub no_baked_image_because: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct BuilderCounts {
    pub booting: u32,
    pub idle: u32,
    pub busy: u32,
    pub unreachable: u32,
    pub deleting: u32,
    pub delete_stuck: u32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct JobCounts {
    pub waiting: u32,
    pub running: u32,
    pub reporting: u32,
}

/// How many idle builders the pool aims for now. `limit` still holds.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Target {
    pub idle_count: u32,
    /// The count is of free slots instead, as in a `docker-autoscaler` or `instance` runner's policies.
    #[serde(default)]
    pub counts_slots: bool,
    /// How long a builder beyond that count idles before it is deleted.
    pub idle_time_seconds: u64,
    pub source: Source,
    /// The entry of `Periods` that matches, if the source is `schedule`.
    pub period: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Config,
    Schedule,
    Override,
    Drain,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Override {
    pub idle_count: u32,
    pub expires_at: Option<DateTime<Utc>>,
    /// When it was given this count.
    pub since: Option<DateTime<Utc>>,
}

impl Override {
    pub const MOST_IDLE: u32 = 10_000;
    pub const MOST_DAYS: u32 = 366;
    pub const MOST_SECONDS: u32 = Self::MOST_DAYS * 86_400;
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ScheduledChange {
    pub at: DateTime<Utc>,
    pub idle_count: u32,
    pub idle_time_seconds: u64,
}

impl BuilderCounts {
    pub fn of(&mut self, state: BuilderState) -> &mut u32 {
        match state {
            BuilderState::Booting => &mut self.booting,
            BuilderState::Idle => &mut self.idle,
            BuilderState::Busy => &mut self.busy,
            BuilderState::Unreachable => &mut self.unreachable,
            BuilderState::Deleting => &mut self.deleting,
            BuilderState::DeleteStuck => &mut self.delete_stuck,
        }
    }

    pub fn total(mut self) -> u32 {
        BuilderState::ALL.into_iter().map(|state| *self.of(state)).sum()
    }
}

impl JobCounts {
    pub fn of(&mut self, state: JobState) -> &mut u32 {
        match state {
            JobState::Waiting => &mut self.waiting,
            JobState::Running => &mut self.running,
            JobState::Reporting => &mut self.reporting,
        }
    }

    pub fn total(self) -> u32 {
        self.waiting + self.running + self.reporting
    }
}

impl Pool {
    /// What keeps it from growing, unless that is also why it takes no jobs.
    pub fn hold_besides_intake(&self) -> Option<&str> {
        self.held_back_by.as_deref().filter(|_| self.held_back_by != self.not_taking_jobs_because)
    }

    pub fn state(&self) -> String {
        if self.stalled && self.drain.state == DrainState::Serving { "stalled".into() } else { word(self.drain.state) }
    }

    pub fn next_change_in_words(&self, zone: Tz) -> Option<String> {
        let ScheduledChange { at, idle_count, .. } = self.next_change.as_ref()?;
        Some(format!(
            "{} from {}",
            self.target.as_ref()?.in_words(*idle_count),
            at.with_timezone(&zone).format("%a %H:%M %Z")
        ))
    }

    /// Where the target comes from, for people.
    pub fn origin(&self, zone: Tz) -> Option<String> {
        let target = self.target.as_ref()?;
        Some(match (target.source, &target.period, self.scale.and_then(|scale| scale.expires_at)) {
            (Source::Drain, ..) => "drain".into(),
            (Source::Override, _, Some(end)) => {
                format!("override until {}", end.with_timezone(&zone).format("%a %d %b %H:%M %Z"))
            }
            (Source::Override, _, None) => "override until cleared".into(),
            (_, Some(period), _) => format!("period \"{period}\""),
            _ if target.counts_slots => "idle_count".into(),
            _ => "IdleCount".into(),
        })
    }
}

impl Target {
    /// One of the pool's idle counts, with its unit.
    pub fn in_words(&self, count: u32) -> String {
        match (self.counts_slots, count) {
            (false, _) => format!("{count} idle"),
            (true, 1) => "1 free slot".into(),
            (true, _) => format!("{count} free slots"),
        }
    }
}
