//! Faults lined up for calls yet to come, and a count of the calls made.

use std::collections::BTreeMap;

pub(crate) struct Faults<Call, Fault> {
    lined_up: Vec<(Call, Fault, usize)>,
    calls: BTreeMap<Call, usize>,
}

impl<Call, Fault> Default for Faults<Call, Fault> {
    fn default() -> Self {
        Self { lined_up: Vec::new(), calls: BTreeMap::new() }
    }
}

impl<Call: Copy + Ord, Fault: Clone> Faults<Call, Fault> {
    pub fn line_up(&mut self, call: Call, fault: Fault, times: usize) {
        self.lined_up.push((call, fault, times));
    }

    pub fn clear(&mut self) {
        self.lined_up.clear();
    }

    /// Counts the call, and gives the fault that it meets.
    pub fn meet(&mut self, call: Call) -> Option<Fault> {
        *self.calls.entry(call).or_default() += 1;
        let (_, fault, times) = self.lined_up.iter_mut().find(|(wanted, _, times)| *wanted == call && *times > 0)?;
        *times -= 1;
        Some(fault.clone())
    }

    pub fn calls(&self, call: Call) -> usize {
        self.calls.get(&call).copied().unwrap_or(0)
    }
}
