//! GitLab's queue: each runner is handed the oldest job that it may run.

use std::collections::VecDeque;

/// Jobs are named by their index in the trace, so the lowest is the oldest.
pub(crate) struct Queue {
    for_any: VecDeque<usize>,
    for_pool: Vec<VecDeque<usize>>,
    length: usize,
}

impl Queue {
    pub fn new(pools: usize) -> Self {
        Self { for_any: VecDeque::new(), for_pool: vec![VecDeque::new(); pools], length: 0 }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn push(&mut self, job: usize, pool: Option<usize>) {
        let line = pool.map_or(&mut self.for_any, |pool| &mut self.for_pool[pool]);
        line.insert(line.partition_point(|other| *other < job), job);
        self.length += 1;
    }

    /// How many only this pool may take, and how many any.
    pub fn lengths_for(&self, pool: usize) -> (usize, usize) {
        (self.for_pool[pool].len(), self.for_any.len())
    }

    pub fn has_job_for(&self, pool: usize) -> bool {
        !(self.for_any.is_empty() && self.for_pool[pool].is_empty())
    }

    pub fn pop(&mut self, pool: usize) -> Option<usize> {
        let lines = [&mut self.for_any, &mut self.for_pool[pool]];
        let job = lines.into_iter().filter(|line| !line.is_empty()).min_by_key(|line| line[0])?.pop_front();
        self.length -= 1;
        job
    }
}
