//! Gives each job its size as the manager would, and says how it fares on a machine.

use std::{collections::BTreeMap, sync::Arc};

use spotrunner_pool::{Fit, Policy};
use spotrunner_sizing::{Machine, Measures, RUNS_KEPT, Reason, Run, RunEnd, Wish, choose, job_name};

use crate::{Millis, TracedJob};

/// What one pool has learnt.
#[derive(Default)]
pub(crate) struct Learning {
    /// By project and name, the newest first.
    runs: BTreeMap<(u64, Arc<str>), Vec<Run>>,
}

/// A job's size, and how it came by it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Given {
    pub fit: Fit,
    pub is_auto: bool,
    is_raised: bool,
}

/// How an attempt goes.
pub(crate) struct Fate {
    pub duration: Millis,
    pub is_out_of_memory: bool,
}

impl TracedJob {
    /// It has the whole machine, since neighbours are not modelled. A kill is taken to come at its very end.
    pub(crate) fn fate_on(&self, machine_type: &str) -> Fate {
        let is_measured = self.millicores.or(self.memory_mib).is_some();
        let Some(machine) = is_measured.then(|| Machine::of(machine_type)).flatten().map(|it| it.share(1)) else {
            return Fate { duration: self.duration, is_out_of_memory: false };
        };
        let slowdown = (f64::from(self.millicores.unwrap_or(0)) / 1000.0 / machine.cores).max(1.0);
        let duration = (self.duration as f64 * slowdown).round() as Millis;
        Fate { duration, is_out_of_memory: self.memory_mib > Some(machine.memory_mib) }
    }

    fn key(&self) -> Option<(u64, Arc<str>)> {
        Some((self.project, job_name(self.name.as_ref()?).into()))
    }
}

impl Learning {
    pub fn give(&self, job: &TracedJob, Policy { sizes, slots, .. }: &Policy) -> Given {
        if !sizes.has_choice() {
            return Given::default();
        }
        let runs = job.key().and_then(|key| self.runs.get(&key)).map_or(&[][..], Vec::as_slice);
        let choice = choose(sizes, *slots, runs, job.protected);
        let wish = job.asked_size.as_ref().and_then(|name| sizes.wish(name)).unwrap_or(sizes.usual);
        let (size, is_auto) = if let Wish::Size(size) = wish { (size, false) } else { (choice.size, true) };
        let is_raised = is_auto && matches!(choice.reason, Reason::Raised { .. });
        // No size is ever sold out here.
        Given { fit: Fit { size, is_flexible: false, expected: choice.expected }, is_auto, is_raised }
    }

    pub fn note(&mut self, job: &TracedJob, given: Given, machine_type: &str, policy: &Policy) {
        let Some(key) = job.key().filter(|_| policy.sizes.has_choice()) else { return };
        let (fate, machine) = (job.fate_on(machine_type), Machine::of(machine_type).map(|it| it.share(1)));
        // A meter sees no more than the machine has.
        let seen = |((millicores, memory_mib), machine): ((u32, u32), Machine)| {
            let millicores = millicores.min((machine.cores * 1000.0) as u32);
            Measures::steady(fate.duration.unsigned_abs(), millicores, memory_mib.min(machine.memory_mib))
        };
        let run = Run {
            end: if fate.is_out_of_memory { RunEnd::OutOfMemory } else { RunEnd::Passed },
            protected: job.protected,
            machine_type: machine_type.into(),
            slots: policy.slots,
            was_raised: given.is_raised,
            measures: job.millicores.zip(job.memory_mib).zip(machine).map(seen),
        };
        let (runs, kind, mut alike) = (self.runs.entry(key).or_default(), (run.end, run.protected), 0);
        runs.insert(0, run);
        runs.retain(|run| {
            alike += usize::from((run.end, run.protected) == kind);
            (run.end, run.protected) != kind || alike <= RUNS_KEPT
        });
    }
}
