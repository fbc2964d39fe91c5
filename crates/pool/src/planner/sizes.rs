//! What a job can have in place of its own size, and what the pool takes while a size cannot be had.

use std::time::Duration;

use super::{Planner, Situation};
use crate::{Builder, Hold, WaitingJob};

const USUAL_BOOT: Duration = Duration::from_secs(45);
/// A job's size is known only once it is taken. While the usual size cannot be had and another can, this many are
/// taken on the chance, and those of the usual size risk `max_wait`.
const MOST_TAKEN_ON_CHANCE: u32 = 5;

impl Planner<'_> {
    /// The place in `idle` of the cheapest larger builder that the job should have in place of a new one.
    pub(super) fn larger_for(&self, job: &WaitingJob) -> Option<usize> {
        let Situation { builders, policy, .. } = self.given;
        if !policy.sizes.has_choice() || self.idle.is_empty() {
            return None;
        }
        // Only an order shows that a shortage is over.
        let is_short = self.present.is_stalled()
            || self.present.shortage(job.fit.size).is_some() && self.present.next(job.fit.size).is_none();
        let worthwhile = self.idle.iter().enumerate().filter_map(|(place, &index)| {
            let (builder, size) = (&builders[index], policy.size_of(builders[index].placement)?);
            let is_able = policy.sizes.covers(size, job.fit.size)
                && job.avoids != Some(index)
                && job.on_size(size).requirements(policy)(builder);
            let price = policy.sizes.all()[size].price.filter(|_| is_able)?;
            (is_short || self.is_cheaper_than_a_boot(index, price, job)).then_some((place, price))
        });
        worthwhile.min_by(|(_, one), (_, other)| one.total_cmp(other)).map(|(place, _)| place)
    }

    fn is_cheaper_than_a_boot(&self, index: usize, price: f64, job: &WaitingJob) -> bool {
        let Situation { builders, policy, now, .. } = self.given;
        let builder: &Builder<'_> = &builders[index];
        if builder.placement.is_default() && self.is_kept_for_target(index) {
            // Another would be booted in its place.
            return false;
        } else if builder.placement.is_default() && self.above_floor() == 0 {
            return true;
        }
        let work = job.fit.expected.unwrap_or((job.deadline - now).to_std().unwrap_or_default()).as_secs_f64();
        // Its idle time begins again after the job.
        let idled = builder.idle_since().map_or(0.0, |since| (now - since).as_seconds_f64().max(0.0));
        let own_price = policy.sizes.all()[job.fit.size].price.unwrap_or(0.0);
        price * (work + idled) < own_price * (work + USUAL_BOOT.as_secs_f64())
    }

    pub(super) fn shortages(&self, unserved: &[usize]) -> Vec<(usize, Hold)> {
        let is_wanted = |size: &usize| unserved.iter().any(|job| self.given.waiting[*job].fit.size == *size);
        let sizes = (0..self.given.policy.sizes.all().len()).filter(is_wanted);
        sizes.filter_map(|size| Some((size, self.present.shortage(size)?))).collect()
    }

    pub(super) fn room_in_other_sizes(&self) -> u32 {
        let usual = self.given.policy.sizes.usual_size();
        // What fails one size's boots is seldom its own.
        let is_hopeful = |size: &usize| *size != usual && self.present.fault(usual).is_none();
        let others = (0..self.given.policy.sizes.all().len()).filter(is_hopeful);
        others.flat_map(|size| self.present.dependable(size)).max().unwrap_or(0).min(MOST_TAKEN_ON_CHANCE)
    }
}
