//! The jobs to replay.

use std::sync::Arc;

use crate::{DAY, HOUR, Millis, date_of};

pub const MOST_JOBS: usize = 1_000_000;
pub(crate) const LONGEST_SPAN: Millis = 731 * DAY;
/// GitLab caps timeouts at a month.
pub(crate) const LONGEST_JOB: Millis = 31 * DAY;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TracedJob {
    pub queued_at: Millis,
    /// How long it holds a builder.
    pub duration: Millis,
    pub timeout: Millis,
    pub project: u64,
    pub protected: bool,
    /// The id or name of the runner that ran it.
    pub pool: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
    /// Its mean use of CPU, and its peak of memory.
    pub millicores: Option<u32>,
    pub memory_mib: Option<u32>,
    /// The size that the job itself names.
    pub asked_size: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    /// Never empty, and in order of arrival.
    jobs: Vec<TracedJob>,
    /// False if its times were only seconds from an unknown origin.
    pub is_dated: bool,
    /// What was left out or assumed in reading it.
    pub notes: Vec<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct TraceError(pub String);

impl TracedJob {
    /// With GitLab's default timeout.
    pub fn new(queued_at: Millis, duration: Millis) -> Self {
        Self { queued_at, duration, timeout: HOUR, ..Self::default() }
    }
}

impl Trace {
    pub fn new(mut jobs: Vec<TracedJob>, is_dated: bool, notes: Vec<String>) -> Result<Self, TraceError> {
        if jobs.is_empty() {
            return Err(TraceError([&["there is no job to replay".into()], &notes[..]].concat().join(". ")));
        }
        if jobs.len() > MOST_JOBS {
            return Err(TraceError::too_many_jobs());
        }
        // By every field, so that the file's order does not matter.
        jobs.sort_unstable();
        Ok(Self { jobs, is_dated, notes })
    }

    /// From the first arrival to the last.
    pub fn span(&self) -> Millis {
        span(self.jobs())
    }

    pub fn jobs(&self) -> &[TracedJob] {
        &self.jobs
    }

    /// Keeps the wanted jobs, which must be within the limit on a trace's span.
    pub fn select(mut self, is_wanted: impl Fn(&TracedJob) -> bool) -> Result<Self, TraceError> {
        let describe = |jobs: &[TracedJob]| {
            let [first, last] = [&jobs[0], &jobs[jobs.len() - 1]].map(|job| date_of(job.queued_at).format("%FT%TZ"));
            format!("its jobs run from {first} to {last}")
        };
        let whole = describe(&self.jobs);
        self.jobs.retain(is_wanted);
        if self.jobs.is_empty() {
            return Err(TraceError(format!("no job is left after --from, --until and --pool; {whole}")));
        }
        if span(&self.jobs) > LONGEST_SPAN {
            let (jobs, days) = (describe(&self.jobs), LONGEST_SPAN / DAY);
            return Err(TraceError(format!("{jobs}, over the limit of {days} days; choose a part with --from")));
        }
        Ok(self)
    }
}

impl TraceError {
    pub(crate) fn too_many_jobs() -> Self {
        Self(format!("it has more than the limit of {MOST_JOBS} jobs; keep only the latest"))
    }
}

/// From the first arrival to the last.
pub(crate) fn span(jobs: &[TracedJob]) -> Millis {
    jobs.first().zip(jobs.last()).map_or(0, |(first, last)| last.queued_at - first.queued_at)
}
