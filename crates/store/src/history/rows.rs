//! The history's tables. They have columns, not JSON, since they run to a million rows. Times are milliseconds.

use std::time::Duration;

use chrono::{DateTime, Utc};
use rusqlite::{Connection, Row, params, types::FromSql};
use spotrunner_status::word;

use super::{BuilderEntry, JobEntry, JobMachine};
use crate::StoreError;

pub const JOBS: &str = "history_jobs";
pub const BUILDERS: &str = "history_builders";
pub const RUNS: &str = "history_runs";
/// Those that the released table lacks, in order.
const LATER_JOB_COLUMNS: [&str; 10] = [
    "size",
    "machine_type",
    "spot",
    "slots",
    "asked_size",
    "millicores",
    "memory_mib",
    "disk_mib",
    "out_of_memory",
    "ended_attempts",
];
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS history_meters (key TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS history_jobs (
        serial INTEGER PRIMARY KEY, at INTEGER NOT NULL, id, name, pool, project_id, project, protected, timeout,
        queued_at, taken_at, placed_at, started_at, builder, attempts, preemptions, outcome);
    CREATE TABLE IF NOT EXISTS history_builders (
        serial INTEGER PRIMARY KEY, at INTEGER NOT NULL, name, pool, zone, machine_type, spot, created_at, ready_at,
        ended_at, ending, uses, booting, busy, idle, lost, deleting, create_phase, port_phase, agent_phase, prepare_phase);
    CREATE TABLE IF NOT EXISTS history_usage (
        day INTEGER, pool TEXT, machine_type TEXT, spot INTEGER, project TEXT, busy, booting, idle, lost,
        PRIMARY KEY (day, pool, machine_type, spot, project)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS history_usage_parts (
        day INTEGER, pool TEXT, machine_type TEXT, spot INTEGER, project TEXT, region TEXT, job TEXT,
        busy, booting, idle, lost, PRIMARY KEY (day, pool, machine_type, spot, project, region, job)) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS history_events (id INTEGER PRIMARY KEY, pool, builder, job, record);
    CREATE TABLE IF NOT EXISTS history_runs (
        serial INTEGER PRIMARY KEY, at INTEGER NOT NULL, pool, project_id, name, protected, ending, record);
    CREATE INDEX IF NOT EXISTS history_runs_by_job ON history_runs (pool, project_id, name, protected, ending);";

/// An earlier release names the columns that it writes, and reads the first ones, so it can still use the tables.
pub fn make_tables(database: &Connection) -> rusqlite::Result<()> {
    database.execute_batch(SCHEMA)?;
    for column in LATER_JOB_COLUMNS {
        if !database.column_exists(None, JOBS, column)? {
            database.execute_batch(&format!("ALTER TABLE {JOBS} ADD COLUMN {column}"))?;
        }
    }
    Ok(())
}

pub fn insert_job(database: &Connection, job: &JobEntry) -> Result<(), StoreError> {
    let statement = "INSERT INTO history_jobs (at, id, name, pool, project_id, project, protected, timeout, queued_at,
        taken_at, placed_at, started_at, builder, attempts, preemptions, outcome, size, machine_type, spot, slots,
        asked_size, millicores, memory_mib, disk_mib, out_of_memory, ended_attempts)
        VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)";
    let machine = job.machine.as_ref();
    database.prepare_cached(statement)?.execute(params![
        stamp(job.ended_at),
        job.id.cast_signed(),
        job.name,
        job.pool,
        job.project_id.cast_signed(),
        job.project,
        job.protected,
        millis(job.timeout),
        job.queued_at.map(stamp),
        stamp(job.taken_at),
        job.placed_at.map(stamp),
        job.started_at.map(stamp),
        job.builder,
        job.attempts,
        job.preemptions,
        job.outcome,
        machine.map(|machine| &machine.size),
        machine.map(|machine| &machine.machine_type),
        machine.map(|machine| machine.spot),
        machine.map(|machine| machine.slots),
        job.asked_size,
        job.millicores,
        job.memory_mib,
        job.disk_mib,
        job.out_of_memory,
        serde_json::to_string(&job.ended_attempts)?,
    ])?;
    Ok(())
}

pub fn job(row: &Row<'_>) -> rusqlite::Result<JobEntry> {
    let machine = |size| {
        Ok::<_, rusqlite::Error>(JobMachine {
            size,
            machine_type: row.get(18)?,
            spot: row.get(19)?,
            slots: row.get(20)?,
            zone: String::new(),
        })
    };
    Ok(JobEntry {
        ended_at: moment(row.get(1)?),
        id: row.get::<_, i64>(2)?.cast_unsigned(),
        name: row.get(3)?,
        pool: row.get(4)?,
        project_id: row.get::<_, i64>(5)?.cast_unsigned(),
        project: row.get(6)?,
        protected: row.get(7)?,
        timeout: span(row.get(8)?),
        queued_at: optional(row, 9, moment)?,
        taken_at: moment(row.get(10)?),
        placed_at: optional(row, 11, moment)?,
        started_at: optional(row, 12, moment)?,
        builder: row.get(13)?,
        attempts: row.get(14)?,
        preemptions: row.get(15)?,
        outcome: row.get(16)?,
        machine: later(row, 17)?.map(machine).transpose()?,
        asked_size: later(row, 21)?,
        millicores: later(row, 22)?,
        memory_mib: later(row, 23)?,
        disk_mib: later(row, 24)?,
        out_of_memory: later(row, 25)?,
        ended_attempts: Vec::new(),
    })
}

/// Only the report on one job needs them.
pub fn job_with_attempts(row: &Row<'_>) -> rusqlite::Result<JobEntry> {
    let attempts = later::<String>(row, 26)?.and_then(|text| serde_json::from_str(&text).ok());
    Ok(JobEntry { ended_attempts: attempts.unwrap_or_default(), ..job(row)? })
}

pub fn insert_builder(database: &Connection, builder: &BuilderEntry) -> Result<(), StoreError> {
    let statement = "INSERT INTO history_builders (at, name, pool, zone, machine_type, spot, created_at, ready_at,
        ended_at, ending, uses, booting, busy, idle, lost, deleting, create_phase, port_phase, agent_phase, prepare_phase)
        VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?,?)";
    let [create, port, agent, prepare] = builder.phases.map(|phase| phase.map(millis));
    database.prepare_cached(statement)?.execute(params![
        stamp(builder.ended_at.unwrap_or(builder.created_at)),
        builder.name,
        builder.pool,
        builder.zone,
        builder.machine_type,
        builder.spot,
        stamp(builder.created_at),
        builder.ready_at.map(stamp),
        builder.ended_at.map(stamp),
        builder.ending.map(word),
        builder.uses,
        millis(builder.booting),
        millis(builder.busy),
        millis(builder.idle),
        millis(builder.lost),
        millis(builder.deleting),
        create,
        port,
        agent,
        prepare,
    ])?;
    Ok(())
}

pub fn builder(row: &Row<'_>) -> rusqlite::Result<BuilderEntry> {
    let phase = |column| optional(row, column, span);
    Ok(BuilderEntry {
        name: row.get(2)?,
        pool: row.get(3)?,
        zone: row.get(4)?,
        machine_type: row.get(5)?,
        spot: row.get(6)?,
        created_at: moment(row.get(7)?),
        ready_at: optional(row, 8, moment)?,
        ended_at: optional(row, 9, moment)?,
        ending: row.get::<_, Option<String>>(10)?.and_then(|word| serde_json::from_value(word.into()).ok()),
        uses: row.get(11)?,
        booting: span(row.get(12)?),
        busy: span(row.get(13)?),
        idle: span(row.get(14)?),
        lost: span(row.get(15)?),
        deleting: span(row.get(16)?),
        phases: [phase(17)?, phase(18)?, phase(19)?, phase(20)?],
    })
}

/// A folder that only an earlier release has used lacks the column.
fn later<T: FromSql>(row: &Row<'_>, column: usize) -> rusqlite::Result<Option<T>> {
    if column < row.as_ref().column_count() { row.get(column) } else { Ok(None) }
}

fn optional<T>(row: &Row<'_>, column: usize, convert: fn(i64) -> T) -> rusqlite::Result<Option<T>> {
    Ok(row.get::<_, Option<i64>>(column)?.map(convert))
}

fn stamp(moment: DateTime<Utc>) -> i64 {
    moment.timestamp_millis()
}

fn moment(stamp: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(stamp).unwrap_or_default()
}

fn millis(span: Duration) -> i64 {
    span.as_millis() as i64
}

fn span(millis: i64) -> Duration {
    Duration::from_millis(millis.unsigned_abs())
}
