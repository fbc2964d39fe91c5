//! What manager and agent say to each other, over any byte stream.
//!
//! Changes must be additive: an upgraded manager attaches to old agents, and a rolled-back one to
//! new agents. Unknown fields and unknown messages are skipped by both sides.

mod assignment;
mod cache_plan;
mod job;
mod job_limits;
mod message;
mod progress;
mod services;
mod settings;
mod tls;
mod volume_spec;
mod wire;

pub use assignment::*;
pub use cache_plan::{CacheKey, CachePlan};
pub use job::{GitStrategy, Job};
pub use message::*;
pub use progress::{CacheUse, JobStage, Progress};
pub use settings::*;
pub use tls::local_roots;
pub use volume_spec::VolumeSpec;
pub use wire::{Frame, LARGEST_LOG_FRAME, Wire, WireError};
