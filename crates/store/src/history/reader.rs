//! A look at the history from outside, which takes no lock and changes nothing.

use std::path::Path;

use chrono::{DateTime, Utc};
use rusqlite::{Connection, Row};
use spotrunner_status::{Cost, CostFilter, Prices, Tally};

use super::{Absence, Accounting, BuilderEntry, Fact, JobEntry, Meter, rows, usage};
use crate::{StoreError, snapshot};

/// No read stays open while the caller works, since the manager's write-ahead log would grow meanwhile.
const ROWS_AT_ONCE: u32 = 1000;

pub struct History {
    /// `None` if no release that keeps a history has used the folder.
    pub(super) database: Option<Connection>,
}

impl History {
    pub fn open(folder: &Path) -> Result<Self, StoreError> {
        let database = snapshot::open(folder)?.ok_or(StoreError::Absent)?;
        Ok(Self { database: database.table_exists(None, rows::JOBS)?.then_some(database) })
    }

    /// Those that have ended, in the order that GitLab was told so.
    pub fn jobs(&self, since: Option<DateTime<Utc>>) -> impl Iterator<Item = Result<JobEntry, StoreError>> + '_ {
        self.entries(rows::JOBS, since, rows::job)
    }

    /// Those that are gone, in the order that they went.
    pub fn builders(
        &self,
        since: Option<DateTime<Utc>>,
    ) -> impl Iterator<Item = Result<BuilderEntry, StoreError>> + '_ {
        self.entries(rows::BUILDERS, since, rows::builder)
    }

    /// With the builders that live. `prices` stand in for the manager's own.
    pub fn cost(&self, filter: &CostFilter, prices: Option<&Prices>, now: DateTime<Utc>) -> Result<Cost, StoreError> {
        // Time moves from the meters to the sums, so both must be read at one moment.
        let _snapshot = self.database.as_ref().map(Connection::unchecked_transaction).transpose()?;
        let fact = self.database.as_ref().map(Fact::read).transpose()?.unwrap_or_default();
        let Fact { accounting: Accounting { zone, prices: own_prices, .. }, seen_at } = fact;
        let today = now.with_timezone(&zone).date_naive();
        let (days, mut tally) = (filter.range(today), Tally::new(filter, today, zone, prices.unwrap_or(&own_prices)));
        let Some(database) = &self.database else { return Ok(tally.finish()) };
        usage::each(database, &days, |spent| tally.add(&spent))?;
        let mut live = database.prepare("SELECT meter.record FROM history_meters meter JOIN builders USING (key)")?;
        for text in live.query_map([], |row| row.get::<_, String>(0))? {
            let mut meter: Meter = serde_json::from_str(&text?)?;
            for span in meter.stop(now, Some(Absence { from: seen_at })) {
                let within = usage::by_day(&meter.entry, &span, zone).filter(|spent| days.contains(&spent.day));
                within.for_each(|spent| tally.add(&spent));
            }
        }
        Ok(tally.finish())
    }

    fn entries<T: 'static>(
        &self,
        table: &str,
        since: Option<DateTime<Utc>>,
        read: fn(&Row<'_>) -> rusqlite::Result<T>,
    ) -> impl Iterator<Item = Result<T, StoreError>> + use<'_, T> {
        let query = format!("SELECT * FROM {table} WHERE serial > ? AND at >= ? ORDER BY serial LIMIT {ROWS_AT_ONCE}");
        let since = since.map_or(i64::MIN, |since| since.timestamp_millis());
        let mut after = Some(0_i64);
        let pages = std::iter::from_fn(move || {
            let (database, serial) = (self.database.as_ref()?, after.take()?);
            let page = database.prepare_cached(&query).and_then(|mut statement| {
                let rows = statement.query_map((serial, since), |row| Ok((row.get::<_, i64>(0)?, read(row)?)))?;
                rows.collect::<Result<Vec<_>, _>>()
            });
            Some(match page {
                Ok(page) => {
                    after = page.last().map(|(serial, _)| *serial);
                    page.into_iter().map(|(_, entry)| Ok(entry)).collect()
                }
                Err(error) => vec![Err(error.into())],
            })
        });
        pages.flatten()
    }
}
