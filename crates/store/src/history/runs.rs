//! Each job's latest attempts on builders, from which its next size is chosen.

use rusqlite::Connection;
use spotrunner_sizing::{RUNS_KEPT, Run, job_name};
use spotrunner_status::word;

use super::{HistoryWriter, JobEntry};
use crate::{JobKey, JobRecord, Store, StoreError, Table};

impl Store {
    /// The newest first.
    pub fn runs_of(&self, job: &JobEntry) -> Result<Vec<Run>, StoreError> {
        read(&self.database(), &job.pool, job.project_id, &job.name)
    }

    /// With the record that ends the attempt, so that a retry which GitLab sends at once is sized by it.
    pub(crate) fn put_job_and_run(&self, key: JobKey, record: &JobRecord, run: &Run) -> Result<(), StoreError> {
        let add = |history_writer: &mut HistoryWriter, database: &Connection| {
            history_writer.rows_added += 1;
            record.entry.iter().try_for_each(|job| insert(database, job, run))
        };
        self.write_with_history(add, |database| crate::put(database, Table::Jobs.name(), &key.to_string(), record))
    }
}

/// Runs give way only to their own kind, so neither failures nor unprotected refs push out what the others have shown.
fn insert(database: &Connection, job: &JobEntry, run: &Run) -> Result<(), StoreError> {
    let (project, name, ending) = (job.project_id.cast_signed(), job_name(&job.name), word(run.end));
    let (at, record) = (job.ended_at.timestamp_millis(), serde_json::to_string(run)?);
    let add = "INSERT INTO history_runs (pool, project_id, name, protected, ending, at, record) VALUES (?,?,?,?,?,?,?)";
    database.prepare_cached(add)?.execute((&job.pool, project, name, run.protected, &ending, at, record))?;
    let prune = "DELETE FROM history_runs WHERE serial IN (SELECT serial FROM history_runs
        WHERE (pool, project_id, name, protected, ending) = (?,?,?,?,?) ORDER BY serial DESC LIMIT -1 OFFSET ?)";
    database.prepare_cached(prune)?.execute((&job.pool, project, name, run.protected, ending, RUNS_KEPT as u32))?;
    Ok(())
}

pub(super) fn read(database: &Connection, pool: &str, project: u64, name: &str) -> Result<Vec<Run>, StoreError> {
    let query = "SELECT record FROM history_runs WHERE (pool, project_id, name) = (?,?,?) ORDER BY serial DESC";
    let mut statement = database.prepare_cached(query)?;
    let texts = statement.query_map((pool, project.cast_signed(), job_name(name)), |row| row.get::<_, String>(0))?;
    texts.map(|text| Ok(serde_json::from_str(&text?)?)).collect()
}
