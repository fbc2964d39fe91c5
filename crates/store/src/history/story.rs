//! One job's story, from its record while it is in flight, and from its row afterwards.

use chrono::{DateTime, Utc};
use rusqlite::{Connection, OptionalExtension};
use spotrunner_protocol::{CacheUse, JobStage, Progress};
use spotrunner_status::{Attempt, Caches, JobStory, Prices, Stage};

use super::{AttemptEntry, Fact, History, JobEntry, rows, usage::region_of};
use crate::{JobRecord, StoreError};

impl History {
    /// `progress` is that of the attempt that runs. The story lacks what only the manager's loop knows, and the events.
    pub fn story(&self, id: u64, progress: &Progress, now: DateTime<Utc>) -> Result<Option<JobStory>, StoreError> {
        let Some(database) = &self.database else { return Ok(None) };
        // The entry moves from the one to the other.
        let _snapshot = database.unchecked_transaction()?;
        let Some(job) = in_flight(database, id)?.map_or_else(|| past(database, id), |job| Ok(Some(job)))? else {
            return Ok(None);
        };
        let accounting = Fact::read(database)?.accounting;
        let story = tell(job, progress, &accounting.prices, now);
        Ok(Some(JobStory { time_zone: accounting.zone.name().into(), ..story }))
    }
}

fn in_flight(database: &Connection, id: u64) -> Result<Option<JobEntry>, StoreError> {
    let query = "SELECT record FROM jobs WHERE CASE WHEN json_valid(record) THEN record ->> '$.entry.id' END = ?
        ORDER BY key DESC LIMIT 1";
    let text: Option<String> = database.query_row(query, [id.cast_signed()], |row| row.get(0)).optional()?;
    let Some(text) = text else { return Ok(None) };
    let JobRecord { mut entry, outcome, .. } = serde_json::from_str(&text)?;
    if let Some((entry, outcome)) = entry.as_mut().zip(outcome) {
        entry.conclude(Some(&outcome), None);
    }
    Ok(entry)
}

/// Without an index, which every job would pay for. Those that people ask about are near the end.
fn past(database: &Connection, id: u64) -> Result<Option<JobEntry>, StoreError> {
    let query = "SELECT * FROM history_jobs WHERE id = ? ORDER BY serial DESC LIMIT 1";
    Ok(database.query_row(query, [id.cast_signed()], rows::job_with_attempts).optional()?)
}

fn tell(job: JobEntry, progress: &Progress, prices: &Prices, now: DateTime<Utc>) -> JobStory {
    let ended_at = (!job.outcome.is_empty()).then_some(job.ended_at);
    let open = job.open_attempt(progress, ended_at.unwrap_or(now));
    let open = open.map(|open| AttemptEntry { ending: job.outcome.clone(), ..open });
    let attempts = Vec::from_iter(job.ended_attempts.into_iter().chain(open));
    let billed = attempts.iter().filter_map(|attempt| {
        let machine = attempt.machine.as_ref()?;
        let hours = (attempt.ended_at - attempt.placed_at).as_seconds_f64().max(0.0) / 3600.0;
        let price = prices.hourly_in(region_of(&machine.zone), &machine.machine_type, machine.spot);
        Some((hours / f64::from(machine.slots.max(1)), price))
    });
    let cost =
        billed.clone().map(|(hours, price)| Some(hours * price?)).reduce(|sum, more| Some(sum? + more?)).flatten();
    JobStory {
        id: job.id,
        name: job.name,
        project: job.project,
        pool: job.pool,
        outcome: ended_at.map(|_| job.outcome),
        queued_at: job.queued_at,
        taken_at: job.taken_at,
        ended_at,
        cpu_cores: job.millicores.map(|millicores| f64::from(millicores) / 1000.0),
        memory_mib: job.memory_mib,
        disk_mib: job.disk_mib,
        out_of_memory: job.out_of_memory == Some(true),
        vm_hours: billed.fold(0.0, |sum, (hours, _)| sum + hours),
        cost,
        currency: cost.map(|_| prices.currency.clone()),
        attempts: attempts.into_iter().map(show).collect(),
        ..JobStory::default()
    }
}

fn show(attempt: AttemptEntry) -> Attempt {
    let (machine, ending) = (attempt.machine.as_ref(), Some(attempt.ending).filter(|word| !word.is_empty()));
    let stage =
        |(stage, millis): &(JobStage, u32)| Stage { name: format!("{stage}"), seconds: f64::from(*millis) / 1000.0 };
    let caches =
        |CacheUse { hits, misses, saves, errors, save_errors, bytes_downloaded, bytes_uploaded, fault }| Caches {
            hits,
            misses,
            saves,
            errors: errors.saturating_add(save_errors),
            bytes_downloaded,
            bytes_uploaded,
            bucket_fault: fault.map(spotrunner_status::word),
        };
    Attempt {
        number: attempt.number,
        builder: attempt.builder,
        machine_type: machine.map(|machine| machine.machine_type.clone()),
        spot: machine.map(|machine| machine.spot),
        zone: machine.map(|machine| machine.zone.clone()).filter(|zone| !zone.is_empty()),
        placed_at: attempt.placed_at,
        started_at: attempt.started_at,
        ended_at: ending.as_ref().map(|_| attempt.ended_at),
        ending,
        stages: attempt.stages.iter().map(stage).collect(),
        caches: attempt.caches.map(caches),
    }
}
