//! What became of jobs and builders, and each day's VM time.
//!
//! History changes in the transaction of the record that it follows. So it costs no sync of its own, and a crash
//! leaves both or neither. If that transaction fails, the record is written alone.

mod entries;
mod events;
mod meter;
mod reader;
mod rows;
mod runs;
mod sizes;
mod story;
#[cfg(test)]
mod tests;
mod upkeep;
mod usage;

use chrono::{DateTime, Utc};
pub use entries::{AttemptEntry, BuilderEntry, JobEntry, JobMachine};
use meter::{Absence, Meter};
pub use reader::History;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use spotrunner_status::Accounting;
use tracing::warn;

use crate::{BuilderRecord, JobKey, JobRecord, Store, StoreError, Table, format, group::atomically};

const METERS: &str = "history_meters";
const FACT: &str = "history";

/// What a reader needs to know of the manager.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Fact {
    accounting: Accounting,
    /// Renewed with each upkeep.
    seen_at: DateTime<Utc>,
}

impl Fact {
    fn read(database: &Connection) -> Result<Self, StoreError> {
        Ok(crate::get(database, Table::Facts.name(), FACT)?.unwrap_or_default())
    }
}

pub(crate) struct HistoryWriter {
    accounting: Accounting,
    /// When the folder's previous manager was last known to run.
    last_seen: DateTime<Utc>,
    /// When this process first wrote.
    resumed_at: Option<DateTime<Utc>>,
    /// Since the last upkeep, which must be able to prune as many.
    rows_added: u32,
    has_warned: bool,
}

impl HistoryWriter {
    /// A store without room for the tables must still open. The upkeep tries again, and reports.
    pub(crate) fn open(database: &Connection) -> Self {
        let _ = database.unchecked_transaction().and_then(|all| rows::make_tables(&all).and_then(|()| all.commit()));
        let Fact { accounting, seen_at } = Fact::read(database).unwrap_or_default();
        Self { accounting, last_seen: seen_at, resumed_at: None, rows_added: 0, has_warned: false }
    }

    fn absence(&mut self, now: DateTime<Utc>) -> Option<Absence> {
        Absence::just_ended(self.last_seen, *self.resumed_at.get_or_insert(now), now)
    }

    /// Brings the builder's meter up to its record. The caller stores or closes it.
    fn read_meter(
        &mut self,
        database: &Connection,
        record: &BuilderRecord,
        now: DateTime<Utc>,
    ) -> Result<Meter, StoreError> {
        let mut meter = crate::get(database, METERS, &record.name)?.unwrap_or_else(|| Meter::start(record, now));
        for span in meter.follow(record, now) {
            self.rows_added += usage::add(database, &meter.entry, &span, self.accounting.zone)?;
        }
        Ok(meter)
    }

    fn follow_builder(
        &mut self,
        database: &Connection,
        record: &BuilderRecord,
        now: DateTime<Utc>,
    ) -> Result<(), StoreError> {
        crate::put(database, METERS, &record.name, &self.read_meter(database, record, now)?)
    }

    fn close_builder(&mut self, database: &Connection, entry: &BuilderEntry) -> Result<(), StoreError> {
        self.rows_added += 1;
        rows::insert_builder(database, entry)?;
        crate::remove(database, METERS, &entry.name)
    }
}

impl Store {
    pub fn put_builder(&self, record: &BuilderRecord, now: DateTime<Utc>) -> Result<(), StoreError> {
        self.write_with_history(
            |history_writer, database| history_writer.follow_builder(database, record, now),
            |database| {
                if record.is_shared() {
                    format::set(database, format::SHARED_BUILDERS)?;
                }
                crate::put(database, Table::Builders.name(), &record.name, record)
            },
        )
    }

    /// `record` may have changes that were never stored.
    pub fn remove_builder(&self, record: &BuilderRecord, now: DateTime<Utc>) -> Result<(), StoreError> {
        let close = |history_writer: &mut HistoryWriter, database: &Connection| {
            // The call is a repeat, or no VM was ever asked for.
            if !database.prepare_cached("SELECT 1 FROM builders WHERE key = ?")?.exists([record.name.as_str()])? {
                return Ok(());
            }
            let mut meter = history_writer.read_meter(database, record, now)?;
            for span in meter.stop(now, history_writer.absence(now)) {
                history_writer.rows_added += usage::add(database, &meter.entry, &span, history_writer.accounting.zone)?;
            }
            history_writer.close_builder(database, &meter.entry)
        };
        self.write_with_history(close, |database| {
            crate::remove(database, Table::Builders.name(), &record.name)?;
            if format::read(database)? == format::SHARED_BUILDERS {
                format::fit_to_records(database)?;
            }
            Ok(())
        })
    }

    /// The job's entry moves from its record to the history. `now` is the end of a job without an outcome.
    pub(crate) fn remove_job_row(&self, key: JobKey, now: Option<DateTime<Utc>>) -> Result<(), StoreError> {
        let (jobs, key) = (Table::Jobs.name(), key.to_string());
        let close = |history_writer: &mut HistoryWriter, database: &Connection| {
            let Ok(Some(JobRecord { entry: Some(mut entry), outcome, .. })) = crate::get(database, jobs, &key) else {
                return Ok(());
            };
            entry.conclude(outcome.as_ref(), now);
            history_writer.rows_added += 1;
            rows::insert_job(database, &entry)
        };
        self.write_with_history(close, |database| crate::remove(database, jobs, &key))
    }

    fn write_with_history(
        &self,
        history: impl FnOnce(&mut HistoryWriter, &Connection) -> Result<(), StoreError>,
        write: impl Fn(&Connection) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.fault_hook.check()?;
        let (database, mut history_writer) = (self.database(), self.history_writer());
        let together = || history(&mut history_writer, &database).and_then(|()| write(&database));
        let Err(error) = atomically(&database, together) else { return Ok(()) };
        write(&database)?;
        if !std::mem::replace(&mut history_writer.has_warned, true) {
            warn!(%error, "The history cannot be written, so it and the cost have a gap. Jobs are not affected");
        }
        Ok(())
    }

    fn history_writer(&self) -> std::sync::MutexGuard<'_, HistoryWriter> {
        self.history_writer.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
