//! Gives each waiting job an idle builder, or one that is on its way, or a new one.

use std::{collections::VecDeque, time::Duration};

use super::{ORDERED, Planner, Situation};
use crate::{Placement, Retirement, Shortfall, Step, WIND_DOWN, WaitingJob};

impl<'a> Planner<'a> {
    /// Returns how many jobs are left with no builder on its way.
    pub(super) fn serve_waiting(&mut self) -> u32 {
        let later = self.assign_idle();
        let (mut unserved, mut can_create) = (0, true);
        for job in later {
            if self.claim_coming(job) {
                continue;
            }
            can_create = can_create && self.create_for(job);
            unserved += u32::from(!can_create);
        }
        self.make_way(unserved);
        unserved
    }

    /// Returns the jobs that got none.
    fn assign_idle(&mut self) -> Vec<&'a WaitingJob> {
        let mut later = Vec::new();
        for (index, job) in self.given.waiting.iter().enumerate() {
            let Some(slot) = self.best_for(job) else {
                later.push(job);
                continue;
            };
            let builder = self.idle.swap_remove(slot);
            self.steps.push(Step::Assign { job: index, builder });
            self.busy += 1;
        }
        later
    }

    /// Outdated builders go last, to be idle when their turn comes. Tainted ones go first, which leaves the clean
    /// ones to protected jobs.
    fn best_for(&self, job: &WaitingJob) -> Option<usize> {
        let (may_serve, mut best) = (job.requirements(self.given.policy.reuse), None);
        for (slot, &index) in self.idle.iter().enumerate() {
            let builder = &self.given.builders[index];
            let kind = (self.is_current(index), builder.tainted, builder.last_project == Some(job.project));
            let merit = Some((kind, builder.idle_since(), slot));
            if merit > best && job.avoids != Some(index) && may_serve(builder) {
                best = merit;
            }
        }
        best.map(|(.., slot)| slot)
    }

    /// Takes the first that may serve the job.
    fn claim_coming(&mut self, job: &WaitingJob) -> bool {
        let Situation { builders, policy, .. } = self.given;
        let may_serve = job.requirements(policy.reuse);
        let is_fit = |index: &usize| job.avoids != Some(*index) && may_serve(&builders[*index]);
        self.coming.iter().position(is_fit).and_then(|slot| self.coming.remove(slot)).is_some()
    }

    fn create_for(&mut self, job: &WaitingJob) -> bool {
        let Situation { policy, now, .. } = self.given;
        // No spare that is left may serve this job, and such spares must not pile up in a pool with no limit.
        if self.is_at_ceiling()
            && self.present.next().is_some()
            && let Some(index) = self.idle.pop().or_else(|| self.coming.pop_back())
        {
            self.delete(index, Retirement::MakesWayForJob);
        }
        let needed = Duration::from_secs((job.deadline + WIND_DOWN - now).num_seconds().max(0) as u64 + 1);
        self.create(policy.max_age.max(needed), Shortfall::JobWaiting)
    }

    /// For each job that can have no VM now, deletes an idle builder if, and only if, that lets another be made.
    fn make_way(&mut self, jobs: u32) {
        let builders = self.given.builders;
        if jobs == 0 {
            return;
        }
        // What a delete frees depends on the builder's placement alone.
        let mut queues: Vec<(&Placement, VecDeque<usize>)> = Vec::new();
        for (slot, index) in self.idle.iter().enumerate() {
            match queues.iter_mut().find(|(placement, _)| *placement == builders[*index].placement) {
                Some((_, slots)) => slots.push_back(slot),
                None => queues.push((builders[*index].placement, [slot].into())),
            }
        }
        let mut is_deleted = vec![false; self.idle.len()];
        for _ in 0..jobs {
            if self.eventual.next().is_none() {
                queues.retain(|(_, slots)| !slots.is_empty());
                queues.sort_unstable_by_key(|(_, slots)| slots[0]);
                let frees_a_place = |slot: usize| self.eventual.without(&builders[self.idle[slot]]).next().is_some();
                let queue = queues.iter_mut().find(|(_, slots)| frees_a_place(slots[0]));
                let Some(slot) = queue.and_then(|(_, slots)| slots.pop_front()) else { break };
                is_deleted[slot] = true;
                self.delete(self.idle[slot], Retirement::MakesWayForJob);
            }
            if let Some(placement) = self.eventual.next() {
                self.eventual.add(placement, ORDERED);
            }
        }
        let mut is_deleted = is_deleted.into_iter();
        self.idle.retain(|_| is_deleted.next() == Some(false));
    }
}
