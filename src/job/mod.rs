//! A job's description and outcome. Depends on nothing else in the crate.

mod budget;
mod duration;
mod flags;
mod image_name;
pub mod lexical_path;
mod log_style;
mod outcome;
pub mod payload;
mod redaction;
mod refusal;
mod secret;
mod ticket;
mod variables;

pub use budget::{Budget, OverBudget};
pub use duration::parse_duration;
pub use flags::{feature_flags, is_heeded};
pub use image_name::{ImageName, registry_scope};
pub use log_style::{LogStyle, Tone};
pub use outcome::{Failure, Outcome};
pub use payload::Payload;
pub use redaction::{Redactor, is_quotable, quoted};
pub use refusal::Refusal;
pub use secret::Secret;
pub use ticket::{Queue, Ticket};
pub use variables::{LONGEST_VARIABLE, Variable, Variables, expand_with, parse_boolean};
