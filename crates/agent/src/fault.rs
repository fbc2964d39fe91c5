//! Why a stage, and so perhaps the job, failed.

use spotrunner_job::{Failure, Outcome, Refusal};

pub const DISK_ADVICE: &str =
    "The builder ran out of disk space. Make the job write less, or give builders a larger disk (`google-disk-size`).";

#[derive(Clone, Debug)]
pub struct Fault {
    pub reason: Failure,
    pub exit_code: Option<i32>,
    pub message: String,
    /// No other builder would fare better.
    pub is_jobs_own: bool,
}

impl Fault {
    pub fn new(reason: Failure, message: impl Into<String>) -> Self {
        let is_jobs_own = matches!(reason, Failure::Configuration | Failure::Canceled);
        Self { reason, exit_code: None, message: message.into(), is_jobs_own }
    }

    pub fn exit(code: i32) -> Self {
        Self { exit_code: Some(code), ..Self::new(Failure::Script, format!("exit code {code}")) }
    }

    pub fn unless_zero(code: i32) -> Result<(), Self> {
        if code == 0 { Ok(()) } else { Err(Self::exit(code)) }
    }

    pub fn outcome(&self) -> Outcome {
        Outcome::Failed { reason: self.reason, exit_code: self.exit_code }
    }

    pub fn last_line(&self) -> String {
        let kind = if self.reason == Failure::System { " (system failure)" } else { "" };
        format!("Job failed{kind}: {}", self.message)
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self { is_jobs_own: true, ..Self::new(refusal.reason, refusal.message) }
    }
}

/// An error that no one classified is the runner's.
impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self::new(Failure::System, explain(&error))
    }
}

pub fn explain(error: &anyhow::Error) -> String {
    let message = format!("{error:#}");
    if message.to_lowercase().contains("no space left on device") {
        format!("{message}. {DISK_ADVICE}")
    } else {
        message
    }
}
