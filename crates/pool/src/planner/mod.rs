//! Decides the pool: which job goes where, and which builders come and go.

mod choosing;
mod rolling;
mod serving;
mod sharing;
mod sizes;
mod spares;

use std::{collections::VecDeque, time::Duration};

use choosing::Ranking;
use chrono::{DateTime, TimeDelta, Utc};
use sharing::Opening;

use crate::{
    Builder, Hold, Idle, Outdated, Placement, Plan, Policy, Removal, Retirement, Shortfall, State, Step, Supply,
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
    let Situation { policy, .. } = situation;
    let spot = policy.placements.iter().filter(|placement| placement.spot && policy.on_demand_limit > 0);
    let on_demand: Vec<_> = spot.map(|placement| Placement { spot: false, ..placement.clone() }).collect();
    let mut planner = Planner::new(situation, &on_demand);
    planner.inspect();
    planner.retire_outdated();
    planner.close_outdated();
    let unserved = planner.serve_waiting();
    planner.trim_spares();
    if situation.mode == Mode::Serving && unserved.len() == planner.stranded {
        planner.add_replacements();
        planner.add_spares();
    }
    planner.finish(unserved)
}

/// How long a pool goes unplanned after a plan that looked at this many builders and jobs. Changes gather meanwhile,
/// so planning takes the same share of the time in a pool of any size.
pub fn rest(looked_at: usize) -> Duration {
    const LARGE_POOL: usize = 100;
    if looked_at < LARGE_POOL { Duration::ZERO } else { Duration::from_micros(50) * looked_at as u32 }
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
    ranking: Option<Ranking>,
    /// In ascending order.
    coming: VecDeque<usize>,
    /// At most this many of them have a free slot already.
    just_emptied: usize,
    /// Builders that have a job or are claimed by one, and can hold more.
    openings: Vec<Opening<'a>>,
    /// A busy builder that is to get no more jobs has free slots.
    has_unfit_slots: bool,
    closed: Vec<(usize, Outdated)>,
    /// How many builders are left to empty, for jobs that none may serve.
    withdrawn: u32,
    /// Those of `coming` that are an earlier job's only hope.
    awaited: Vec<usize>,
    /// For each builder that could take a job, why it is to be replaced now. Empty if none is.
    outdated: Vec<Option<Outdated>>,
    /// Of the unserved jobs, how many wait for another size than `default`, which cannot be had.
    stranded: usize,
    spares_ordered: u32,
    busy: u32,
    /// The jobs on the `busy` builders.
    running: u32,
    /// Builders that have a job, or could get one.
    in_service: u32,
    steps: Vec<Step>,
}

impl<'a> Planner<'a> {
    fn new(given: Situation<'a>, on_demand: &'a [Placement]) -> Self {
        let Situation { policy, supply, builders, now, .. } = given;
        let mut eventual = Capacity::new(policy, on_demand, supply, now);
        let (mut idle, mut leaving) = (Vec::with_capacity(builders.len()), Vec::new());
        let (mut busy, mut running, mut in_service) = (0, 0, 0);
        for (index, builder) in builders.iter().enumerate() {
            match builder.state {
                State::Deleting(Removal::Asked | Removal::Accepted) => leaving.push(builder),
                state => eventual.add(builder.placement, state),
            }
            match builder.state {
                State::Busy => {
                    (busy, running) = (busy + 1, running + builder.running());
                    idle.extend((builder.vacancies(policy) > 0).then_some(index));
                }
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
            ranking: None,
            coming: VecDeque::new(),
            just_emptied: 0,
            openings: Vec::new(),
            has_unfit_slots: false,
            closed: Vec::new(),
            withdrawn: 0,
            awaited: Vec::new(),
            outdated: Vec::new(),
            stranded: 0,
            spares_ordered: 0,
            busy,
            running,
            in_service,
            steps: Vec::new(),
        }
    }

    /// Sorts the builders that could take a job, which all begin in `idle`, into the unfit, the open, the coming and
    /// the idle.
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
                // One that has jobs gets no more, and so goes after its last.
                match builder.state {
                    State::Busy => self.has_unfit_slots = true,
                    _ => self.delete(index, why),
                }
                return false;
            }
            if let Some(why) = judge(builder) {
                self.outdated.resize(builders.len(), None);
                self.outdated[index] = Some(why);
            }
            if builder.is_coming() {
                self.coming.push_back(index);
                self.just_emptied += usize::from(builder.has_free_slot());
            } else if builder.state == State::Busy {
                self.openings.push(Opening { index: Some(index), builder: builder.clone() });
            }
            builder.idle_since().is_some()
        });
        self.idle = idle;
    }

    fn unfitness(&self, builder: &Builder<'_>, must_last_until: DateTime<Utc>) -> Option<Retirement> {
        let Situation { policy, now, .. } = self.given;
        let Some(size) = policy.size_of(builder.placement) else { return Some(Retirement::SizeIsGone) };
        let is_idle = builder.idle_since().is_some();
        let is_ready = is_idle || builder.state == State::Busy;
        let stands_in_for_spot = policy.on_demand_limit > 0 && is_ready && self.is_spot_pool && !builder.placement.spot;
        if let Some(cause) = builder.unfit {
            Some(Retirement::Unfit(cause.into()))
        } else if let Some(builds) = policy.max_builds.filter(|builds| builder.uses >= *builds) {
            Some(if policy.idle_counts_slots { Retirement::MaxUseCount(builds) } else { Retirement::MaxBuilds(builds) })
        } else if builder.ends_at < must_last_until {
            Some(Retirement::NearItsEnd)
        } else if is_idle && self.eventual.over_limit() > 0 {
            Some(Retirement::OverLimit)
        } else if stands_in_for_spot && self.present.spot_is_back(size) && self.has_earned_its_boot(builder) {
            Some(Retirement::SpotIsBack)
        } else if stands_in_for_spot
            && now - builder.created_at >= ON_DEMAND_TENURE
            && (self.is_at_ceiling() || self.eventual.is_held_by_limit())
            && self.present.spot_is_worth_a_try(size)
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

    fn is_current(&self, builder: usize) -> bool {
        self.outdated.get(builder).is_none_or(Option::is_none)
    }

    fn is_at_ceiling(&self) -> bool {
        self.in_service >= self.given.policy.most_vms(self.given.concurrent)
    }

    fn finish(mut self, unserved: Vec<usize>) -> Plan {
        let Situation { builders, policy, mode, .. } = self.given;
        let (usual, shortages) = (self.given.policy.sizes.usual_size(), self.shortages(&unserved));
        // Jobs that wait for a size that few ask for must not keep the others in GitLab's queue.
        let is_aside = |job: &usize| {
            let size = self.given.waiting[*job].fit.size;
            size != usual && shortages.iter().any(|(short, _)| *short == size)
        };
        let (aside, unserved): (Vec<_>, Vec<_>) = unserved.into_iter().partition(is_aside);
        let lacking = (unserved.len() as u32).saturating_sub(self.withdrawn * policy.new_slots());
        let idle_target = if mode == Mode::Emptying { 0 } else { self.idle_target() };
        self.leave_to_empty(self.eventual.over_limit());
        let is_sound = |size| self.present.fault(size).is_none();
        let is_expected = |placement: &Placement| {
            policy.size_of(placement).is_some_and(is_sound) && self.present.is_proven(placement)
        };
        let ready = self.idle.iter().map(|index| builders[*index].vacancies(policy));
        let under_way = self.coming.iter().map(|index| &builders[*index]);
        let under_way = under_way.filter(|it| is_expected(it.placement)).map(|it| it.vacancies(policy));
        let open = self.openings.iter().map(|opening| &opening.builder);
        let open = open.filter(|it| it.state == State::Busy || is_expected(it.placement));
        let just_ordered = self.steps.iter().filter_map(|step| match step {
            Step::Create { placement, why, .. } if *why != Shortfall::JobWaiting && is_expected(placement) => {
                Some(policy.new_slots())
            }
            _ => None,
        });
        let at_hand: u32 = ready.chain(under_way).chain(open.map(|it| it.vacancies(policy))).chain(just_ordered).sum();
        let dependable = self.present.dependable(usual);
        let to_come = dependable.as_ref().map_or_else(
            |_| self.room_in_other_sizes().saturating_sub(aside.len() as u32),
            |vms| vms.saturating_mul(policy.new_slots()),
        );
        let room = at_hand.saturating_add(to_come);
        let room = if mode == Mode::Serving { room.saturating_sub(lacking) } else { 0 };
        let has_barred_slots = self.has_unfit_slots || !self.closed.is_empty() || self.withdrawn > 0;
        let is_crowded = has_barred_slots && matches!(dependable, Err(Hold::Limit(_)));
        let crowded_out = if is_crowded { unserved } else { Vec::new() };
        Plan {
            steps: self.steps,
            room,
            idle_target,
            hold: dependable.err(),
            crowded_out,
            shortages,
            closed: self.closed,
        }
    }

    fn create(&mut self, size: usize, life: Duration, why: Shortfall) -> Option<&'a Placement> {
        let placement = self.present.next(size)?;
        self.in_service += 1;
        self.present.add(placement, ORDERED);
        self.eventual.add(placement, ORDERED);
        self.steps.push(Step::Create { placement: placement.clone(), life, why });
        Some(placement)
    }

    fn delete(&mut self, builder: usize, why: Retirement) {
        self.in_service -= u32::from(self.given.builders[builder].state.is_in_service());
        self.eventual.remove(&self.given.builders[builder]);
        self.outdated.get_mut(builder).into_iter().for_each(|outdated| *outdated = None);
        self.steps.push(Step::Delete { builder, why });
    }
}
