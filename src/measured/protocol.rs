//! What a stand-in for the agent needs.

pub use crate::{
    job::Outcome,
    protocol::{
        Frame, FromAgent, Grant, HEARTBEAT, JobStage, LARGEST_LOG_FRAME, LOG_PAUSE, Progress, RunId, ToAgent, VERSION,
        Wire,
    },
};
