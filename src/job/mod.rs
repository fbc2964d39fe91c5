//! A job's description and outcome. Depends on nothing else in the crate.

mod log_style;
mod outcome;
mod secret;
mod ticket;

pub use log_style::{LogStyle, Tone};
pub use outcome::{Failure, Outcome};
pub use secret::Secret;
pub use ticket::Ticket;
