//! Faults lined up for calls yet to come, and a count of the calls made.

use std::collections::BTreeMap;

pub(crate) struct Faults<Call, GitLabFault> {
    lined_up: Vec<(Call, GitLabFault, usize)>,
    calls: BTreeMap<Call, usize>,
}

impl<Call, GitLabFault> Default for Faults<Call, GitLabFault> {
    fn default() -> Self {
        Self { lined_up: Vec::new(), calls: BTreeMap::new() }
    }
}

impl<Call: Copy + Ord, GitLabFault: Clone> Faults<Call, GitLabFault> {
    pub fn line_up(&mut self, call: Call, fault: GitLabFault, times: usize) {
        self.lined_up.push((call, fault, times));
    }

    pub fn clear(&mut self) {
        self.lined_up.clear();
    }

    /// Counts the call, and gives the fault that it meets.
    pub fn meet(&mut self, call: Call) -> Option<GitLabFault> {
        *self.calls.entry(call).or_default() += 1;
        let (_, fault, times) = self.lined_up.iter_mut().find(|(wanted, _, times)| *wanted == call && *times > 0)?;
        *times -= 1;
        Some(fault.clone())
    }

    pub fn calls(&self, call: Call) -> usize {
        self.calls.get(&call).copied().unwrap_or(0)
    }
}
