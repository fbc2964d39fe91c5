//! The events of the past, so that they outlast a restart. None is worth failing for.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use rusqlite::{Connection, params};
use spotrunner_status::{Event, EventFilter};

use super::History;
use crate::{Store, StoreError, group::atomically};

const MOST_KEPT: u32 = 100_000;

impl Store {
    /// Safe to repeat.
    pub fn put_events(&self, events: &[Arc<Event>]) -> Result<(), StoreError> {
        let database = self.database();
        atomically(&database, || {
            let add = "INSERT OR IGNORE INTO history_events (id, pool, builder, job, record) VALUES (?,?,?,?,?)";
            for event in events {
                let (job, record) = (event.job.map(u64::cast_signed), serde_json::to_string(&**event)?);
                let row = params![event.id.cast_signed(), event.pool, event.builder, job, record];
                database.prepare_cached(add)?.execute(row)?;
            }
            Ok(())
        })
    }

    /// Oldest first.
    pub fn latest_events(&self, most: u16) -> Result<Vec<Event>, StoreError> {
        find(&self.database(), &EventFilter { limit: Some(most), ..EventFilter::default() }, i64::MAX.unsigned_abs())
    }
}

impl History {
    /// Oldest first, of those whose id is below `before`.
    pub fn events(&self, filter: &EventFilter, before: u64) -> Result<Vec<Event>, StoreError> {
        self.database.as_ref().map_or(Ok(Vec::new()), |database| find(database, filter, before))
    }
}

fn find(database: &Connection, filter: &EventFilter, before: u64) -> Result<Vec<Event>, StoreError> {
    let order = if filter.after.is_some() { "ASC" } else { "DESC" };
    let mut statement = database.prepare(&format!(
        "SELECT record FROM history_events WHERE id >= ?1 AND id < ?2 AND (?3 IS NULL OR pool = ?3)
         AND (?4 IS NULL OR builder = ?4) AND (?5 IS NULL OR job = ?5) ORDER BY id {order} LIMIT ?6"
    ))?;
    let (first, job) = (filter.first_id().cast_signed(), filter.job.map(u64::cast_signed));
    let bounds = params![first, before.cast_signed(), filter.pool, filter.builder, job, filter.most() as u32];
    let rows = statement.query_map(bounds, |row| Ok(serde_json::from_str(row.get_ref(0)?.as_str()?).ok()))?;
    let mut events: Vec<Event> = rows.filter_map(Result::transpose).collect::<Result<_, _>>()?;
    events.sort_by_key(|event| event.id);
    Ok(events)
}

pub(super) fn prune(database: &Connection, oldest: DateTime<Utc>) -> rusqlite::Result<usize> {
    let statement = "DELETE FROM history_events
        WHERE id <= max(?1, coalesce((SELECT id FROM history_events ORDER BY id DESC LIMIT 1 OFFSET ?2), 0))";
    database.execute(statement, (oldest.timestamp_micros(), MOST_KEPT))
}
