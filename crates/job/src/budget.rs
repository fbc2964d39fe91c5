//! How much a job's text may grow. One pass of expansion can square it, so every byte is paid for first.

use std::fmt::Display;

use crate::Refusal;

/// Twice the largest environment that Linux takes.
const ALLOWANCE_MIB: usize = 4;

/// In bytes. Time and memory follow it, since no step does more than a fixed amount of work for a byte.
#[derive(Clone, Debug, Default)]
pub struct Budget {
    left: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverBudget;

impl Budget {
    pub fn for_text_of(bytes: usize) -> Self {
        Self { left: bytes.saturating_add(ALLOWANCE_MIB << 20) }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), OverBudget> {
        self.left = self.left.checked_sub(bytes).ok_or(OverBudget)?;
        Ok(())
    }
}

impl OverBudget {
    pub fn at(self, place: impl Display) -> Refusal {
        Refusal::configuration(format!(
            "the job passes its expansion budget at {place}: it may grow by {ALLOWANCE_MIB} MiB in all. \
             Use long variables in fewer places, or set `expand: false` on them."
        ))
    }
}
