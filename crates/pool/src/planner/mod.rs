//! Decides the pool: which job goes where, and which builders come and go.

mod rolling;
mod serving;

use std::{cmp::Reverse, collections::VecDeque, time::Duration};

use chrono::{DateTime, TimeDelta, Utc};

use crate::{
    Builder, Idle, Outdated, Placement, Plan, Policy, Removal, Retirement, Shortfall, State, Step, Supply, WaitingJob,
    capacity::Capacity,
};

/// How long a standard VM keeps a place that Spot might fill, so that a stock-out causes no churn.
const ON_DEMAND_TENURE: TimeDelta = TimeDelta::hours(1);
const ORDERED: State = State::Ordered { stalled: false };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Serving,
    /// Serves the jobs already taken and makes no spares.
    Finishing,
    /// As `Finishing`, and deletes the spares too.
    Emptying,
}

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub policy: &'a Policy,
    pub supply: &'a Supply,
    pub builders: &'a [Builder<'a>],
    /// Oldest first.
    pub waiting: &'a [WaitingJob],
    /// The most jobs that the manager runs at once.
    pub concurrent: u32,
    pub mode: Mode,
    pub now: DateTime<Utc>,
}

pub fn plan(situation: Situation<'_>) -> Plan {
    let Situation { policy, .. } = situation;
    let spot = policy.placements.iter().filter(|placement| placement.spot && policy.on_demand_limit > 0);
    let on_demand: Vec<_> = spot.map(|placement| Placement { spot: false, ..placement.clone() }).collect();
    let mut planner = Planner::new(situation, &on_demand);
    planner.inspect();
    planner.retire_outdated();
    let unserved = planner.serve_waiting();
    planner.trim_spares();
    if situation.mode == Mode::Serving && unserved == 0 {
        planner.add_replacements();
        planner.add_spares();
    }
    planner.finish(unserved)
}

struct Planner<'a> {
    given: Situation<'a>,
    is_spot_pool: bool,
    scheduled: Idle,
    present: Capacity<'a>,
    /// The count once the deletes under way are done, and the jobs that wait for those have their VMs.
    eventual: Capacity<'a>,
    /// Builders, by index, that no step or waiting job has claimed yet.
    idle: Vec<usize>,
    /// In ascending order.
    coming: VecDeque<usize>,
    /// For each builder without a job, why it is to be replaced now. Empty if none is.
    outdated: Vec<Option<Outdated>>,
    spares_ordered: u32,
    busy: u32,
    /// Builders that have a job, or could get one.
    in_service: u32,
    steps: Vec<Step>,
}

impl<'a> Planner<'a> {
    fn new(given: Situation<'a>, on_demand: &'a [Placement]) -> Self {
        let Situation { policy, supply, builders, now, .. } = given;
        let mut eventual = Capacity::new(policy, on_demand, supply, now);
        let (mut idle, mut leaving) = (Vec::with_capacity(builders.len()), Vec::new());
        let (mut busy, mut in_service) = (0, 0);
        for (index, builder) in builders.iter().enumerate() {
            match builder.state {
                State::Deleting(Removal::Asked | Removal::Accepted) => leaving.push(builder),
                state => eventual.add(builder.placement, state),
            }
            match builder.state {
                State::Busy => busy += 1,
                State::Deleting(_) => {}
                _ => idle.push(index),
            }
            in_service += u32::from(builder.state.is_in_service());
        }
        let mut present = eventual.clone();
        leaving.into_iter().for_each(|builder| present.add(builder.placement, builder.state));
        Self {
            given,
            is_spot_pool: policy.placements.iter().any(|placement| placement.spot),
            scheduled: policy.schedule.at(now),
            present,
            eventual,
            idle,
            coming: VecDeque::new(),
            outdated: Vec::new(),
            spares_ordered: 0,
            busy,
            in_service,
            steps: Vec::new(),
        }
    }

    /// Sorts the builders without a job, which all begin in `idle`, into the unfit, the coming and the idle.
    fn inspect(&mut self) {
        let Situation { policy, builders, now, .. } = self.given;
        if self.idle.is_empty() {
            return;
        }
        let (judge, must_last_until) = (rolling::judge(policy, now), now + policy.useful_life());
        let mut idle = std::mem::take(&mut self.idle);
        idle.retain(|&index| {
            let builder = &builders[index];
            if let Some(why) = self.unfitness(builder, must_last_until) {
                self.delete(index, why);
                return false;
            }
            if let Some(why) = judge(builder) {
                self.outdated.resize(builders.len(), None);
                self.outdated[index] = Some(why);
            }
            if builder.is_coming() {
                self.coming.push_back(index);
            }
            builder.idle_since().is_some()
        });
        self.idle = idle;
    }

    fn unfitness(&self, builder: &Builder<'_>, must_last_until: DateTime<Utc>) -> Option<Retirement> {
        let Situation { policy, now, .. } = self.given;
        let is_idle = builder.idle_since().is_some();
        let stands_in_for_spot = policy.on_demand_limit > 0 && is_idle && self.is_spot_pool && !builder.placement.spot;
        if let Some(cause) = builder.unfit {
            Some(Retirement::Unfit(cause.into()))
        } else if let Some(builds) = policy.max_builds.filter(|builds| builder.uses >= *builds) {
            Some(Retirement::MaxBuilds(builds))
        } else if builder.ends_at < must_last_until {
            Some(Retirement::NearItsEnd)
        } else if is_idle && self.eventual.is_over_limit() {
            Some(Retirement::OverLimit)
        } else if stands_in_for_spot && self.present.spot_is_back() && self.has_earned_its_boot(builder) {
            Some(Retirement::SpotIsBack)
        } else if stands_in_for_spot
            && now - builder.created_at >= ON_DEMAND_TENURE
            && (self.is_at_ceiling() || self.eventual.is_held_by_limit())
            && self.present.spot_is_worth_a_try()
        {
            Some(Retirement::MakesWayForSpot)
        } else {
            None
        }
    }

    /// A builder that was booted for a waiting job runs that job first.
    fn has_earned_its_boot(&self, builder: &Builder<'_>) -> bool {
        builder.uses > 0 || self.given.waiting.is_empty()
    }

    fn trim_spares(&mut self) {
        let Situation { builders, mode, now, .. } = self.given;
        if mode == Mode::Emptying {
            for index in std::mem::take(&mut self.idle).into_iter().chain(std::mem::take(&mut self.coming)) {
                self.delete(index, Retirement::Emptying);
            }
            return;
        }
        let (target, idle_time) = (self.scheduled.target(self.busy), self.scheduled.time);
        let surplus = self.idle.len().saturating_sub(self.spares_wanted() as usize);
        if surplus == 0 {
            return;
        }
        // With no idle time, even a builder from before the clock was set back has had it.
        let cutoff = if idle_time.is_zero() { DateTime::<Utc>::MAX_UTC } else { now - idle_time };
        let has_expired = |index: &mut usize| builders[*index].idle_since().is_some_and(|since| since <= cutoff);
        let mut expired: Vec<_> = self.idle.extract_if(.., has_expired).collect();
        expired.sort_by_key(|index| Reverse(builders[*index].idle_since()));
        for index in expired.drain(expired.len().saturating_sub(surplus)..).rev() {
            self.delete(index, Retirement::Surplus { target, idle_time });
        }
        self.idle.append(&mut expired);
    }

    /// For the idle target and the floor together.
    fn spares_wanted(&self) -> u32 {
        self.scheduled.target(self.busy).max(self.given.policy.min_builders.saturating_sub(self.busy))
    }

    fn add_spares(&mut self) {
        let Situation { builders, policy, .. } = self.given;
        let target = self.scheduled.target(self.busy);
        while self.spares() < target && self.create(policy.max_age, Shortfall::BelowIdleTarget { target }) {
            self.spares_ordered += 1;
        }
        let floor = policy.min_builders;
        while self.in_service < floor && self.create(policy.max_age, Shortfall::BelowFloor { floor }) {
            self.spares_ordered += 1;
        }
        // A pool that takes no jobs for want of VMs would otherwise never learn that they are back.
        let is_starved = self.spares() == 0 && self.present.dependable().is_err();
        let stands_in = |builder: &Builder<'_>| !builder.placement.spot && !matches!(builder.state, State::Deleting(_));
        let pays_extra = self.is_spot_pool
            && !self.present.spot_is_back()
            && self.present.spot_is_worth_a_try()
            && builders.iter().any(stands_in);
        // Any builder on its way answers the same question.
        let may_probe = !self.present.is_growing() && !self.is_at_ceiling();
        if (is_starved || pays_extra) && may_probe && self.create(policy.max_age, Shortfall::Probe) {
            self.spares_ordered += 1;
        }
    }

    fn is_current(&self, builder: usize) -> bool {
        self.outdated.get(builder).is_none_or(Option::is_none)
    }

    fn is_at_ceiling(&self) -> bool {
        self.in_service >= self.given.policy.most_vms(self.given.concurrent)
    }

    fn spares(&self) -> u32 {
        (self.idle.len() + self.coming.len()) as u32 + self.spares_ordered
    }

    fn finish(self, unserved: u32) -> Plan {
        let is_sound = self.present.fault().is_none();
        let under_way = self.coming.iter().map(|index| self.given.builders[*index].placement);
        let just_ordered = self.steps.iter().filter_map(|step| match step {
            Step::Create { placement, why, .. } if *why != Shortfall::JobWaiting => Some(placement),
            _ => None,
        });
        let expected =
            under_way.chain(just_ordered).filter(|placement| is_sound && self.present.is_proven(placement)).count();
        let dependable = self.present.dependable();
        let room = ((self.idle.len() + expected) as u32).saturating_add(*dependable.as_ref().unwrap_or(&0));
        let room = if self.given.mode == Mode::Serving { room.saturating_sub(unserved) } else { 0 };
        Plan { steps: self.steps, room, hold: dependable.err() }
    }

    fn create(&mut self, life: Duration, why: Shortfall) -> bool {
        let Some(placement) = self.present.next() else { return false };
        self.in_service += 1;
        self.present.add(placement, ORDERED);
        self.eventual.add(placement, ORDERED);
        self.steps.push(Step::Create { placement: placement.clone(), life, why });
        true
    }

    fn delete(&mut self, builder: usize, why: Retirement) {
        self.in_service -= u32::from(self.given.builders[builder].state.is_in_service());
        self.eventual.remove(&self.given.builders[builder]);
        self.outdated.get_mut(builder).into_iter().for_each(|outdated| *outdated = None);
        self.steps.push(Step::Delete { builder, why });
    }
}
