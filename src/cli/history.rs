//! `spotrunner history`: exports the jobs or the builders of a state folder, a row at a time.

use std::{
    io::{self, BufWriter, Write},
    num::NonZeroU16,
    path::Path,
    time::Duration,
};

use anyhow::{Context, bail};
use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use clap::Args;
use serde::Serializer;
use serde_json::Value;
use spotrunner_status::word;
use spotrunner_store::{BuilderEntry, History, JobEntry, StoreError};

use crate::{flags::StateDir, terminal::sheet};

type Column<T> = (&'static str, fn(&T) -> Value);

const JOB_COLUMNS: &[Column<JobEntry>] = &[
    ("id", |job| job.id.into()),
    ("name", |job| job.name.as_str().into()),
    ("pool", |job| job.pool.as_str().into()),
    ("project", |job| job.project.as_str().into()),
    ("project_id", |job| job.project_id.into()),
    ("protected", |job| job.protected.into()),
    ("queued_at", |job| moment(job.queued_at)),
    ("taken_at", |job| moment(job.taken_at)),
    ("placed_at", |job| moment(job.placed_at)),
    ("started_at", |job| moment(job.started_at)),
    ("ended_at", |job| moment(job.ended_at)),
    ("duration_seconds", |job| seconds(job.held())),
    ("timeout_seconds", |job| job.timeout.as_secs().into()),
    ("builder", |job| job.builder.as_deref().into()),
    ("attempts", |job| job.attempts.into()),
    ("preemptions", |job| job.preemptions.into()),
    ("outcome", |job| job.outcome.as_str().into()),
    ("size", |job| job.machine.as_ref().map(|machine| machine.size.as_str()).into()),
    ("cpu_cores", |job| job.millicores.map(|millicores| f64::from(millicores) / 1000.0).into()),
    ("memory_mib", |job| job.memory_mib.into()),
    ("disk_mib", |job| job.disk_mib.into()),
    ("out_of_memory", |job| job.out_of_memory.into()),
];

const BUILDER_COLUMNS: &[Column<BuilderEntry>] = &[
    ("name", |builder| builder.name.as_str().into()),
    ("pool", |builder| builder.pool.as_str().into()),
    ("zone", |builder| builder.zone.as_str().into()),
    ("machine_type", |builder| builder.machine_type.as_str().into()),
    ("spot", |builder| builder.spot.into()),
    ("created_at", |builder| moment(builder.created_at)),
    ("ready_at", |builder| moment(builder.ready_at)),
    ("ended_at", |builder| moment(builder.ended_at)),
    ("ending", |builder| builder.ending.map(word).into()),
    ("uses", |builder| builder.uses.into()),
    ("booting_seconds", |builder| seconds(builder.booting)),
    ("busy_seconds", |builder| seconds(builder.busy)),
    ("idle_seconds", |builder| seconds(builder.idle)),
    ("lost_seconds", |builder| seconds(builder.lost)),
    ("deleting_seconds", |builder| seconds(builder.deleting)),
    ("boot_seconds", |builder| seconds(builder.boot_time())),
    ("boot_create_seconds", |builder| seconds(builder.phases[0])),
    ("boot_port_seconds", |builder| seconds(builder.phases[1])),
    ("boot_agent_seconds", |builder| seconds(builder.phases[2])),
    ("boot_prepare_seconds", |builder| seconds(builder.phases[3])),
];

#[derive(Args)]
pub struct Arguments {
    /// Export the builders that are gone, and not the jobs
    #[arg(long)]
    builders: bool,
    /// Only those that ended within this many times 24 hours
    #[arg(long, value_name = "COUNT", value_parser = days)]
    days: Option<NonZeroU16>,
    /// Print a JSON array, and not CSV
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folder: StateDir,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let folder = arguments.folder.of_service();
    let (history, out) = (open(&folder)?, BufWriter::new(io::stdout().lock()));
    let since = arguments.days.map(|days| Utc::now() - TimeDelta::days(days.get().into()));
    let place = || unreadable(&folder);
    match arguments.builders {
        true => export(BUILDER_COLUMNS, history.builders(since).map(|it| it.with_context(place)), arguments.json, out),
        false => export(JOB_COLUMNS, history.jobs(since).map(|it| it.with_context(place)), arguments.json, out),
    }
}

pub fn open(folder: &Path) -> anyhow::Result<History> {
    match History::open(folder) {
        Err(StoreError::Io(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!("{} is open only to root and the manager's own user; try sudo", folder.display())
        }
        opened => opened.with_context(|| unreadable(folder)),
    }
}

pub fn unreadable(folder: &Path) -> String {
    format!("cannot read the history in {}", folder.display())
}

pub fn days(text: &str) -> Result<NonZeroU16, &'static str> {
    text.parse().map_err(|_| "write a whole number of days from 1 to 65535, without a unit")
}

fn export<T>(
    columns: &[Column<T>],
    entries: impl Iterator<Item = anyhow::Result<T>>,
    as_json: bool,
    mut out: impl Write,
) -> anyhow::Result<()> {
    if as_json {
        write!(out, "[")?;
        for (index, entry) in entries.enumerate() {
            writeln!(out, "{}", if index > 0 { "," } else { "" })?;
            let entry = entry?;
            let fields = columns.iter().map(|(name, value)| (name, value(&entry)));
            serde_json::Serializer::new(&mut out).collect_map(fields).map_err(io::Error::from)?;
        }
        writeln!(out, "\n]")?;
        return Ok(out.flush()?);
    }
    let rows = entries.map(|entry| entry.map(|entry| columns.iter().map(|(_, value)| value(&entry)).collect()));
    sheet::write(out, columns.iter().map(|(name, _)| *name), rows)
}

fn moment(moment: impl Into<Option<DateTime<Utc>>>) -> Value {
    moment.into().map(|moment| moment.to_rfc3339_opts(SecondsFormat::Millis, true)).into()
}

fn seconds(span: impl Into<Option<Duration>>) -> Value {
    span.into().map(|span| span.as_millis() as f64 / 1000.0).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exported(names: &[&str], as_json: bool) -> Vec<u8> {
        let (jobs, mut out) =
            (names.iter().map(|name| JobEntry { name: (*name).into(), ..Default::default() }), vec![]);
        export(JOB_COLUMNS, jobs.map(Ok), as_json, &mut out).unwrap();
        out
    }

    #[test]
    fn a_name_stays_text_in_a_spreadsheet_and_stays_itself_in_json() {
        let cases = [
            ("=1+1", "'=1+1"),
            ("+a", "'+a"),
            ("-a", "'-a"),
            ("@SUM(A1)", "'@SUM(A1)"),
            ("\t\r =a", "'   =a"),
            ("＝a", "'＝a"),
            ("a;=b", "a;'=b"),
            ("a,\"b\"\n=c\u{1b}[2J", "a,\"b\" =c [2J"),
            ("build: [x86-64, a=b]", "build: [x86-64, a=b]"),
        ];
        let names = cases.map(|(name, _)| name);
        let sheet = exported(&names, false);
        let cells: Vec<_> = csv::Reader::from_reader(&*sheet).records().map(|row| row.unwrap()[1].to_owned()).collect();
        assert_eq!(cells, cases.map(|(_, cell)| cell));
        let rows: Vec<Value> = serde_json::from_slice(&exported(&names, true)).unwrap();
        assert_eq!(rows.iter().map(|row| row["name"].as_str().unwrap()).collect::<Vec<_>>(), names);
    }

    #[test]
    fn an_empty_history_is_a_header_or_an_empty_array() {
        assert!(exported(&[], false).starts_with(b"id,name,"));
        assert_eq!(serde_json::from_slice::<Value>(&exported(&[], true)).unwrap(), serde_json::json!([]));
    }
}
