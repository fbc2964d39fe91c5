//! A trace as CSV, whatever a spreadsheet has done to it.

use std::hash::{DefaultHasher, Hash, Hasher};

use csv::{ReaderBuilder, StringRecord};

use super::{
    Names,
    ambiguity::{self, Ambiguity},
    cell::{Moment, Notation, plausible_span},
    note_count,
};
use crate::{MOST_JOBS, Millis, Trace, TraceError, TracedJob};

/// Monday 2024-01-01, 00:00 UTC.
const DEFAULT_ORIGIN: Millis = 1_704_067_200_000;
const DELIMITERS: [u8; 4] = *b",;\t|";
const MOST_CORES: f64 = 2000.0;
const MOST_MIB: f64 = 32.0 * 1024.0 * 1024.0;
const LONGEST_QUOTE: usize = 60;

#[derive(Clone, Copy)]
struct Column {
    name: &'static str,
    index: usize,
}

enum Length {
    Duration(Column),
    Between(Column, Column),
}

struct Columns {
    width: usize,
    queued_at: Column,
    /// Stands in where `spotrunner history` has no `queued_at`.
    taken_at: Option<Column>,
    length: Length,
    /// Where `spotrunner history` leaves this empty, the job had no VM.
    builder: Option<Column>,
    pool: Option<Column>,
    project: Option<Column>,
    protected: Option<Column>,
    timeout: Option<Column>,
    name: Option<Column>,
    cpu_cores: Option<Column>,
    memory_mib: Option<Column>,
}

#[derive(Default)]
struct Sheet {
    notation: Notation,
    origin: Option<Millis>,
    names: Names,
    /// Whether the first job's arrival was dated.
    is_dated: Option<bool>,
    lacks_zone: bool,
    /// Of the arrivals, the durations and the memory.
    thousands: [Ambiguity; 3],
    serial_dates: Ambiguity,
}

pub(super) fn read(text: &str, origin: Option<Millis>) -> Result<Trace, TraceError> {
    let is_preamble = |line: &&str| !line.contains(char::is_alphanumeric) || line.trim_matches('"').starts_with("sep=");
    let header = text.split(['\n', '\r']).find(|line| !is_preamble(line)).unwrap_or_default();
    let has_columns =
        |delimiter: &u8| rows(header, *delimiter).records().flatten().any(|row| Columns::find(&row).is_ok());
    let most_used = DELIMITERS.into_iter().max_by_key(|mark| header.matches(char::from(*mark)).count());
    let delimiter = DELIMITERS.into_iter().find(has_columns).or(most_used).unwrap_or(b',');
    let notation = Notation { has_decimal_comma: delimiter != b',' };
    let mut sheet = Sheet { notation, origin, ..Sheet::default() };
    let (mut reader, mut row) = (rows(text, delimiter), StringRecord::new());
    let (mut columns, mut jobs, mut skipped) = (None, Vec::new(), 0);
    while reader.read_record(&mut row).map_err(|error| TraceError(error.to_string()))? {
        let at_row = |cause| TraceError(format!("row {}: {cause}", line_of(&row, text)));
        match &columns {
            None if row.iter().all(|cell| is_preamble(&cell)) => {}
            None => columns = Some(Columns::find(&row).map_err(at_row)?),
            Some(_) if row.iter().all(|cell| cell.trim().is_empty()) => {}
            Some(_) if jobs.len() == MOST_JOBS => return Err(TraceError::too_many_jobs()),
            Some(_) if has_open_quote(&row, text, reader.position()) => {
                return Err(at_row("a quotation mark opens here and never closes".into()));
            }
            Some(columns) if sheet.has_rows_in_a_cell(&row, columns, delimiter) => {
                return Err(at_row("a quotation mark opens here and takes in the rows below; remove it".into()));
            }
            Some(columns) if delimiter == b',' && row.iter().skip(columns.width).any(|it| !it.trim().is_empty()) => {
                let cause = "it has more cells than the header; quote any text with a comma, and write numbers without";
                return Err(at_row(cause.into()));
            }
            Some(columns) => match sheet.job(&row, columns).map_err(at_row)? {
                Some(job) => {
                    sheet.weigh(&row, columns, || line_of(&row, text));
                    jobs.push(job);
                }
                None => skipped += 1,
            },
        }
    }
    let thousands = "may have a thousands separator; format the column as plain numbers, with at most two decimals";
    let dates = "seems to be a spreadsheet's count of days; format the column as YYYY-MM-DD HH:MM:SS";
    let ambiguities =
        sheet.thousands.map(|ambiguity| (ambiguity, thousands)).into_iter().chain([(sheet.serial_dates, dates)]);
    if let Some(((row, cell), cause)) =
        ambiguities.filter_map(|(ambiguity, cause)| Some((ambiguity.remains()?, cause))).next()
    {
        return Err(TraceError(format!("row {row}: {} {cause}", quoted(&cell))));
    }
    let mut notes = Vec::new();
    note_count(&mut notes, skipped, "Jobs left out because they never ran on a builder");
    notes.extend(sheet.lacks_zone.then(|| "Timestamps without an offset are read as UTC".into()));
    Trace::new(jobs, sheet.is_dated == Some(true) || origin.is_some(), notes)
}

fn rows(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

/// As an editor counts. The reader's own count is of where it began, before any blank lines.
fn line_of(row: &StringRecord, text: &str) -> usize {
    let from = row.position().map_or(0, |position| position.byte() as usize);
    let before = &text[..text.len() - text[from..].trim_start_matches(['\r', '\n']).len()];
    before.matches('\n').count().max(before.matches('\r').count()) + 1
}

/// The reader would take all the rows after it for one cell, in silence.
fn has_open_quote(row: &StringRecord, text: &str, end: &csv::Position) -> bool {
    let from = row.position().map_or(0, |position| position.byte() as usize);
    end.byte() as usize == text.len()
        && row.iter().next_back().is_some_and(|cell| cell.trim_end().contains(['\n', '\r']))
        && text[from..].matches('"').count() % 2 == 1
}

impl Columns {
    fn find(header: &StringRecord) -> Result<Self, String> {
        let names: Vec<_> = header.iter().map(|name| name.trim().to_lowercase().replace([' ', '-'], "_")).collect();
        let column = |wanted: &[&'static str]| {
            wanted.iter().find_map(|name| Some(Column { name, index: names.iter().position(|it| it == name)? }))
        };
        let between = || column(&["placed_at", "started_at"]).zip(column(&["ended_at", "finished_at"]));
        let length = column(&["duration_seconds", "duration"]).map(Length::Duration);
        let length = length.or_else(|| between().map(|(start, end)| Length::Between(start, end)));
        let lacks = |name: &str| {
            let found = quoted(&names.join(", "));
            format!(
                "there is no column {name}; the first row must name queued_at and duration_seconds, and has {found}"
            )
        };
        let columns = Self {
            width: names.len(),
            queued_at: column(&["queued_at"]).ok_or_else(|| lacks("queued_at"))?,
            taken_at: column(&["taken_at"]),
            length: length.ok_or_else(|| lacks("duration_seconds"))?,
            builder: column(&["builder"]).filter(|_| column(&["taken_at"]).is_some()),
            pool: column(&["pool"]),
            project: column(&["project_id", "project"]),
            protected: column(&["protected"]),
            timeout: column(&["timeout_seconds"]),
            name: column(&["name"]),
            cpu_cores: column(&["cpu_cores"]),
            memory_mib: column(&["memory_mib"]),
        };
        let is_repeated = |name: &&str| names.iter().filter(|other| other == name).count() > 1;
        match ["queued_at", "duration_seconds", "cpu_cores", "memory_mib"].into_iter().find(is_repeated) {
            Some(name) => Err(format!("two columns are named {name}; remove or rename one")),
            None => Ok(columns),
        }
    }
}

impl Sheet {
    /// A stray quotation mark pairs up with the next one, however far below that is.
    fn has_rows_in_a_cell(&mut self, row: &StringRecord, columns: &Columns, delimiter: u8) -> bool {
        let mut inner = row.iter().flat_map(|cell| cell.split(['\n', '\r']).skip(1));
        inner.any(|line| matches!(self.job(&line.split(char::from(delimiter)).collect(), columns), Ok(Some(_))))
    }

    fn weigh(&mut self, row: &StringRecord, columns: &Columns, line: impl Fn() -> usize) {
        let cell = |column: Column| row.get(column.index).unwrap_or_default().trim();
        let duration = if let Length::Duration(column) = columns.length { cell(column) } else { "" };
        let arrival = cell(columns.queued_at);
        if self.origin.is_none() {
            self.serial_dates.weigh(ambiguity::of_serial_date(arrival), arrival, &line);
        }
        // Between commas, a point is a decimal point.
        for (ambiguity, cell) in self.thousands.iter_mut().zip([arrival, duration, columns.memory_mib.map_or("", cell)])
        {
            if self.notation.has_decimal_comma && cell.contains(char::is_numeric) {
                ambiguity.weigh(ambiguity::of_thousands(cell), cell, &line);
            }
        }
    }

    fn job(&mut self, row: &StringRecord, columns: &Columns) -> Result<Option<TracedJob>, String> {
        let cell = |column: Column| row.get(column.index).unwrap_or_default().trim();
        let filled = |column: Option<Column>| column.filter(|column| !cell(*column).is_empty());
        let blame = |column: Column, cause: &str| format!("{} {} {cause}", column.name, quoted(cell(column)));
        let span = |column| self.notation.span(cell(column)).map_err(|cause| blame(column, cause));
        let moment = |column| self.notation.moment(cell(column)).map_err(|cause| blame(column, cause));
        let on_one_clock = |moment| match moment {
            Moment::SinceOrigin(since) => self.origin.unwrap_or(DEFAULT_ORIGIN) + since,
            Moment::Dated(at) | Moment::WithoutZone(at) => at,
        };
        if columns.builder.is_some() && filled(columns.builder).is_none() {
            return Ok(None);
        }
        let duration = match columns.length {
            Length::Duration(column) => span(column)?,
            Length::Between(start, _) if cell(start).is_empty() => return Ok(None),
            Length::Between(start, end) => {
                let duration = on_one_clock(moment(end)?) - on_one_clock(moment(start)?);
                plausible_span(duration).map_err(|cause| format!("{} less {} {cause}", end.name, start.name))?
            }
        };
        let arrival = filled(Some(columns.queued_at)).or(filled(columns.taken_at)).unwrap_or(columns.queued_at);
        let queued_at = moment(arrival)?;
        let mut job = TracedJob::new(on_one_clock(queued_at), duration);
        if let Some(column) = filled(columns.timeout) {
            job.timeout = self.notation.span(cell(column)).unwrap_or(job.timeout);
        }
        if let Some(column) = filled(columns.project) {
            job.project = cell(column).parse().unwrap_or_else(|_| hash(cell(column)));
        }
        if let Some(column) = filled(columns.protected) {
            job.protected = match cell(column).to_lowercase().as_str() {
                "true" | "yes" | "1" => true,
                "false" | "no" | "0" => false,
                _ => return Err(blame(column, "is neither true nor false")),
            };
        }
        job.pool = columns.pool.and_then(|column| self.names.share(cell(column)));
        job.name = columns.name.and_then(|column| self.names.share(cell(column)));
        let amount = |column, most: f64, unit: &str| match self.notation.amount(cell(column)) {
            Ok(amount) if amount > most => Err(blame(column, &format!("is more than any machine has; write {unit}"))),
            amount => amount.map_err(|cause| blame(column, cause)),
        };
        // Such as `n/a` or `NULL`.
        let filled = |column: Option<Column>| column.filter(|column| cell(*column).contains(char::is_numeric));
        let cores =
            filled(columns.cpu_cores).map(|column| amount(column, MOST_CORES, "cores, such as 1.5")).transpose()?;
        let memory =
            filled(columns.memory_mib).map(|column| amount(column, MOST_MIB, "MiB, such as 2048")).transpose()?;
        (job.millicores, job.memory_mib) =
            (cores.map(|it| (it * 1000.0).round() as u32), memory.map(|it| it.ceil() as u32));
        let is_dated = !matches!(queued_at, Moment::SinceOrigin(_));
        if *self.is_dated.get_or_insert(is_dated) != is_dated && self.origin.is_none() {
            return Err(blame(arrival, "is not like the rows above; write seconds or timestamps, or give --origin"));
        }
        self.lacks_zone |= matches!(queued_at, Moment::WithoutZone(_));
        Ok(Some(job))
    }
}

fn hash(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}

fn quoted(text: &str) -> String {
    format!("{:?}", text.chars().take(LONGEST_QUOTE).collect::<String>())
}
