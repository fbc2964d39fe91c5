use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Diagnosis;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub kind: ProblemKind,
    /// The pool, builder, project or file concerned; empty for the manager as a whole.
    pub subject: String,
    pub message: String,
    pub fix: String,
    /// The commands that `fix` ends with, for a POSIX shell.
    #[serde(default)]
    pub commands: Vec<String>,
}

/// Gravest first. Later releases may add kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    Disk,
    Gitlab,
    NoVm,
    Blackout,
    ConfigRejected,
    Token,
    DamagedState,
    ResultUndelivered,
    LogUndelivered,
    JobsNotStarting,
    DeleteStuck,
    LongQueue,
    Cache,
    StandardVms,
    OldOverride,
    DiskQuota,
    BakedImage,
    Stray,
    #[serde(other)]
    RestartNeeded,
}

impl ProblemKind {
    pub const ALL: [Self; 19] = [
        Self::Disk,
        Self::Gitlab,
        Self::NoVm,
        Self::Blackout,
        Self::ConfigRejected,
        Self::Token,
        Self::DamagedState,
        Self::ResultUndelivered,
        Self::LogUndelivered,
        Self::JobsNotStarting,
        Self::DeleteStuck,
        Self::LongQueue,
        Self::Cache,
        Self::StandardVms,
        Self::OldOverride,
        Self::DiskQuota,
        Self::BakedImage,
        Self::Stray,
        Self::RestartNeeded,
    ];

    pub fn about(self, subject: impl Into<String>, message: impl Into<String>, fix: impl Into<String>) -> Problem {
        self.diagnosed(subject, Diagnosis::new(message.into(), fix))
    }

    pub fn diagnosed(self, subject: impl Into<String>, diagnosis: Diagnosis) -> Problem {
        let fix = diagnosis.advice();
        Problem { kind: self, subject: subject.into(), message: diagnosis.cause, fix, commands: diagnosis.commands }
    }
}

/// The standing problems that the manager's loop cannot see for itself: one for each kind and subject.
#[derive(Default)]
pub struct Problems(Mutex<BTreeMap<(ProblemKind, String), Problem>>);

impl Problems {
    pub fn raise(&self, problem: Problem) {
        self.lock().insert((problem.kind, problem.subject.clone()), problem);
    }

    pub fn clear(&self, kind: ProblemKind, subject: &str) {
        self.lock().remove(&(kind, subject.into()));
    }

    pub fn clear_all(&self, kind: ProblemKind) {
        self.lock().retain(|(other, _), _| *other != kind);
    }

    pub fn list(&self) -> Vec<Problem> {
        self.lock().values().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<(ProblemKind, String), Problem>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}
