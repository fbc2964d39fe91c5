//! A fault, with what to do about it.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub struct Diagnosis {
    pub cause: String,
    pub fix: String,
    /// For a POSIX shell.
    pub commands: Vec<String>,
}

impl Diagnosis {
    pub fn new(cause: impl ToString, fix: impl Into<String>) -> Self {
        Self { cause: cause.to_string(), fix: fix.into(), commands: Vec::new() }
    }

    /// The fix and its commands, in one line.
    pub fn advice(&self) -> String {
        match self.commands.is_empty() {
            true => self.fix.clone(),
            false => format!("{}: {}", self.fix, self.commands.join(" && ")),
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}. {}", self.cause, self.advice())
    }
}
