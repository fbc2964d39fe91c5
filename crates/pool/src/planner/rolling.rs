//! Replaces outdated builders, a few at a time. Each serves jobs until its replacement is ready.

use std::cell::LazyCell;

use chrono::{DateTime, TimeDelta, Utc};

use super::{Mode, Opening, Planner, Situation};
use crate::{Builder, Outdated, Placement, Policy, Removal, Replacement, Retirement, Shortfall, State};

/// The end of a maintenance period, when builders that would not last until the next one are replaced.
const LAST_CALL: TimeDelta = TimeDelta::hours(1);

/// Says why a builder is to be replaced now.
pub(super) fn judge(policy: &Policy, now: DateTime<Utc>) -> impl Fn(&Builder<'_>) -> Option<Outdated> {
    let is_open = policy.maintenance.as_ref().is_none_or(|maintenance| maintenance.is_open(now));
    // The latest end and the latest creation of a builder whose renewal is due at a moment.
    let bounds = move |moment: DateTime<Utc>| {
        let end = moment + policy.renewal_lead();
        (end, end - policy.max_age)
    };
    let (end, creation) = bounds(now);
    let next_chance = LazyCell::new(move || {
        let next = policy.maintenance.as_ref().filter(|_| is_open)?.next_open(now + LAST_CALL)?;
        // It is no use if a new builder would not last either, and no hurry while this period goes on.
        Some(bounds(next)).filter(|(_, creation)| next > now + LAST_CALL && now >= *creation)
    });
    move |builder| match builder.outdated {
        _ if !offers(policy, builder.placement) => Some(Outdated::Shape),
        Some(Outdated::Shape) => Some(Outdated::Shape),
        // A replacement that has begun is finished, even if the period ends meanwhile.
        Some(why) if is_open || builder.replacement.is_some() => Some(why),
        // The cloud ends a VM at `max_age`, period or not.
        _ if builder.ends_at <= end || builder.created_at <= creation => Some(Outdated::Age),
        _ if next_chance.is_some_and(|(end, creation)| builder.ends_at < end || builder.created_at < creation) => {
            Some(Outdated::Age)
        }
        _ => None,
    }
}

fn offers(policy: &Policy, placement: &Placement) -> bool {
    policy.placements.iter().any(|offered| {
        let may_stand_in = offered.spot && policy.on_demand_limit > 0;
        offered == placement
            || may_stand_in
                && (&offered.zone, &offered.machine_type, &offered.variant)
                    == (&placement.zone, &placement.machine_type, &placement.variant)
    })
}

impl<'a> Planner<'a> {
    /// Comes before jobs are served, or a pool that is never without a waiting job would never be replaced.
    pub(super) fn retire_outdated(&mut self) {
        let builders = self.given.builders;
        if self.outdated.is_empty() {
            return;
        }
        let mut idle = std::mem::take(&mut self.idle);
        idle.retain(|&index| {
            let (builder, Some(why)) = (&builders[index], self.outdated[index]) else { return true };
            let why = match builder.placement.is_default() {
                true => (builder.replacement == Some(Replacement::Ready)).then_some(Retirement::Replaced(why)),
                false => {
                    (self.has_earned_its_boot(builder) && self.can_renew(builder)).then_some(Retirement::Outdated(why))
                }
            };
            why.map(|why| self.delete(index, why)).is_none()
        });
        self.idle = idle;
        let is_in_flux = |builder: &&Builder<'_>| {
            builder.state.is_new() || matches!(builder.state, State::Deleting(Removal::Asked | Removal::Stuck))
        };
        let in_flux = builders.iter().filter(is_in_flux).count() + self.steps.len();
        if self.given.mode != Mode::Serving || in_flux >= self.at_once() || self.eventual.next(0).is_some() {
            return;
        }
        // Only for a VM that can be counted on, so that a bad shape or a stock-out does not empty the pool.
        let mut tried: Vec<&Placement> = Vec::new();
        let frees_a_place = |(index, _): &(usize, Outdated)| {
            let builder = &builders[*index];
            if tried.contains(&builder.placement) {
                return false;
            }
            tried.push(builder.placement);
            self.eventual.without(builder).dependable(0).is_ok()
        };
        if let Some((index, why)) = self.unreplaced().into_iter().find(frees_a_place) {
            self.idle.retain(|other| *other != index);
            self.delete(index, Retirement::MakesWayForReplacement(why));
        }
    }

    /// A shared builder may never be between jobs, so a few at a time get no more. Not while new VMs are in doubt.
    pub(super) fn close_outdated(&mut self) {
        if self.outdated.is_empty() || self.given.mode != Mode::Serving {
            return;
        }
        let is_outdated = |opening: &Opening<'_>| opening.index.is_some_and(|index| !self.is_current(index));
        let mut unreplaced: Vec<_> = self.openings.iter().filter(|it| is_outdated(it)).collect();
        let is_replaced = |opening: &mut &Opening<'_>| opening.builder.replacement == Some(Replacement::Ready);
        let mut closed: Vec<_> = unreplaced.extract_if(.., is_replaced).map(|opening| opening.index).collect();
        unreplaced.retain(|opening| opening.builder.replacement.is_none());
        unreplaced.sort_by_key(|opening| opening.builder.ends_at);
        closed
            .extend(unreplaced.iter().filter(|it| self.can_renew(&it.builder)).take(self.at_once()).map(|it| it.index));
        self.openings.retain(|opening| !closed.contains(&opening.index));
        self.closed = closed.into_iter().flatten().filter_map(|index| Some((index, self.outdated[index]?))).collect();
    }

    fn can_renew(&self, builder: &Builder<'a>) -> bool {
        let size = self.given.policy.size_of(builder.placement).unwrap_or(0);
        !self.eventual.without(builder).dependable(size).is_err_and(|hold| hold.is_fault())
    }

    pub(super) fn add_replacements(&mut self) {
        let Situation { builders, policy, concurrent, .. } = self.given;
        if self.outdated.is_empty() {
            return;
        }
        let under_way = builders.iter().filter(|builder| builder.replacement == Some(Replacement::UnderWay)).count();
        let mut allowed = self.at_once().saturating_sub(under_way);
        let is_current = |index: &&usize| self.is_current(**index) && builders[**index].placement.is_default();
        let current = self.idle.iter().chain(&self.coming).filter(is_current).count() as u32;
        let wanted = self.spares_wanted();
        for (builder, why) in self.unreplaced() {
            // Under a long `IdleTime`, a spare that nothing needs would otherwise be renewed for ever.
            if why == Outdated::Age && builders[builder].uses == 0 && current + self.spares_ordered >= wanted {
                continue;
            }
            let has_room = self.in_service < policy.most_vms(concurrent).saturating_add(Policy::MOST_REPLACED_AT_ONCE);
            if allowed == 0 || !has_room || !self.order_spare(0, Shortfall::Replaces { builder, why }) {
                break;
            }
            allowed -= 1;
        }
    }

    /// Outdated builders that were between jobs as this plan began and have no replacement, the soonest to end first.
    fn unreplaced(&self) -> Vec<(usize, Outdated)> {
        let builders = self.given.builders;
        let outdated = self.outdated.iter().enumerate().filter_map(|(index, why)| Some((index, (*why)?)));
        let mut found: Vec<_> = outdated
            .filter(|(index, _)| builders[*index].idle_since().is_some() && builders[*index].replacement.is_none())
            .filter(|(index, _)| builders[*index].placement.is_default())
            .collect();
        found.sort_by_cached_key(|(index, _)| builders[*index].ends_at);
        found
    }

    /// A fifth of the pool.
    pub(super) fn at_once(&self) -> usize {
        (self.in_service / 5).clamp(1, Policy::MOST_REPLACED_AT_ONCE) as usize
    }
}
