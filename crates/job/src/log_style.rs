//! The look of a job's log, which the manager's own lines share with the agent's.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// The escape codes that gitlab-runner uses.
pub mod colour {
    pub const CYAN: &str = "\x1b[36;1m";
    pub const GREEN: &str = "\x1b[32;1m";
    pub const RED: &str = "\x1b[31;1m";
    pub const YELLOW: &str = "\x1b[0;33m";
    pub const RESET: &str = "\x1b[0;m";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LogStyle {
    /// GitLab decides from the first line whether a log is stamped, so all lines are or none is.
    pub timestamps: bool,
    /// The log may show secrets, so GitLab must restrict who reads it.
    pub debug_trace: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Warning,
    Error,
}

impl LogStyle {
    /// `text` as whole lines of the runner's own stream.
    pub fn lines(self, now: DateTime<Utc>, tone: Tone, text: &str) -> String {
        let (colour, label, reset) = match tone {
            Tone::Plain => ("", "", ""),
            Tone::Warning => (colour::YELLOW, "WARNING: ", colour::RESET),
            Tone::Error => (colour::RED, "ERROR: ", colour::RESET),
        };
        let stamp = if self.timestamps { now.format("%Y-%m-%dT%H:%M:%S%.6fZ 00O ").to_string() } else { String::new() };
        format!("{label}{text}").lines().map(|line| format!("{stamp}{colour}{line}{reset}\n")).collect()
    }
}
