//! The rules of gitlab-runner's `docker+machine` executor, as a second planner to compare ours with.

use spotrunner_pool::{Builder, IdleTarget, Plan, Retirement, Shortfall, Situation, State, Step};

/// What gitlab-runner's workers know beyond the pool.
pub(crate) struct Intake {
    /// How many of the waiting jobs were taken since the last plan.
    pub just_taken: usize,
    /// It tends a pool only on its way to asking for a job, so not while `concurrent` or `limit` is used up.
    pub may_ask: bool,
}

#[derive(Default)]
struct Tally {
    creating: u32,
    idle: u32,
    used: u32,
}

impl Tally {
    fn available(&self) -> u32 {
        self.creating + self.idle
    }

    fn total(&self) -> u32 {
        self.available() + self.used
    }
}

/// The builders must be in order of creation.
pub(crate) fn plan(situation: Situation<'_>, intake: Intake) -> Plan {
    let Situation { policy, builders, waiting, now, .. } = situation;
    let idle = policy.schedule.at(now);
    let is_spent = |builder: &Builder<'_>| policy.max_builds.is_some_and(|most| builder.uses >= most);
    let free = builders.iter().enumerate().rev().filter(|(_, it)| it.idle_since().is_some() && !is_spent(it));
    let chosen: Vec<_> = free.map(|(index, _)| index).take(waiting.len()).collect();
    let mut steps: Vec<_> = chosen.iter().enumerate().map(|(job, &builder)| Step::Assign { job, builder }).collect();

    // Each machine is judged by a count of only those before it, so the oldest spares never expire.
    let (mut tally, cutoff) = (Tally::default(), now - idle.time);
    for (index, builder) in builders.iter().enumerate() {
        let target = || idle.target(tally.used);
        match builder.state {
            State::Idle { .. } if is_spent(builder) => {
                steps.push(Step::Delete { builder: index, why: Retirement::MaxBuilds(builder.uses) });
            }
            State::Idle { .. } if chosen.last().is_some_and(|oldest| index >= *oldest) => tally.used += 1,
            State::Idle { since } if intake.may_ask && since <= cutoff && tally.available() >= target() => {
                let why = Retirement::Surplus { target: IdleTarget::Builders(target()), idle_time: idle.time };
                steps.push(Step::Delete { builder: index, why });
            }
            State::Idle { .. } => tally.idle += 1,
            State::Busy => tally.used += 1,
            _ => tally.creating += 1,
        }
    }

    // A job that finds no free machine makes its own, even if a spare one is booting.
    let unserved = waiting.len() - chosen.len();
    let for_jobs = unserved.min(intake.just_taken).max(unserved.saturating_sub(tally.creating as usize));
    let create = |why| Step::Create { placement: policy.placements[0].clone(), life: policy.max_age, why };
    steps.extend((0..for_jobs).map(|_| create(Shortfall::JobWaiting)));
    tally.creating += for_jobs as u32;

    let left = |bound: Option<u32>, used| bound.map_or(u32::MAX, |bound| bound.saturating_sub(used));
    let headroom = left(policy.limit, tally.total()).min(left(policy.max_growth_rate, tally.creating));
    let target = idle.target(tally.used);
    let spares = if intake.may_ask { target.saturating_sub(tally.available()).min(headroom) } else { 0 };
    steps.extend((0..spares).map(|_| create(Shortfall::BelowIdleTarget { target: IdleTarget::Builders(target) })));

    // With an `IdleCount`, it asks for a job only when a machine is ready for it.
    let room = match idle.count {
        0 if tally.idle == 0 => headroom,
        // The pool is tended between any two requests.
        _ => tally.idle.min(1),
    };
    Plan { steps, room: if intake.may_ask { room } else { 0 }, ..Plan::default() }
}
