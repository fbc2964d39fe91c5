//! Keeps the builders that no job needs yet: the idle target, the floor, and a probe after a refusal.

use std::cmp::Reverse;

use chrono::{DateTime, Utc};

use super::{Mode, Planner, Situation};
use crate::{Builder, IdleTarget, Retirement, Shortfall, State};

impl Planner<'_> {
    pub(super) fn trim_spares(&mut self) {
        let Situation { builders, mode, now, .. } = self.given;
        if mode == Mode::Emptying {
            for index in std::mem::take(&mut self.idle).into_iter().chain(std::mem::take(&mut self.coming)) {
                self.delete(index, Retirement::Emptying);
            }
            return;
        }
        let (target, idle_time) = (self.target(), self.scheduled.time);
        // With no idle time, even a builder from before the clock was set back has had it.
        let cutoff = if idle_time.is_zero() { DateTime::<Utc>::MAX_UTC } else { now - idle_time };
        let has_expired = |index: &mut usize| builders[*index].idle_since().is_some_and(|since| since <= cutoff);
        let is_unused = |index: &mut usize| !builders[*index].placement.is_default() && has_expired(index);
        for index in Vec::from_iter(self.idle.extract_if(.., is_unused)) {
            self.delete(index, Retirement::Unused(idle_time));
        }
        let mut above_floor = self.above_floor();
        let mut surplus = (self.worth_of(&self.idle) + self.worth_of_openings()).saturating_sub(target);
        if surplus == 0 || above_floor == 0 {
            return;
        }
        let mut expired: Vec<_> = self.idle.extract_if(.., has_expired).collect();
        expired.sort_by_key(|index| Reverse(builders[*index].idle_since()));
        while let Some(index) = expired.pop_if(|index| above_floor > 0 && self.worth_of(&[*index]) <= surplus) {
            (above_floor, surplus) = (above_floor - 1, surplus - self.worth_of(&[index]));
            self.delete(index, Retirement::Surplus { target: self.with_unit(target), idle_time });
        }
        self.idle.append(&mut expired);
    }

    pub(super) fn add_spares(&mut self) {
        let Situation { builders, policy, .. } = self.given;
        let target = self.target();
        let wanted = policy.spares_for(target.saturating_sub(self.worth_at_hand()));
        // Scattered free slots, and idle builders of other sizes, must not take the pool past the most that `check` states.
        while self.spares_ordered < wanted
            && !((policy.idle_counts_slots || policy.sizes.has_choice()) && self.is_at_ceiling())
            && self.order_spare(0, Shortfall::BelowIdleTarget { target: self.with_unit(target) })
        {}
        let floor = policy.min_builders;
        while self.in_service < floor && self.order_spare(0, Shortfall::BelowFloor { floor }) {}
        // A pool that takes no jobs for want of VMs would otherwise never learn that they are back.
        let has_spares = !self.idle.is_empty() || !self.coming.is_empty() || self.spares_ordered > 0;
        let usual = self.given.policy.sizes.usual_size();
        let is_starved = !has_spares && self.openings.is_empty() && self.present.dependable(usual).is_err();
        for size in 0..policy.sizes.all().len() {
            let stands_in = |it: &Builder<'_>| {
                !it.placement.spot
                    && !matches!(it.state, State::Deleting(_))
                    && policy.size_of(it.placement) == Some(size)
            };
            let pays_extra = self.is_spot_pool
                && !self.present.spot_is_back(size)
                && self.present.spot_is_worth_a_try(size)
                && builders.iter().any(stands_in);
            // Any builder on its way answers the same question.
            if (is_starved && size == usual || pays_extra) && !self.present.is_growing(size) && !self.is_at_ceiling() {
                self.order_spare(size, Shortfall::Probe);
            }
        }
    }

    /// The last place is left to a stranded job, whose next try would otherwise cost the spare.
    pub(super) fn order_spare(&mut self, size: usize, why: Shortfall) -> bool {
        let Situation { policy, concurrent, .. } = self.given;
        let is_last_place = self.stranded > 0 && self.in_service + 1 >= policy.most_vms(concurrent);
        let is_ordered = !is_last_place && self.create(size, policy.max_age, why).is_some();
        self.spares_ordered += u32::from(is_ordered);
        is_ordered
    }

    /// Whether the idle target would be missed without this spare.
    pub(super) fn is_kept_for_target(&self, spare: usize) -> bool {
        self.worth_at_hand() - self.worth_of(&[spare]) < self.target()
    }

    /// How many idle `default` builders `min_builders` can do without.
    pub(super) fn above_floor(&self) -> usize {
        let idle = self.idle.iter().filter(|index| self.given.builders[**index].placement.is_default());
        idle.count().saturating_sub(self.floor() as usize)
    }

    /// In builders, for the idle target and the floor together.
    pub(super) fn spares_wanted(&self) -> u32 {
        self.idle_target().max(self.floor())
    }

    pub(super) fn idle_target(&self) -> u32 {
        self.given.policy.spares_for(self.target().saturating_sub(self.worth_of_openings()))
    }

    /// In builders or in slots, as is each worth below.
    fn target(&self) -> u32 {
        self.scheduled.target(if self.given.policy.idle_counts_slots { self.running } else { self.busy })
    }

    fn with_unit(&self, target: u32) -> IdleTarget {
        if self.given.policy.idle_counts_slots { IdleTarget::Slots(target) } else { IdleTarget::Builders(target) }
    }

    fn floor(&self) -> u32 {
        self.given.policy.min_builders.saturating_sub(self.busy)
    }

    fn worth_at_hand(&self) -> u32 {
        self.worth_of(self.idle.iter().chain(&self.coming)) + self.worth_of_openings()
    }

    /// Other sizes than `default` have none.
    fn worth_of<'i>(&self, spares: impl IntoIterator<Item = &'i usize>) -> u32 {
        let Situation { builders, policy, .. } = self.given;
        let worth = |index: &usize| if policy.idle_counts_slots { builders[*index].vacancies(policy) } else { 1 };
        spares.into_iter().filter(|index| builders[**index].placement.is_default()).map(worth).sum()
    }

    fn worth_of_openings(&self) -> u32 {
        let policy = self.given.policy;
        let counted = self.openings.iter().filter(|it| policy.idle_counts_slots && it.builder.placement.is_default());
        counted.map(|it| it.builder.vacancies(policy)).sum()
    }
}
