//! Gives each waiting job an idle builder, or one that is on its way, or a new one.

use std::{cmp::Reverse, collections::VecDeque, time::Duration};

use super::{ORDERED, Planner, Situation, shelf::Shelf};
use crate::{Placement, Retirement, Shortfall, Step, WIND_DOWN, WaitingJob};

/// Up to so many jobs or builders, looking at each is quicker than making a [`Shelf`].
const FEW: usize = 48;

impl<'a> Planner<'a> {
    /// Returns how many jobs are left with no builder on its way.
    pub(super) fn serve_waiting(&mut self) -> u32 {
        let (later, mut shelf) = (self.assign_idle(), None);
        let (mut unserved, mut can_create) = (0, true);
        for job in later {
            if self.claim_coming(job, &mut shelf) {
                continue;
            }
            can_create = can_create && self.create_for(job, &mut shelf);
            unserved += u32::from(!can_create);
        }
        self.make_way(unserved);
        unserved
    }

    /// Returns the jobs that got none.
    fn assign_idle(&mut self) -> Vec<&'a WaitingJob> {
        let Situation { builders, waiting, policy, .. } = self.given;
        let rank = |planner: &Self, slot: usize| {
            let index = planner.idle[slot];
            (planner.is_current(index), builders[index].idle_since(), slot)
        };
        let ranked = (0..self.idle.len()).map(|slot| (self.idle[slot], rank(self, slot)));
        let mut shelf = (waiting.len().min(self.idle.len()) > FEW).then(|| Shelf::new(builders, policy.reuse, ranked));
        let mut later = Vec::with_capacity(waiting.len());
        for (index, job) in waiting.iter().enumerate() {
            let best = match shelf.as_ref().filter(|_| job.avoids.is_none()) {
                Some(shelf) => self.best_for(job, shelf.contenders(job).map(|(.., slot)| slot)),
                None => self.best_for(job, 0..self.idle.len()),
            };
            let Some(slot) = best else {
                later.push(job);
                continue;
            };
            let builder = self.idle.swap_remove(slot);
            if let Some(shelf) = &mut shelf {
                shelf.set(builder, None);
                self.idle.get(slot).into_iter().for_each(|moved| shelf.set(*moved, Some(rank(self, slot))));
            }
            self.steps.push(Step::Assign { job: index, builder });
            self.busy += 1;
        }
        later
    }

    /// Outdated builders go last, to be idle when their turn comes. Tainted ones go first, which leaves the clean
    /// ones to protected jobs.
    fn best_for(&self, job: &WaitingJob, slots: impl Iterator<Item = usize>) -> Option<usize> {
        let mut best = None;
        for slot in slots {
            let (index, builder) = (self.idle[slot], &self.given.builders[self.idle[slot]]);
            let kind = (self.is_current(index), builder.tainted, builder.last_project == Some(job.project));
            let merit = Some((kind, builder.idle_since(), slot));
            if merit > best && job.avoids != Some(index) && builder.may_serve(job, self.given.policy.reuse) {
                best = merit;
            }
        }
        best.map(|(.., slot)| slot)
    }

    /// Takes the first that may serve the job.
    fn claim_coming(&mut self, job: &WaitingJob, shelf: &mut Option<Shelf<'a, Reverse<usize>>>) -> bool {
        let Situation { builders, policy, .. } = self.given;
        if let Some(avoided) = job.avoids {
            let is_fit = |index: &usize| *index != avoided && builders[*index].may_serve(job, policy.reuse);
            let Some(first) = self.coming.iter().position(is_fit).and_then(|slot| self.coming.remove(slot)) else {
                return false;
            };
            shelf.iter_mut().for_each(|shelf| shelf.set(first, None));
            return true;
        }
        if shelf.is_none() {
            let near = self.coming.iter().take(FEW).position(|index| builders[*index].may_serve(job, policy.reuse));
            if near.is_some() || self.coming.len() <= FEW {
                return near.and_then(|slot| self.coming.remove(slot)).is_some();
            }
        }
        let ranked = self.coming.iter().map(|index| (*index, Reverse(*index)));
        let shelf = shelf.get_or_insert_with(|| Shelf::new(builders, policy.reuse, ranked));
        let Some(Reverse(first)) = shelf.contenders(job).max() else { return false };
        shelf.set(first, None);
        self.coming.remove(self.coming.partition_point(|index| *index < first));
        true
    }

    fn create_for(&mut self, job: &WaitingJob, coming: &mut Option<Shelf<'a, Reverse<usize>>>) -> bool {
        let Situation { policy, now, .. } = self.given;
        // No spare that is left may serve this job, and such spares must not pile up in a pool with no limit.
        if self.is_at_ceiling()
            && self.present.next().is_some()
            && let Some(index) = self.idle.pop().or_else(|| self.coming.pop_back())
        {
            coming.iter_mut().for_each(|shelf| shelf.set(index, None));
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
            match queues.iter_mut().find(|(placement, _)| placement.is(builders[*index].placement)) {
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
