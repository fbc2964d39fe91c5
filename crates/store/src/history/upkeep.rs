//! Keeps the history within its bounds, and in step with records that were written without it.

use chrono::{DateTime, TimeDelta, Utc};
use rusqlite::Connection;
use serde::Serialize;

use super::{Accounting, FACT, Fact, HistoryWriter, METERS, Meter, events, rows, usage};
use crate as store;
use crate::{Store, StoreError, Table};

/// How much of a backlog each table loses at once. More would hold up the writes of jobs.
const PRUNED_AT_ONCE: u32 = 5000;

impl Store {
    /// For a manager's start and each reload. An earlier release may have had the folder meanwhile.
    pub fn keep_history(&self, accounting: &Accounting, now: DateTime<Utc>) -> Result<(), StoreError> {
        self.history_writer().accounting.clone_from(accounting);
        let catch_up = |history_writer: &mut HistoryWriter, database: &Connection| {
            history_writer.tend(database, now)?;
            for name in store::keys(database, Table::Builders.name())? {
                // The manager reports a record that cannot be read.
                if let Ok(Some(record)) = store::get(database, Table::Builders.name(), &name) {
                    history_writer.follow_builder(database, &record, now)?;
                }
            }
            Ok(())
        };
        self.write_with_history(catch_up, |_| Ok(()))
    }

    /// For the fact that a manager writes every few minutes and at its stop, which the upkeep goes along with.
    pub fn put_periodic_fact(&self, key: &str, fact: &impl Serialize, now: DateTime<Utc>) -> Result<(), StoreError> {
        self.history_writer().has_warned = false;
        self.write_with_history(
            |history_writer, database| history_writer.tend(database, now),
            |database| store::put(database, Table::Facts.name(), key, fact),
        )
    }
}

impl HistoryWriter {
    fn tend(&mut self, database: &Connection, now: DateTime<Utc>) -> Result<(), StoreError> {
        self.resumed_at.get_or_insert(now);
        rows::make_tables(database)?;
        store::put(database, Table::Facts.name(), FACT, &Fact { accounting: self.accounting.clone(), seen_at: now })?;
        self.close_forgotten_builders(database)?;
        self.prune(database, now)
    }

    fn close_forgotten_builders(&mut self, database: &Connection) -> Result<(), StoreError> {
        let builders = store::keys(database, Table::Builders.name())?;
        for name in store::keys(database, METERS)?.iter().filter(|name| builders.binary_search(name).is_err()) {
            match store::get::<Meter>(database, METERS, name) {
                Ok(Some(meter)) => self.close_builder(database, &meter.entry)?,
                _ => store::remove(database, METERS, name)?,
            }
        }
        Ok(())
    }

    fn prune(&mut self, database: &Connection, now: DateTime<Utc>) -> Result<(), StoreError> {
        let Accounting { zone, days, rows: most_rows, .. } = self.accounting;
        let (oldest, batch) = (now - TimeDelta::days(days.into()), PRUNED_AT_ONCE.saturating_add(self.rows_added));
        for table in [rows::JOBS, rows::BUILDERS, rows::RUNS] {
            let statement = format!(
                "DELETE FROM {table} WHERE serial IN (SELECT serial FROM {table} ORDER BY serial LIMIT ?1)
                 AND (at < ?2 OR serial <= (SELECT max(serial) FROM {table}) - ?3)"
            );
            database.execute(&statement, (batch, oldest.timestamp_millis(), most_rows))?;
        }
        usage::prune(database, oldest.with_timezone(&zone).date_naive(), most_rows, batch)?;
        events::prune(database, oldest)?;
        self.rows_added = 0;
        Ok(())
    }
}
