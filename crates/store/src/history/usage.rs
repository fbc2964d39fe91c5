//! VM time summed by day, pool, machine and project, so that a report reads no job's row.
//!
//! The parts divide each sum by region and job. An earlier release adds to the sums alone, so what the parts lack of a
//! sum is of an unknown region and job.

use std::ops::RangeInclusive;

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, TimeDelta, Utc};
use chrono_tz::Tz;
use rusqlite::{Connection, params};
use spotrunner_status::Spent;

use super::{BuilderEntry, meter::Span};
use crate::StoreError;

const PARTS: &str = "history_usage_parts";

/// Returns how many rows it has touched.
pub fn add(database: &Connection, builder: &BuilderEntry, span: &Span, zone: Tz) -> Result<u32, StoreError> {
    let mut statement = database.prepare_cached(
        "INSERT INTO history_usage (day, pool, machine_type, spot, project, busy, booting, idle, lost)
         VALUES (?,?,?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET busy = busy + excluded.busy,
         booting = booting + excluded.booting, idle = idle + excluded.idle, lost = lost + excluded.lost",
    )?;
    let mut of_part = database.prepare_cached(
        "INSERT INTO history_usage_parts VALUES (?,?,?,?,?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET
         busy = busy + excluded.busy, booting = booting + excluded.booting, idle = idle + excluded.idle,
         lost = lost + excluded.lost",
    )?;
    let mut rows = 0;
    for Spent { day, pool, machine_type, spot, project, region, job, millis } in by_day(builder, span, zone) {
        let (day, [busy, booting, idle, lost]) = (number(day), millis);
        statement.execute(params![day, pool, machine_type, spot, project, busy, booting, idle, lost])?;
        of_part.execute(params![day, pool, machine_type, spot, project, region, job, busy, booting, idle, lost])?;
        rows += 1;
    }
    Ok(rows)
}

pub fn each(
    database: &Connection,
    days: &RangeInclusive<NaiveDate>,
    mut visit: impl FnMut(Spent<'_>),
) -> rusqlite::Result<()> {
    let mut sums = database.prepare(
        "SELECT day, pool, machine_type, spot, project, busy, booting, idle, lost FROM history_usage
         WHERE day BETWEEN ? AND ?",
    )?;
    let of_parts = "SELECT region, job, busy, booting, idle, lost FROM history_usage_parts
        WHERE (day, pool, machine_type, spot, project) = (?,?,?,?,?)";
    let mut parts = database.table_exists(None, PARTS)?.then(|| database.prepare(of_parts)).transpose()?;
    let mut rows = sums.query([number(*days.start()), number(*days.end())])?;
    while let Some(row) = rows.next()? {
        let mut rest = Spent {
            day: NaiveDate::from_num_days_from_ce_opt(row.get(0)?).unwrap_or_default(),
            pool: row.get_ref(1)?.as_str()?,
            machine_type: row.get_ref(2)?.as_str()?,
            spot: row.get(3)?,
            project: row.get_ref(4)?.as_str()?,
            region: "",
            job: "",
            millis: [row.get(5)?, row.get(6)?, row.get(7)?, row.get(8)?],
        };
        if let Some(parts) = &mut parts {
            let mut parts = parts.query((number(rest.day), rest.pool, rest.machine_type, rest.spot, rest.project))?;
            while let Some(part) = parts.next()? {
                let millis: [i64; 4] = [part.get(2)?, part.get(3)?, part.get(4)?, part.get(5)?];
                let millis = std::array::from_fn(|at| millis[at].min(rest.millis[at]));
                visit(Spent { region: part.get_ref(0)?.as_str()?, job: part.get_ref(1)?.as_str()?, millis, ..rest });
                rest.millis = std::array::from_fn(|at| rest.millis[at] - millis[at]);
            }
        }
        if rest.millis != [0; 4] {
            visit(rest);
        }
    }
    Ok(())
}

/// Takes the oldest rows, and at most `batch` of them.
pub fn prune(database: &Connection, first_day: NaiveDate, most_rows: u32, batch: u32) -> rusqlite::Result<()> {
    const KEY: &str = "day, pool, machine_type, spot, project";
    for (table, key) in [("history_usage", KEY), (PARTS, &format!("{KEY}, region, job"))] {
        let statement = format!(
            "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} ORDER BY day LIMIT min(?3, max(
                (SELECT count(*) FROM {table} WHERE day < ?1), (SELECT count(*) FROM {table}) - ?2)))"
        );
        database.execute(&statement, (number(first_day), most_rows, batch))?;
    }
    Ok(())
}

pub fn region_of(zone: &str) -> &str {
    zone.rsplit_once('-').map_or("", |(region, _)| region)
}

pub fn by_day<'a>(builder: &'a BuilderEntry, span: &'a Span, zone: Tz) -> impl Iterator<Item = Spent<'a>> {
    let mut from = span.from;
    std::iter::from_fn(move || {
        let day = (from < span.to).then(|| from.with_timezone(&zone).date_naive())?;
        let to = end_of(day, zone).filter(|end| *end > from).map_or(span.to, |end| end.min(span.to));
        let mut millis = [0; 4];
        let whole = to.timestamp_millis() - std::mem::replace(&mut from, to).timestamp_millis();
        millis[span.purpose as usize] = span.share.of(whole);
        let BuilderEntry { pool, machine_type, spot, .. } = builder;
        Some(Spent {
            day,
            pool,
            machine_type,
            spot: *spot,
            project: &span.project,
            region: region_of(&builder.zone),
            job: &span.job,
            millis,
        })
    })
}

/// In some zones the clocks skip midnight.
fn end_of(day: NaiveDate, zone: Tz) -> Option<DateTime<Utc>> {
    let midnight = day.succ_opt()?.and_time(NaiveTime::MIN);
    (0..=24).find_map(|hour| Some((midnight + TimeDelta::hours(hour)).and_local_timezone(zone).earliest()?.to_utc()))
}

fn number(day: NaiveDate) -> i32 {
    day.num_days_from_ce()
}
