//! A trace as GitLab's jobs API gives it: one list, a list for each page, or one job after another.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::Deserializer;

use super::{
    Names,
    cell::{PLAUSIBLE_MOMENTS, plausible_span, to_millis},
    note_count,
};
use crate::{MOST_JOBS, Trace, TraceError, TracedJob};

const SOURCE: &str = "save it with: glab api --paginate 'projects/:id/jobs?per_page=100'";

#[derive(Deserialize)]
#[serde(expecting = "a job")]
struct Entry {
    id: Option<u64>,
    created_at: Option<DateTime<Utc>>,
    started_at: Option<DateTime<Utc>>,
    finished_at: Option<DateTime<Utc>>,
    duration: Option<f64>,
    queued_duration: Option<f64>,
    pipeline: Option<Pipeline>,
    runner: Option<Runner>,
    /// In place of all the rest, when GitLab refused.
    #[serde(alias = "error")]
    message: Option<String>,
}

#[derive(Deserialize)]
struct Pipeline {
    project_id: Option<u64>,
}

#[derive(Deserialize)]
struct Runner {
    description: Option<String>,
}

#[derive(Default)]
struct Gathered {
    jobs: Vec<TracedJob>,
    ids: BTreeSet<u64>,
    names: Names,
    entries: usize,
    repeated: usize,
    unfinished: usize,
    without_queue_time: usize,
}

pub(super) fn read(text: &str) -> Result<Trace, TraceError> {
    let (mut gathered, mut rest) = (Gathered::default(), text.trim_start());
    while !rest.is_empty() {
        let (entries, length) = match rest.starts_with('[') {
            true => first_value::<Vec<Entry>>(rest),
            false => first_value(rest).map(|(entry, length)| (vec![entry], length)),
        }
        .map_err(|error| describe(&error, &text[..text.len() - rest.len()]))?;
        entries.into_iter().try_for_each(|entry| gathered.add(entry))?;
        rest = rest[length..].trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
    }
    let mut notes = Vec::new();
    note_count(&mut notes, gathered.unfinished, "Jobs left out because they never ran, or had not ended");
    note_count(&mut notes, gathered.repeated, "Jobs that were listed twice, and count once");
    let early = "Jobs without queued_duration, which arrive with their pipeline and so too early";
    note_count(&mut notes, gathered.without_queue_time, early);
    Trace::new(gathered.jobs, true, notes)
}

/// With the number of bytes that it took.
fn first_value<'a, T: Deserialize<'a>>(text: &'a str) -> serde_json::Result<(T, usize)> {
    let mut values = Deserializer::from_str(text).into_iter();
    let value = values.next().unwrap_or_else(|| serde_json::from_str(text))?;
    Ok((value, values.byte_offset()))
}

/// The parser counts from the start of the page that it was reading.
fn describe(error: &serde_json::Error, before: &str) -> TraceError {
    let line = before.matches('\n').count() + error.line();
    let column = error.column() + if error.line() == 1 { before.rsplit('\n').next().map_or(0, str::len) } else { 0 };
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause);
    let cause = if error.is_eof() { "the JSON is cut short" } else { cause };
    TraceError(format!("line {line}, column {column}: {cause:.200}; {SOURCE}"))
}

impl Gathered {
    fn add(&mut self, entry: Entry) -> Result<(), TraceError> {
        self.entries += 1;
        let place = entry.id.map_or(format!("entry {}", self.entries), |id| format!("job {id}"));
        let Some(created_at) = entry.created_at.or(entry.started_at.filter(|_| entry.queued_duration.is_some())) else {
            return Err(TraceError(match entry.message {
                Some(message) => format!("it holds GitLab's refusal, {:?}; {SOURCE}", format!("{message:.200}")),
                None => {
                    format!("{place} has no created_at, so it is not from GitLab's jobs API; give a CSV, or {SOURCE}")
                }
            }));
        };
        let Some((started_at, finished_at)) = entry.started_at.zip(entry.finished_at) else {
            self.unfinished += 1;
            return Ok(());
        };
        // Jobs that start during the download push others onto the next page.
        if entry.id.is_some_and(|id| !self.ids.insert(id)) {
            self.repeated += 1;
            return Ok(());
        }
        if self.jobs.len() == MOST_JOBS {
            return Err(TraceError::too_many_jobs());
        }
        let duration = entry.duration.map_or((finished_at - started_at).num_milliseconds(), to_millis);
        let duration = plausible_span(duration.max(0));
        let duration = duration.map_err(|cause| TraceError(format!("{place}: its duration {cause}")))?;
        // A job is created with its pipeline, but queued only once the jobs that it needs are done.
        let queued_for = entry.queued_duration.and_then(|seconds| plausible_span(to_millis(seconds).max(0)).ok());
        self.without_queue_time += usize::from(queued_for.is_none());
        let queued_at = queued_for.map_or(created_at.timestamp_millis(), |time| started_at.timestamp_millis() - time);
        if !PLAUSIBLE_MOMENTS.contains(&queued_at) {
            return Err(TraceError(format!("{place} was not queued between 1970 and 2243; correct or remove it")));
        }
        self.jobs.push(TracedJob {
            project: entry.pipeline.and_then(|pipeline| pipeline.project_id).unwrap_or(0),
            pool: entry.runner.and_then(|runner| self.names.share(&runner.description?)),
            ..TracedJob::new(queued_at, duration)
        });
        Ok(())
    }
}
