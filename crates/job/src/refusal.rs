//! Why a job fails for a cause other than its own script.

use serde::{Deserialize, Serialize};

use crate::Failure;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Failure,
    /// For the job's log: the cause and the fix, and no secret.
    pub message: String,
}

impl Refusal {
    pub fn configuration(message: impl Into<String>) -> Self {
        Self { reason: Failure::Configuration, message: message.into() }
    }

    pub fn system(message: impl Into<String>) -> Self {
        Self { reason: Failure::System, message: message.into() }
    }
}
