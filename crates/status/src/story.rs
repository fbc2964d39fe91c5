use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Event, Hold, Job, span, word};

/// One job, from GitLab's queue to its result.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct JobStory {
    pub id: u64,
    pub name: String,
    /// The project's path.
    pub project: String,
    pub pool: String,
    /// Its log in GitLab. Null if its pool has left the config.
    pub url: Option<String>,
    /// The job as `/jobs` lists it, until GitLab has its result.
    pub in_flight: Option<Job>,
    /// As in the history. Null until it has ended.
    pub outcome: Option<String>,
    /// Null if GitLab did not say.
    pub queued_at: Option<DateTime<Utc>>,
    pub taken_at: DateTime<Utc>,
    pub ended_at: Option<DateTime<Utc>>,
    /// Oldest first. Of a job that an earlier release ran, only the last.
    pub attempts: Vec<Attempt>,
    /// Its last attempt's mean.
    pub cpu_cores: Option<f64>,
    /// That attempt's peak.
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub out_of_memory: bool,
    /// Each attempt counts for one slot of its builder.
    pub vm_hours: f64,
    /// Null unless all of those hours have a price.
    pub cost: Option<f64>,
    pub currency: Option<String>,
    /// Set while a builder keeps its container.
    pub held: Option<Hold>,
    /// The latest 200, oldest first.
    pub events: Vec<Event>,
    /// The zone in which times are shown to people.
    pub time_zone: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Attempt {
    /// From 1.
    pub number: u32,
    /// Null on the manager's own host.
    pub builder: Option<String>,
    pub machine_type: Option<String>,
    pub spot: Option<bool>,
    pub zone: Option<String>,
    pub placed_at: DateTime<Utc>,
    /// When its script was allowed to start.
    pub started_at: Option<DateTime<Utc>>,
    pub ended_at: Option<DateTime<Utc>>,
    /// An outcome, `not_started`, `out_of_memory`, or how its builder was lost, such as `preempted`.
    pub ending: Option<String>,
    /// In order. The last may still run, or have been cut off.
    pub stages: Vec<Stage>,
    /// Null if it had none.
    pub caches: Option<Caches>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Stage {
    /// In gitlab-runner's words, such as `get_sources`.
    pub name: String,
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Caches {
    pub hits: u8,
    pub misses: u8,
    pub saves: u8,
    /// In restoring or saving.
    pub errors: u8,
    pub bytes_downloaded: u64,
    pub bytes_uploaded: u64,
    /// If the bucket caused an error: `missing`, `denied`, `unreachable` or `other`.
    pub bucket_fault: Option<String>,
}

impl JobStory {
    pub const MOST_EVENTS: u16 = 200;

    pub fn zone(&self) -> Tz {
        self.time_zone.parse().unwrap_or(Tz::UTC)
    }

    /// How it stands, or how it ended.
    pub fn verdict(&self) -> String {
        match (&self.outcome, &self.in_flight) {
            (Some(outcome), Some(_)) => {
                format!("{}, but GitLab does not have the result yet", ending_in_words(outcome))
            }
            (Some(outcome), None) => ending_in_words(outcome).into(),
            (None, Some(job)) if job.doing().is_empty() => word(job.state),
            (None, Some(job)) => format!("{}: {}", word(job.state), job.doing()),
            (None, None) => "in flight".into(),
        }
    }

    /// Each moment with the time since the one before.
    pub fn timeline(&self) -> Vec<(DateTime<Utc>, String, String)> {
        let mut moments = Vec::from_iter(self.queued_at.map(|at| (at, "Queued in GitLab".into())));
        moments.push((self.taken_at, format!("Taken by {}", self.pool)));
        for attempt @ Attempt { number, .. } in &self.attempts {
            moments.push((attempt.placed_at, format!("Attempt {number} placed on {}", attempt.host())));
            moments.extend(attempt.started_at.map(|at| (at, "Script started".into())));
            let end = attempt.ended_at.zip(attempt.ending.as_ref());
            moments.extend(end.map(|(at, ending)| (at, format!("Attempt {number} {}", ending_in_words(ending)))));
        }
        let end = self.ended_at.zip(self.outcome.as_ref());
        moments.extend(end.map(|(at, outcome)| (at, format!("Job {}", ending_in_words(outcome)))));
        let earlier = [None].into_iter().chain(moments.iter().map(|(at, _)| Some(*at)));
        let gap = |at: DateTime<Utc>, earlier: Option<DateTime<Utc>>| {
            earlier.map(|earlier| format!("+{}", span((at - earlier).num_seconds()))).unwrap_or_default()
        };
        moments.iter().zip(earlier).map(|((at, what), earlier)| (*at, gap(*at, earlier), what.clone())).collect()
    }

    /// Labelled facts, without those that are not known.
    pub fn facts(&self, now: DateTime<Utc>) -> Vec<(&'static str, String)> {
        let lack = if self.out_of_memory { ", and it ran out" } else { "" };
        let money = self.cost.zip(self.currency.as_ref()).map(|(cost, currency)| format!(", {cost:.4} {currency}"));
        let has_vm = self.attempts.iter().any(|attempt| attempt.builder.is_some());
        let hold = |Hold { job, until }| {
            format!(
                "for {} more; enter it with `spotrunner machine ssh --job {job}`",
                span((until - now).num_seconds())
            )
        };
        let facts = [
            ("Project", Some(self.project.clone())),
            ("CPU", self.cpu_cores.map(|cores| format!("{cores:.2} cores on average"))),
            ("Memory", self.memory_mib.map(|peak| format!("{peak} MiB at most{lack}"))),
            ("Memory", (self.out_of_memory && self.memory_mib.is_none()).then(|| "it ran out".into())),
            ("Disk", self.disk_mib.map(|most| format!("{most} MiB"))),
            ("Cost", has_vm.then(|| format!("{:.4} VM-hours{}", self.vm_hours, money.unwrap_or_default()))),
            ("Held", self.held.map(hold)),
        ];
        facts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
    }
}

impl Attempt {
    pub fn host(&self) -> String {
        let Some(builder) = &self.builder else { return "the manager's own host".into() };
        let Some(machine_type) = &self.machine_type else { return builder.clone() };
        let zone = self.zone.as_ref().map(|zone| format!(" in {zone}")).unwrap_or_default();
        format!("{builder} ({} {machine_type}{zone})", if self.spot == Some(true) { "Spot" } else { "standard" })
    }
}

impl Caches {
    pub fn in_words(&self) -> String {
        let Self { hits, misses, saves, errors, .. } = self;
        let [down, up] =
            [self.bytes_downloaded, self.bytes_uploaded].map(|bytes| bytesize::ByteSize(bytes).display().si());
        let cause = self.bucket_fault.as_ref().map(|fault| format!(" (bucket: {fault})")).unwrap_or_default();
        format!("{hits} hit, {misses} missed, {saves} saved, {errors} failed{cause}; {down} downloaded, {up} uploaded")
    }
}

fn ending_in_words(ending: &str) -> &str {
    match ending {
        "success" => "succeeded",
        "script" => "failed in its own commands",
        "timeout" => "timed out",
        "canceled" => "was canceled",
        "image_pull" => "failed to pull an image",
        "external_dependency" => "failed to reach a server",
        "configuration" => "was refused",
        "system" => "failed by the runner's fault",
        "not_started" => "failed before its script",
        "out_of_memory" => "ran out of memory",
        "preempted" => "was preempted",
        "retired" | "vanished" | "silent" | "broken" => "lost its builder",
        other => other,
    }
}
