//! One past attempt at a job, as the rule sees it.

use serde::{Deserialize, Serialize};

use crate::{Machine, Measures};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    pub end: RunEnd,
    pub protected: bool,
    pub machine_type: String,
    /// How many jobs that machine held at most.
    pub slots: u32,
    /// The rule had put it above `default`.
    pub was_raised: bool,
    pub measures: Option<Measures>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunEnd {
    Passed,
    /// Its machine's memory ran out, whether or not that failed it.
    OutOfMemory,
    /// Its builder fell silent or broke down in mid-script, as one does that is short of memory.
    Stalled,
    #[default]
    #[serde(other)]
    Failed,
}

impl Run {
    /// What it could count on.
    pub fn given(&self) -> Option<Machine> {
        Machine::of(&self.machine_type).map(|machine| machine.share(self.slots.max(1)))
    }
}

/// Without the `1/4` of a parallel job. The jobs of a matrix differ, and keep their names.
pub fn job_name(name: &str) -> &str {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_shard = |end: &str| end.split_once('/').is_some_and(|(index, total)| is_number(index) && is_number(total));
    name.rsplit_once(' ').filter(|(_, end)| is_shard(end)).map_or(name, |(start, _)| start)
}
