//! What manager and agent say to each other, over any byte stream.
//!
//! Changes must be additive: an upgraded manager attaches to old agents, and a rolled-back one to
//! new agents. Unknown fields and unknown messages are skipped by both sides.

mod assignment;
mod message;
mod settings;
mod wire;

pub use assignment::*;
pub use message::*;
pub use settings::*;
pub use wire::{Frame, LARGEST_LOG_FRAME, Wire, WireError};
