//! What GitLab knows of one job.

use std::{collections::BTreeMap, time::Instant};

use bytes::Bytes;
use uuid::Uuid;

use super::FakeJob;

#[derive(Clone, Debug)]
pub struct Record {
    pub id: u64,
    pub job: FakeJob,
    pub token: String,
    pub project_id: u64,
    pub sha: String,
    pub status: Status,
    pub failure_reason: Option<String>,
    pub exit_code: Option<i64>,
    pub trace: Vec<u8>,
    /// By `artifact_type`.
    pub artifacts: BTreeMap<String, Artifact>,
    /// The token of the runner that took it.
    pub runner: Option<String>,
    pub queued_at: Instant,
    pub taken_at: Option<Instant>,
    /// When the runner's final state was accepted.
    pub finished_at: Option<Instant>,
    /// Asked of the runner in place of the server's usual interval, as while someone has the job's page open.
    pub trace_interval_seconds: Option<u32>,
    /// Whether the runner has made any call about it since.
    pub heard_from: bool,
    pub final_states_received: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Pending,
    Running,
    Canceling,
    Success,
    Failed,
    Canceled,
}

#[derive(Clone, Debug)]
pub struct Artifact {
    pub file_name: String,
    pub format: String,
    pub expire_in: Option<String>,
    pub bytes: Bytes,
}

impl Record {
    pub(super) fn new(id: u64, job: FakeJob, project_id: u64, sha: String) -> Self {
        Self {
            id,
            job,
            token: format!("glcbt-{}", Uuid::new_v4().simple()),
            project_id,
            sha,
            status: Status::Pending,
            failure_reason: None,
            exit_code: None,
            trace: Vec::new(),
            artifacts: BTreeMap::new(),
            runner: None,
            queued_at: Instant::now(),
            taken_at: None,
            finished_at: None,
            trace_interval_seconds: None,
            heard_from: false,
            final_states_received: 0,
        }
    }

    /// The log as the job's page shows it: without timestamps, colours and section marks.
    pub fn log(&self) -> String {
        let trace = String::from_utf8_lossy(&self.trace);
        let is_stamped = trace.get(..27).is_some_and(|stamp| chrono::DateTime::parse_from_rfc3339(stamp).is_ok());
        let mut joined = String::new();
        for line in trace.split_inclusive('\n') {
            let (stamp, text) = line.split_at_checked(if is_stamped { 32 } else { 0 }).unwrap_or(("", line));
            if stamp.ends_with('+') {
                joined.pop();
            }
            joined += text;
        }
        let mut pieces = joined.split("\x1b[");
        let mut plain = pieces.next().unwrap_or_default().to_owned();
        plain.extend(pieces.filter_map(|piece| Some(piece.split_once(|letter: char| letter.is_ascii_alphabetic())?.1)));
        let is_mark = |part: &str| {
            part.ends_with('\r') && (part.starts_with("section_start:") || part.starts_with("section_end:"))
        };
        plain.split_inclusive(['\r', '\n']).filter(|part| !is_mark(part)).collect()
    }

    /// How many lines of the log are exactly `line`. A log also shows each command, so `contains` proves little.
    pub fn lines_equal_to(&self, line: &str) -> usize {
        self.log().lines().filter(|other| *other == line).count()
    }
}

impl Status {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Success | Self::Failed | Self::Canceled)
    }

    pub fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Canceling)
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
