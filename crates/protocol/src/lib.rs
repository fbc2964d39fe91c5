//! How the manager finds an agent, and what the two say to each other over any byte stream.
//!
//! Changes must be additive: an upgraded manager attaches to old agents, and a rolled-back one to
//! new agents. Unknown fields and unknown messages are skipped by both sides.

mod access;
mod foreign_agent;
mod host_step;
mod message;
mod progress;
mod wire;

pub use access::{Access, Jump};
pub use foreign_agent::find_foreign_agent;
pub use host_step::HostStep;
pub use message::*;
pub use progress::{BucketFault, CacheUse, JobStage, Progress};
pub use wire::{Frame, LARGEST_LOG_FRAME, Wire, WireError, fits_a_frame};

/// A file in the agent's folder. It names the images whose pull began before the agent did, one to a line.
pub const EARLY_PULLS: &str = "early-pulls";
/// Another, which is uploaded with the agent: an assignment's `manager_roots`.
pub const MANAGER_ROOTS: &str = "manager-roots";
