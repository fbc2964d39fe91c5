//! What `simulate` and `tune` both start from: the jobs, the cloud's behaviour and a config's pools.

mod scenario;
mod source;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use chrono::{DateTime, NaiveDate, NaiveTime, SecondsFormat};
pub use scenario::Scenario;
use serde_json::{Value, json};
use spotrunner_config as config;
use spotrunner_replay::{Conditions, HOUR, Millis, SECOND, Trace, TracedJob, date_of, millis};

use crate::{flags::StateDir, terminal::counted};

const ASSUMED_BOOT: Millis = 45 * SECOND;

#[derive(clap::Args)]
pub struct Flags {
    /// A CSV with queued_at and duration_seconds, or the JSON of GitLab's jobs API [default: the manager's history]
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// The moment from which the CSV's seconds count, which schedules need
    #[arg(long, value_name = "RFC3339", value_parser = moment, requires = "trace")]
    origin: Option<Millis>,
    /// Only the jobs queued from this moment on
    #[arg(long, value_name = "RFC3339", value_parser = moment)]
    from: Option<Millis>,
    /// Only the jobs queued before this moment
    #[arg(long, value_name = "RFC3339", value_parser = moment)]
    until: Option<Millis>,
    /// Only this runner and its jobs, by its pool's id or its name
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// How long a new VM takes until it can run a job [default: as the manager has measured, else 45]
    #[arg(long, value_name = "SECONDS", value_parser = boot, allow_hyphen_values = true)]
    boot: Option<Millis>,
    /// Preemptions for each hour of a Spot VM, such as 0.05 or 5%
    #[arg(long, value_name = "RATE", value_parser = rate, default_value = "0", allow_hyphen_values = true)]
    preemption_rate: f64,
    #[command(flatten)]
    state: StateDir,
}

pub struct Input {
    pub trace: Trace,
    pub conditions: Conditions,
    /// Where the jobs and the boot time came from.
    source: String,
    boot_source: &'static str,
}

impl Flags {
    /// Also narrows the scenarios to `--pool`.
    pub fn load(&self, scenarios: &mut [Scenario]) -> anyhow::Result<Input> {
        let folder = self.state.of_service();
        let (trace, source) = match &self.trace {
            Some(path) => (source::file(path, self.origin), path.display().to_string()),
            None => (source::history(&folder), format!("the history in {}", folder.display())),
        };
        let trace = trace.and_then(|trace| self.narrow(trace, scenarios));
        let trace = trace.with_context(|| format!("cannot replay {source}"))?;
        let given = self.boot.map(|boot| (boot, "given"));
        let measured = || Some((source::measured_boot(&folder, self.pool.as_deref())?.min(HOUR), "measured"));
        let (boot, boot_source) = given.or_else(measured).unwrap_or((ASSUMED_BOOT, "assumed"));
        Ok(Input { trace, conditions: Conditions { boot, preemption_rate: self.preemption_rate }, source, boot_source })
    }

    fn narrow(&self, trace: Trace, scenarios: &mut [Scenario]) -> anyhow::Result<Trace> {
        let mut names = Vec::from_iter(self.pool.clone());
        if let Some(name) = &self.pool {
            names.extend(scenarios.iter_mut().flat_map(|scenario| scenario.keep_only(name)));
            let is_known = names.len() > 1 || trace.jobs().iter().any(|job| job.pool.as_deref() == Some(name));
            ensure!(
                is_known,
                "no pool of the config and no job's runner is named {name:?}; `spotrunner check` lists the runners by name"
            );
        }
        let time = self.from.unwrap_or(Millis::MIN)..self.until.unwrap_or(Millis::MAX);
        let is_of_pool = |job: &TracedJob| {
            names.is_empty() || job.pool.as_deref().is_none_or(|pool| names.iter().any(|name| name == pool))
        };
        Ok(trace.select(|job| time.contains(&job.queued_at) && is_of_pool(job))?)
    }
}

impl Input {
    pub fn summary(&self) -> String {
        let (jobs, Conditions { boot, preemption_rate }) = (self.trace.jobs(), self.conditions);
        let (first, last) = (jobs[0].queued_at, jobs[jobs.len() - 1].queued_at);
        let mut text = format!(
            "{} of {}, over {}",
            counted(jobs.len() as u64, "job"),
            self.source,
            spotrunner_status::span((last - first) / SECOND)
        );
        if self.trace.is_dated {
            text += &format!(" from {}", date_of(first).format("%F %R UTC"));
        }
        text += &format!(". A boot takes {} s, as {}.", boot as f64 / SECOND as f64, self.boot_source);
        if preemption_rate > 0.0 {
            text += &format!(" Spot VMs are preempted {preemption_rate} times an hour.");
        }
        text
    }

    pub fn as_json(&self) -> Value {
        json!({
            "boot_seconds": self.conditions.boot as f64 / SECOND as f64,
            "boot_source": self.boot_source,
            "preemption_rate": self.conditions.preemption_rate,
        })
    }
}

/// As `--from` and `--until` read it.
pub fn rfc3339(moment: Millis) -> String {
    date_of(moment).to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

pub fn is_same_file(one: &Path, other: &Path) -> bool {
    one.canonicalize().is_ok_and(|one| other.canonicalize().is_ok_and(|other| one == other))
}

/// A number of seconds, or a span with its unit.
pub fn seconds(text: &str) -> Option<Millis> {
    let span = match text.parse::<f64>() {
        Ok(seconds) => std::time::Duration::try_from_secs_f64(seconds).ok().filter(|_| seconds < 1e9),
        Err(_) => config::duration(text),
    };
    span.map(|span| millis(span + std::time::Duration::from_micros(500)))
}

fn boot(text: &str) -> Result<Millis, &'static str> {
    seconds(text).filter(|boot| *boot <= HOUR).ok_or("write a number of seconds from 0 to 3600")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let rate = number.parse::<f64>().ok().map(|number| number / scale);
    rate.filter(|rate| (0.0..=1.0).contains(rate)).ok_or("write a number from 0 to 1, or from 0% to 100%")
}

fn moment(text: &str) -> Result<Millis, &'static str> {
    let midnight = || text.parse::<NaiveDate>().ok().map(|date| date.and_time(NaiveTime::MIN).and_utc());
    let moment = DateTime::parse_from_rfc3339(text).ok().map(|moment| moment.to_utc()).or_else(midnight);
    let moment = moment.map(|moment| moment.timestamp_millis()).filter(|moment| (0..=10_i64.pow(13)).contains(moment));
    moment.ok_or("write a date, time and offset from 1970 on, such as 2027-01-13T10:00:00+02:00")
}
