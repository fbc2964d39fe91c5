//! Replaces outdated builders, a few at a time. Each serves jobs until its replacement is ready.

use std::cell::LazyCell;

use chrono::{DateTime, TimeDelta, Utc};

use super::{Mode, Planner, Situation};
use crate::pool::{Builder, Outdated, Placement, Policy, Removal, Replacement, Retirement, Shortfall, State, Step};

/// The end of a maintenance period, when builders that would not last until the next one are replaced.
const LAST_CALL: TimeDelta = TimeDelta::hours(1);

/// For each builder, why it is to be replaced now.
pub(super) fn outdated(Situation { policy, builders, now, .. }: Situation<'_>) -> Vec<Option<Outdated>> {
    let is_open = policy.maintenance.as_ref().is_none_or(|maintenance| maintenance.is_open(now));
    let renewal = |ends_at: DateTime<Utc>| ends_at - policy.renewal_lead();
    let next_chance = LazyCell::new(|| {
        let next = policy.maintenance.as_ref().filter(|_| is_open)?.next_open(now + LAST_CALL)?;
        // It is no use if a new builder would not last either, and no hurry while this period goes on.
        (next > now + LAST_CALL && renewal(now + policy.max_age) >= next).then_some(next)
    });
    let judge = |builder: &Builder<'_>| {
        let due = renewal(builder.ends_at.min(builder.created_at + policy.max_age));
        match builder.outdated {
            _ if !offers(policy, builder.placement) => Some(Outdated::Shape),
            Some(Outdated::Shape) => Some(Outdated::Shape),
            // A replacement that has begun is finished, even if the period ends meanwhile.
            Some(why) if is_open || builder.replacement.is_some() => Some(why),
            // The cloud ends a VM at `max_age`, period or not.
            _ if due <= now || next_chance.is_some_and(|next| due < next) => Some(Outdated::Age),
            _ => None,
        }
    };
    builders.iter().map(judge).collect()
}

fn offers(policy: &Policy, placement: &Placement) -> bool {
    policy.placements.iter().any(|offered| {
        let may_stand_in = offered.spot && policy.on_demand_limit > 0;
        (&offered.zone, &offered.machine_type, &offered.variant)
            == (&placement.zone, &placement.machine_type, &placement.variant)
            && (offered.spot == placement.spot || may_stand_in)
    })
}

impl Planner<'_> {
    /// Comes before jobs are served, or a pool that is never without a waiting job would never be replaced.
    pub(super) fn retire_outdated(&mut self) {
        let builders = self.given.builders;
        for index in self.idle.clone() {
            if let (Some(why), Some(Replacement::Ready)) = (self.outdated[index], builders[index].replacement) {
                self.idle.retain(|other| *other != index);
                self.delete(index, Retirement::Replaced(why));
            }
        }
        let is_in_flux = |builder: &&Builder<'_>| {
            builder.state.is_new() || matches!(builder.state, State::Deleting(Removal::Asked | Removal::Stuck))
        };
        let in_flux = builders.iter().filter(is_in_flux).count() + self.steps.len();
        if self.given.mode != Mode::Serving || in_flux >= self.at_once() || self.eventual.next().is_ok() {
            return;
        }
        // Only for a VM that can be counted on, so that a bad shape or a stock-out does not empty the pool.
        let frees_a_place = |(index, _): &(usize, Outdated)| {
            let mut without = self.eventual.clone();
            without.remove(&builders[*index]);
            self.idle.contains(index) && without.dependable().is_ok()
        };
        if let Some((index, why)) = self.unreplaced().into_iter().find(frees_a_place) {
            self.idle.retain(|other| *other != index);
            self.delete(index, Retirement::MakesWayForReplacement(why));
        }
    }

    pub(super) fn add_replacements(&mut self) {
        let Situation { builders, policy, concurrent, now, .. } = self.given;
        let under_way = builders.iter().filter(|builder| builder.replacement == Some(Replacement::UnderWay)).count();
        let mut allowed = self.at_once().saturating_sub(under_way);
        let wanted = policy.schedule.at(now).target(self.busy).max(policy.min_builders.saturating_sub(self.busy));
        for (builder, why) in self.unreplaced() {
            let is_current = |index: &&usize| self.outdated[**index].is_none();
            let current = self.idle.iter().chain(&self.coming).filter(is_current).count() as u32 + self.spares_ordered;
            // Under a long `IdleTime`, a spare that nothing needs would otherwise be renewed for ever.
            if why == Outdated::Age && builders[builder].uses == 0 && current >= wanted {
                continue;
            }
            let has_room = self.in_service < policy.most_vms(concurrent).saturating_add(Policy::MOST_REPLACED_AT_ONCE);
            if allowed == 0 || !has_room || !self.create(policy.max_age, Shortfall::Replaces { builder, why }) {
                break;
            }
            allowed -= 1;
            self.spares_ordered += 1;
        }
    }

    /// Outdated builders that were between jobs as this plan began and have no replacement, the soonest to end first.
    fn unreplaced(&self) -> Vec<(usize, Outdated)> {
        let builders = self.given.builders;
        let is_deleted =
            |index| self.steps.iter().any(|step| matches!(step, Step::Delete { builder, .. } if *builder == index));
        let outdated = self.outdated.iter().enumerate().filter_map(|(index, why)| Some((index, (*why)?)));
        let mut found: Vec<_> = outdated
            .filter(|(index, _)| builders[*index].idle_since().is_some() && builders[*index].replacement.is_none())
            .filter(|(index, _)| !is_deleted(*index))
            .collect();
        found.sort_by_key(|(index, _)| builders[*index].ends_at);
        found
    }

    /// A fifth of the pool.
    fn at_once(&self) -> usize {
        (self.in_service / 5).clamp(1, Policy::MOST_REPLACED_AT_ONCE) as usize
    }
}
