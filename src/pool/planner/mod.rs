//! Decides the pool: which job goes where, and which builders come and go.

mod rolling;

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};

use super::{
    Builder, Hold, Outdated, Placement, Plan, Policy, Removal, Retirement, Shortfall, State, Step, Supply, WIND_DOWN,
    WaitingJob, capacity::Capacity,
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
    let spot = situation.policy.placements.iter().filter(|placement| placement.spot);
    let on_demand: Vec<_> = spot.map(|placement| Placement { spot: false, ..placement.clone() }).collect();
    let mut planner = Planner::new(situation, &on_demand);
    planner.retire_unfit();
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
    present: Capacity<'a>,
    /// The count once the deletes under way are done, and the jobs that wait for those have their VMs.
    eventual: Capacity<'a>,
    /// Builders, by index, that no step or waiting job has claimed yet.
    idle: Vec<usize>,
    coming: Vec<usize>,
    /// For each builder, why it is to be replaced now.
    outdated: Vec<Option<Outdated>>,
    spares_ordered: u32,
    busy: u32,
    /// Builders that have a job, or could get one.
    in_service: u32,
    steps: Vec<Step>,
}

impl<'a> Planner<'a> {
    fn new(given: Situation<'a>, on_demand: &'a [Placement]) -> Self {
        let mut present = Capacity::new(given.policy, on_demand, given.supply, given.now);
        let mut eventual = present.clone();
        for builder in given.builders {
            present.add(builder.placement, builder.state);
            if !matches!(builder.state, State::Deleting(Removal::Asked | Removal::Accepted)) {
                eventual.add(builder.placement, builder.state);
            }
        }
        let busy = given.builders.iter().filter(|builder| builder.state == State::Busy).count() as u32;
        let in_service = given.builders.iter().filter(|builder| builder.state.is_in_service()).count() as u32;
        let (idle, coming, steps) = Default::default();
        let is_spot_pool = !on_demand.is_empty();
        let outdated = rolling::outdated(given);
        Self {
            given,
            is_spot_pool,
            present,
            eventual,
            idle,
            coming,
            outdated,
            spares_ordered: 0,
            busy,
            in_service,
            steps,
        }
    }

    fn retire_unfit(&mut self) {
        for (index, builder) in self.given.builders.iter().enumerate() {
            if matches!(builder.state, State::Busy | State::Deleting(_)) {
                continue;
            }
            match self.unfitness(builder) {
                Some(why) => self.delete(index, why),
                None if builder.is_coming() => self.coming.push(index),
                None if builder.idle_since().is_some() => self.idle.push(index),
                None => {}
            }
        }
    }

    fn unfitness(&self, builder: &Builder<'_>) -> Option<Retirement> {
        let Situation { policy, now, .. } = self.given;
        let is_idle = builder.idle_since().is_some();
        let stands_in_for_spot = is_idle && self.is_spot_pool && !builder.placement.spot && policy.on_demand_limit > 0;
        if let Some(cause) = builder.unfit {
            Some(Retirement::Unfit(cause.into()))
        } else if let Some(builds) = policy.max_builds.filter(|builds| builder.uses >= *builds) {
            Some(Retirement::MaxBuilds(builds))
        } else if builder.ends_at - now < policy.useful_life() {
            Some(Retirement::NearItsEnd)
        } else if is_idle && self.eventual.is_over_limit() {
            Some(Retirement::OverLimit)
        } else if stands_in_for_spot && self.present.spot_is_back() && self.has_earned_its_boot(builder) {
            Some(Retirement::SpotIsBack)
        } else if stands_in_for_spot
            && now - builder.created_at >= ON_DEMAND_TENURE
            && (self.is_at_ceiling() || matches!(self.eventual.next(), Err(Hold::Limit(_))))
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

    /// Returns how many jobs are left with no builder on its way.
    fn serve_waiting(&mut self) -> u32 {
        let Situation { builders, waiting, policy, .. } = self.given;
        let mut later = Vec::new();
        for (index, job) in waiting.iter().enumerate() {
            // Outdated builders go last, to be idle when their turn comes. Tainted ones go first,
            // which leaves the clean ones to protected jobs.
            let merit = |index: usize| {
                let (builder, is_current) = (&builders[index], self.outdated[index].is_none());
                (is_current, builder.tainted, builder.last_project == Some(job.project), builder.idle_since())
            };
            let best = (0..self.idle.len())
                .filter(|slot| builders[self.idle[*slot]].may_serve(job, policy.reuse))
                .max_by_key(|slot| merit(self.idle[*slot]));
            match best {
                Some(slot) => {
                    self.steps.push(Step::Assign { job: index, builder: self.idle.swap_remove(slot) });
                    self.busy += 1;
                }
                None => later.push(job),
            }
        }
        later.into_iter().filter(|job| !self.provide_for(job)).count() as u32
    }

    fn provide_for(&mut self, job: &WaitingJob) -> bool {
        let Situation { builders, policy, now, .. } = self.given;
        if let Some(slot) = self.coming.iter().position(|index| builders[*index].may_serve(job, policy.reuse)) {
            self.coming.remove(slot);
            return true;
        }
        // No spare that is left may serve this job, and such spares must not pile up in a pool with no limit.
        if self.is_at_ceiling()
            && self.present.next().is_ok()
            && let Some(index) = self.idle.pop().or_else(|| self.coming.pop())
        {
            self.delete(index, Retirement::MakesWayForJob);
        }
        let needed = Duration::from_secs((job.deadline + WIND_DOWN - now).num_seconds().max(0) as u64 + 1);
        if self.create(policy.max_age.max(needed), Shortfall::JobWaiting) {
            return true;
        }
        if self.eventual.next().is_err() {
            self.make_way();
        }
        if let Ok(placement) = self.eventual.next() {
            self.eventual.add(placement, ORDERED);
        }
        false
    }

    /// Deletes an idle builder if, and only if, that lets another be made.
    fn make_way(&mut self) {
        let frees_a_place = |index: &usize| {
            let mut without = self.eventual.clone();
            without.remove(&self.given.builders[*index]);
            without.next().is_ok()
        };
        if let Some(slot) = self.idle.iter().position(frees_a_place) {
            let index = self.idle.remove(slot);
            self.delete(index, Retirement::MakesWayForJob);
        }
    }

    fn trim_spares(&mut self) {
        let Situation { builders, policy, mode, now, .. } = self.given;
        if mode == Mode::Emptying {
            for index in [std::mem::take(&mut self.idle), std::mem::take(&mut self.coming)].concat() {
                self.delete(index, Retirement::Emptying);
            }
            return;
        }
        let idle = policy.schedule.at(now);
        let target = idle.target(self.busy);
        let has_expired = |index: usize| {
            builders[index].idle_since().is_some_and(|since| (now - since).to_std().unwrap_or_default() >= idle.time)
        };
        self.idle.sort_by_key(|index| std::cmp::Reverse(builders[*index].idle_since()));
        while self.idle.len() > target as usize
            && self.busy + self.idle.len() as u32 > policy.min_builders
            && let Some(index) = self.idle.pop_if(|index| has_expired(*index))
        {
            self.delete(index, Retirement::Surplus { target, idle_time: idle.time });
        }
    }

    fn add_spares(&mut self) {
        let Situation { builders, policy, now, .. } = self.given;
        let target = policy.schedule.at(now).target(self.busy);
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
            && builders.iter().any(stands_in)
            && !self.present.spot_is_back()
            && self.present.spot_is_worth_a_try();
        // Any builder on its way answers the same question.
        let may_probe = !self.present.is_growing() && !self.is_at_ceiling();
        if (is_starved || pays_extra) && may_probe && self.create(policy.max_age, Shortfall::Probe) {
            self.spares_ordered += 1;
        }
    }

    fn is_at_ceiling(&self) -> bool {
        self.in_service >= self.given.policy.most_vms(self.given.concurrent)
    }

    fn spares(&self) -> u32 {
        (self.idle.len() + self.coming.len()) as u32 + self.spares_ordered
    }

    fn finish(self, unserved: u32) -> Plan {
        let is_sure = |placement: &Placement| self.present.fault().is_none() && self.present.is_proven(placement);
        let under_way = self.coming.iter().map(|index| self.given.builders[*index].placement);
        let just_ordered = self.steps.iter().filter_map(|step| match step {
            Step::Create { placement, why, .. } if *why != Shortfall::JobWaiting => Some(placement),
            _ => None,
        });
        let expected = under_way.chain(just_ordered).filter(|placement| is_sure(placement)).count();
        let dependable = self.present.dependable();
        let room = ((self.idle.len() + expected) as u32).saturating_add(*dependable.as_ref().unwrap_or(&0));
        let room = if self.given.mode == Mode::Serving { room.saturating_sub(unserved) } else { 0 };
        Plan { steps: self.steps, room, hold: dependable.err() }
    }

    fn create(&mut self, life: Duration, why: Shortfall) -> bool {
        let Ok(placement) = self.present.next() else { return false };
        self.in_service += 1;
        self.present.add(placement, ORDERED);
        self.eventual.add(placement, ORDERED);
        self.steps.push(Step::Create { placement: placement.clone(), life, why });
        true
    }

    fn delete(&mut self, builder: usize, why: Retirement) {
        self.in_service -= u32::from(self.given.builders[builder].state.is_in_service());
        self.eventual.remove(&self.given.builders[builder]);
        self.steps.push(Step::Delete { builder, why });
    }
}
