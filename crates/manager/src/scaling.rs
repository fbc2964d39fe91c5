//! Shows each pool to the planner and carries out its steps.

use std::{collections::BTreeMap, sync::atomic::Ordering, time::Duration};

use spotrunner_config::Pool;
use spotrunner_pool::{
    self as pool, BuilderName, Fit, Hold, Mode, Outdated, Plan, Policy, RunnerId, Shortfall, Situation, State, Step,
    WaitingJob,
};
use spotrunner_store::{BuilderEnd, BuilderRecord, EndKind, JobKey};
use tracing::{info, warn};

use crate::{
    Services,
    builders::{Builders, TrackedBuilder},
    event::Wait,
    jobs::{Jobs, Queue, TrackedJob},
    overrides::Overrides,
    runners::{RunnerState, Runners},
    tasks::Tasks,
};

/// Enough to tell why a job waits, and few enough to look at for each job of a burst.
const FREE_BUILDERS_LOOKED_AT: usize = 16;

/// One round of planning.
pub struct Scaling<'a> {
    pub services: &'a Services,
    pub runners: &'a mut Runners,
    pub jobs: &'a mut Jobs,
    pub builders: &'a mut Builders,
    pub overrides: &'a Overrides,
    pub tasks: &'a mut Tasks,
    pub concurrent: u32,
    pub mode: Mode,
}

impl Scaling<'_> {
    /// Returns how long to leave the pool alone.
    pub fn run(&mut self, id: &RunnerId, queue: Queue) -> Duration {
        self.scale_pool(id, &queue).unwrap_or_else(|| {
            queue.placeable.iter().for_each(|key| self.jobs.place_locally(*key, self.runners));
            let is_orphan = |builder: &&TrackedBuilder| {
                builder.record.pool == *id && !matches!(builder.planned_state(), State::Busy | State::Deleting(_))
            };
            for name in self.builders.iter().filter(is_orphan).map(|it| it.record.name.clone()).collect::<Vec<_>>() {
                self.delete(&name, "its runner has left the config");
            }
            Duration::ZERO
        })
    }

    /// `None` if there is no such pool.
    fn scale_pool(&mut self, id: &RunnerId, queue: &Queue) -> Option<Duration> {
        let runner = self.runners.get(id)?;
        let config = runner.config.clone();
        let pool = config.pool.as_ref()?;
        let (fingerprint, image) = (runner.fingerprint.clone(), runner.image().map(String::from));
        let members: Vec<_> = self.builders.iter().filter(|builder| builder.record.pool == *id).collect();
        let (placeable, mut keys) = (queue.placeable.len(), [&queue.placeable[..], &queue.standing_by].concat());
        keys[..placeable].sort_by_cached_key(|key| !self.builders.is_ready_for(self.jobs.get(*key)));
        // Other pools' builders cost a glance each.
        let rest = pool::rest(members.len() + keys.len() + (self.builders.iter().len() - members.len()) / 10);
        let mut plan = self.plan(runner, pool, &members, &keys);
        let names: Vec<_> =
            members.iter().filter(|_| !plan.steps.is_empty()).map(|builder| builder.record.name.clone()).collect();
        let closed = plan.closed.iter().map(|(index, why)| (members[*index].record.name.clone(), *why)).collect();
        self.note_closed(id, closed);
        for step in std::mem::take(&mut plan.steps) {
            match step {
                // The slot is only kept for it.
                Step::Assign { job, .. } if job >= placeable => {}
                Step::Assign { job, builder } => {
                    let lease = self.jobs.get(keys[job]).and_then(|job| {
                        self.builders.assign(&names[builder], &job.taken, job.request()?.attempt, config.clone())
                    });
                    lease.into_iter().for_each(|lease| self.jobs.place_on_builder(keys[job], lease, self.runners));
                }
                Step::Create { placement, life, why } => {
                    let replaces =
                        if let Shortfall::Replaces { builder, .. } = why { Some(names[builder].clone()) } else { None };
                    let blank = self.services.new_builder(&config, pool, placement, life);
                    let record =
                        BuilderRecord { fingerprint: fingerprint.clone(), image: image.clone(), replaces, ..blank };
                    let record = self.builders.order(record, self.runners, self.tasks);
                    info!(builder = record.name.as_str(), pool = id.as_str(), placement = %record.placement, replaces = record.replaces.as_deref(), reason = %why, "Creating machine");
                }
                Step::Delete { builder, why } => self.delete(&names[builder], &why.to_string()),
            }
        }
        self.note_hold(id, plan, &keys[..placeable]);
        self.builders.expect(id, &queue.placeable, self.jobs);
        Some(rest)
    }

    /// `members` are in order of name.
    fn plan(&self, runner: &RunnerState, pool: &Pool, members: &[&TrackedBuilder], waiting: &[JobKey]) -> Plan {
        let id = &runner.config.id;
        let standing = members.iter().filter(|builder| builder.planned_state().is_in_service());
        let successors: BTreeMap<_, _> =
            standing.filter_map(|builder| Some((builder.record.replaces.as_ref()?, builder.planned_state()))).collect();
        let scaled = self.overrides.scales.get(id).map(|scale| {
            let count = scale.idle_count.min(self.most_idle(&pool.policy, members, waiting.len()));
            Policy { schedule: pool.policy.schedule.with_idle_count(count), ..pool.policy.clone() }
        });
        let shown = members.iter().map(|builder| {
            let mut shown = builder.for_planner(runner, successors.get(&builder.record.name).copied());
            let is_drained = self.overrides.drained_builders.contains(&builder.record.name);
            shown.unfit = shown.unfit.or(is_drained.then_some("it was drained"));
            shown
        });
        let shown = Vec::from_iter(shown);
        let is_free =
            |it: &&pool::Builder<'_>| it.has_free_slot() && it.unfit.is_none() && it.vacancies(&pool.policy) > 0;
        let free = shown.iter().take_while(|_| !waiting.is_empty()).filter(is_free);
        let free = Vec::from_iter(free.take(FREE_BUILDERS_LOOKED_AT));
        let needs = waiting.iter().filter_map(|key| self.jobs.get(*key)).map(|job| {
            let avoided = job.request().and_then(|request| request.avoids.as_ref());
            let avoids = avoided.and_then(|name| members.binary_search_by_key(&name, |it| &it.record.name).ok());
            let needs = WaitingJob { avoids, fit: fit(job, &pool.policy), ..job.needs };
            if !free.is_empty() && free.iter().all(|builder| needs.is_barred_from(builder, &pool.policy)) {
                job.request().iter().for_each(|request| request.was_barred.store(true, Ordering::Relaxed));
            }
            needs
        });
        let is_emptying = self.overrides.is_emptying(runner) || (pool.shutdown_drain && self.mode != Mode::Serving);
        pool::plan(Situation {
            policy: scaled.as_ref().unwrap_or(&pool.policy),
            supply: &runner.supply,
            builders: &shown,
            waiting: &needs.collect::<Vec<_>>(),
            concurrent: self.concurrent,
            mode: if is_emptying { Mode::Emptying } else { self.mode },
            now: self.services.now(),
        })
    }

    /// Without a `limit`, a larger override would raise the most VMs that `check` states.
    fn most_idle(&self, policy: &Policy, members: &[&TrackedBuilder], waiting: usize) -> u32 {
        if policy.limit.is_some() {
            return u32::MAX;
        }
        let in_use = members.iter().filter(|builder| builder.planned_state() == pool::State::Busy).count() + waiting;
        let spares = policy.most_vms(self.concurrent).saturating_sub(in_use as u32);
        let count = spares.saturating_mul(if policy.idle_counts_slots { policy.new_slots() } else { 1 });
        count.max(policy.schedule.largest_idle_count())
    }

    fn delete(&mut self, name: &BuilderName, why: &str) {
        let pool = self.builders.get(name).map(|builder| builder.record.pool.as_str());
        info!(builder = name.as_str(), pool, reason = why, "Removing machine");
        let end = BuilderEnd::new(EndKind::Retired, format!("was retired: {why}"), self.services.now());
        self.builders.end(name, end, self.runners);
    }

    fn note_closed(&mut self, id: &RunnerId, closed: BTreeMap<BuilderName, Outdated>) {
        let Some(runner) = self.runners.get_mut(id) else { return };
        for (name, why) in closed.iter().filter(|(name, _)| !runner.closed.contains_key(*name)) {
            let cause = format!("it {why}");
            info!(builder = name.as_str(), pool = id.as_str(), cause, "Giving the machine no more jobs, to replace it");
        }
        runner.closed = closed;
    }

    /// Tells the operator and the waiting jobs what holds the pool back.
    fn note_hold(&mut self, id: &RunnerId, plan: Plan, waiting: &[JobKey]) {
        let Plan { room, idle_target, hold, crowded_out, shortages, .. } = plan;
        let Some(runner) = self.runners.get_mut(id) else { return };
        let fault = hold.as_ref().filter(|hold| hold.is_fault() && **hold != Hold::Surveying);
        if let Some(hold) = fault.filter(|hold| runner.hold.as_ref() != Some(hold)) {
            warn!(pool = id.as_str(), reason = %hold, "Leaving jobs in GitLab's queue unless a builder is ready");
        }
        let Some(policy) = runner.config.pool.as_ref().map(|pool| &pool.policy) else { return };
        let shortages: BTreeMap<_, _> = shortages.into_iter().filter(|_| policy.sizes.has_choice()).collect();
        for (index, key) in waiting.iter().enumerate() {
            let Some((job, request)) = self.jobs.get(*key).and_then(|job| Some((job, job.request()?))) else {
                continue;
            };
            let is_of_every_size = |hold: &&Hold| !policy.sizes.has_choice() || matches!(hold, Hold::Unusable(_));
            let fault = shortages.get(&fit(job, policy).size).or(fault.filter(is_of_every_size));
            let is_barred = request.was_barred.load(Ordering::Relaxed);
            request.explain(match crowded_out.binary_search(&index) {
                Ok(_) => Wait::Emptying { is_barred },
                Err(_) if is_barred && fault.is_none() => Wait::Barred,
                Err(_) => Wait::Builder(fault.map(Hold::to_string)),
            });
        }
        let named = |(size, hold): (usize, Hold)| (policy.sizes.all()[size].name.clone(), hold);
        runner.shortages = shortages.into_iter().map(named).collect();
        (runner.room, runner.idle_target, runner.hold) = (room, idle_target, hold);
    }
}

/// A job whose size has left the config gets `default`.
fn fit(job: &TrackedJob, policy: &Policy) -> Fit {
    let Some(given) = &job.size else { return Fit::default() };
    let size = policy.sizes.find(&given.name).unwrap_or(0);
    Fit { size, is_flexible: given.is_flexible && size > 0, expected: given.expected }
}
