//! What the history says of one job, and of one builder. No field may hold a secret.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use spotrunner_job::{Failure, Outcome, Ticket};
use spotrunner_protocol::{CacheUse, JobStage, Progress};
use spotrunner_sizing::Usage;
use spotrunner_status::word;

use crate::{EndKind, JobHost, JobRecord, Receipt};

const LONGEST_PROJECT: usize = 255;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobEntry {
    pub id: u64,
    pub name: String,
    pub pool: String,
    pub project_id: u64,
    pub project: String,
    pub protected: bool,
    pub timeout: Duration,
    /// `None` if GitLab did not say.
    pub queued_at: Option<DateTime<Utc>>,
    pub taken_at: DateTime<Utc>,
    /// When its last attempt got a host.
    pub placed_at: Option<DateTime<Utc>>,
    /// When that attempt's script was allowed to start.
    pub started_at: Option<DateTime<Utc>>,
    /// Until it has ended, the time of the latest news.
    pub ended_at: DateTime<Utc>,
    pub builder: Option<String>,
    pub attempts: u32,
    pub preemptions: u32,
    /// `success`, or the word for its `Failure`.
    pub outcome: String,
    /// Of its last attempt's builder.
    pub machine: Option<JobMachine>,
    /// The size that the job itself named.
    pub asked_size: Option<String>,
    /// The rest is of its last attempt. These two are `None` if that was not measured.
    pub millicores: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// In any attempt. `None` if none was watched.
    pub out_of_memory: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ended_attempts: Vec<AttemptEntry>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AttemptEntry {
    /// From 1.
    pub number: u32,
    pub builder: Option<String>,
    pub machine: Option<JobMachine>,
    pub placed_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub ended_at: DateTime<Utc>,
    /// Empty until it has ended.
    pub ending: String,
    /// With their milliseconds.
    pub stages: Vec<(JobStage, u32)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caches: Option<CacheUse>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobMachine {
    pub size: String,
    pub machine_type: String,
    pub spot: bool,
    pub slots: u32,
    /// Empty if an earlier release has placed the job.
    pub zone: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BuilderEntry {
    pub name: String,
    pub pool: String,
    pub zone: String,
    pub machine_type: String,
    pub spot: bool,
    pub created_at: DateTime<Utc>,
    /// `None` if it never got ready, or did so before there was a history.
    pub ready_at: Option<DateTime<Utc>>,
    /// `None`, like `ending`, if no manager that keeps a history saw it go.
    pub ended_at: Option<DateTime<Utc>>,
    pub ending: Option<EndKind>,
    pub uses: u32,
    pub booting: Duration,
    /// Includes cleaning up after each job.
    pub busy: Duration,
    pub idle: Duration,
    /// In the boot or the attempt that a preemption cut short.
    pub lost: Duration,
    pub deleting: Duration,
    /// In the order of `BootPhase::ALL`.
    pub phases: [Option<Duration>; 4],
}

impl JobEntry {
    pub fn taken<Server>(receipt: &Receipt<Server>, ticket: &Ticket) -> Self {
        let before_taking = |span| receipt.taken_at.checked_sub_signed(TimeDelta::from_std(span).ok()?);
        Self {
            id: ticket.id,
            name: ticket.name.clone(),
            pool: receipt.runner.to_string(),
            project_id: ticket.project_id,
            project: Self::project_of(ticket),
            protected: ticket.protected,
            timeout: ticket.timeout,
            queued_at: ticket.queued_for.and_then(before_taking),
            taken_at: receipt.taken_at,
            ended_at: receipt.taken_at,
            ..Self::default()
        }
    }

    /// Never empty.
    pub fn project_of(ticket: &Ticket) -> String {
        match ticket.project_path.as_str() {
            "" => format!("project {}", ticket.project_id),
            path => path.chars().take(LONGEST_PROJECT).collect(),
        }
    }

    pub fn note_usage(&mut self, usage: Option<&Usage>) {
        let measures = usage.and_then(|usage| usage.measures.as_ref());
        (self.millicores, self.memory_mib) = measures.map(|it| (it.mean_millicores, it.memory_mib)).unzip();
        self.disk_mib = usage.and_then(|usage| usage.disk_mib);
        self.out_of_memory = self.out_of_memory.max(usage.map(|usage| usage.out_of_memory.is_some()));
    }

    pub fn end_attempt(&mut self, ending: &str, progress: &Progress, now: DateTime<Utc>) {
        let attempt = self.open_attempt(progress, now).map(|open| AttemptEntry { ending: ending.into(), ..open });
        self.ended_attempts.extend(attempt);
    }

    /// The one that has a host, and whose end has not been noted.
    pub(super) fn open_attempt(&self, progress: &Progress, now: DateTime<Utc>) -> Option<AttemptEntry> {
        let is_noted = self.ended_attempts.last().is_some_and(|last| last.number == self.attempts);
        let (placed_at, ended_at) = (self.placed_at.filter(|_| !is_noted)?, now.max(self.ended_at));
        let mut stages = progress.spent.clone();
        // The agent times a stage as it ends, so one that runs or was cut off has the rest of the attempt's time.
        if !stages.is_empty() && stages.iter().all(|(stage, _)| *stage != progress.stage) {
            let timed: i64 = stages.iter().map(|(_, millis)| i64::from(*millis)).sum();
            stages.push((progress.stage, ((ended_at - placed_at).num_milliseconds() - timed).try_into().unwrap_or(0)));
        }
        Some(AttemptEntry {
            number: self.attempts,
            builder: self.builder.clone(),
            machine: self.machine.clone(),
            placed_at,
            started_at: self.started_at,
            ended_at,
            ending: String::new(),
            stages,
            caches: Some(progress.caches).filter(|caches| *caches != CacheUse::default()),
        })
    }

    /// How long its last attempt held a host.
    pub fn held(&self) -> Option<Duration> {
        (self.ended_at - self.placed_at?).to_std().ok()
    }

    pub(super) fn conclude(&mut self, outcome: Option<&Outcome>, now: Option<DateTime<Utc>>) {
        self.outcome = match outcome {
            Some(Outcome::Success) => "success".into(),
            Some(Outcome::Failed { reason, .. }) => word(reason),
            // GitLab ended it.
            None => {
                self.ended_at = self.ended_at.max(now.unwrap_or(self.ended_at));
                word(Failure::Canceled)
            }
        };
    }
}

impl BuilderEntry {
    pub fn boot_time(&self) -> Option<Duration> {
        (self.ready_at? - self.created_at).to_std().ok()
    }
}

impl JobRecord {
    /// Notes in the entry what has changed since `before`.
    pub fn date_changes(&mut self, before: &Self, now: DateTime<Utc>) {
        let Some(entry) = self.entry.as_mut().filter(|_| before.outcome.is_none()) else { return };
        // The clock may have been set back.
        let now = now.max(entry.ended_at);
        if (self.attempt, &self.host) != (before.attempt, &before.host) {
            (entry.placed_at, entry.started_at) = (self.host.is_some().then_some(now), None);
        }
        if self.script_granted && !before.script_granted {
            entry.started_at = Some(now);
        }
        entry.builder = if let Some(JobHost::Vm { name, .. }) = &self.host { Some(name.to_string()) } else { None };
        entry.machine = entry.machine.take().filter(|_| entry.builder.is_some());
        (entry.attempts, entry.ended_at) = (self.attempt + 1, now);
    }

    /// Stored with the next change.
    pub fn count_loss(&mut self, kind: EndKind) {
        if let Some(entry) = &mut self.entry {
            entry.preemptions += u32::from(kind == EndKind::Preempted);
        }
    }
}
