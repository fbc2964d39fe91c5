//! Builders that keep a failed job for someone to look into. Such a job stays an occupant until its hold ends.

use std::{cmp::Reverse, collections::BTreeMap};

use chrono::{DateTime, TimeDelta, Utc};
use spotrunner_pool::{BuilderName, Hold, RunnerId, State};
use spotrunner_store::JobKey;
use tracing::info;

use super::{Builders, TrackedBuilder};
use crate::{
    jobs::{Jobs, Standing, TrackedJob},
    overrides::Overrides,
    runners::{RunnerState, Runners},
};

/// In one pool. Otherwise a broken branch would keep a VM for each of its jobs.
const MOST_HOLDS: u32 = 10;
/// So that it is we who delete the VM, and not Google at `max_age`.
const BEFORE_ITS_END: TimeDelta = TimeDelta::minutes(1);

struct HeldJob {
    builder: BuilderName,
    key: JobKey,
    until: DateTime<Utc>,
    has_no_running_neighbour: bool,
}

impl Builders {
    pub fn hold(&mut self, name: &BuilderName, job: JobKey, until: DateTime<Utc>) {
        let Some(record) = self.by_name.get_mut(name).map(|builder| &mut builder.record) else { return };
        let until = until.min(record.created_at + record.life - BEFORE_ITS_END);
        let Some(occupant) = record.occupants.iter_mut().rfind(|occupant| occupant.claim.job == job) else { return };
        let (until, id) = (*occupant.held_until.get_or_insert(until), occupant.job_id.unwrap_or_default());
        record.unfit.get_or_insert_with(|| format!("it was held for the failed job {id}"));
        info!(builder = name.as_str(), pool = record.pool.as_str(), job = id, until = until.to_rfc3339(), "Job held");
        self.unsaved.note_change(name);
    }

    /// `stop` is set while the manager stops, and says whether all pools are then emptied.
    pub fn end_holds(&mut self, runners: &Runners, jobs: &Jobs, overrides: &Overrides, stop: Option<bool>) {
        let now = self.services.now();
        for (pool, holds) in self.holds_by_pool(jobs) {
            let runner = runners.get(&pool);
            let config = runner.and_then(|runner| runner.config.pool.as_ref());
            let is_emptying = runner.is_none_or(|runner| overrides.is_emptying(runner))
                || stop.is_some_and(|of_all| of_all || config.is_some_and(|pool| pool.shutdown_drain));
            // A VM is left for the other jobs.
            let limit = config.and_then(|pool| pool.policy.limit);
            let most = limit.map_or(MOST_HOLDS, |limit| limit.saturating_sub(1).clamp(1, MOST_HOLDS)) as usize;
            let is_in_the_way = runner.is_some_and(|runner| self.keeps_a_job_waiting(runner, jobs));
            let in_the_way = holds.iter().rposition(|held| is_in_the_way && held.has_no_running_neighbour);
            for (index, HeldJob { builder, key, until, .. }) in holds.iter().enumerate() {
                let reason = match () {
                    _ if *until <= now => "its time is up",
                    _ if is_emptying || overrides.drained_builders.contains(builder) => "its builder is drained",
                    _ if index >= most => "the pool holds too many jobs",
                    _ if in_the_way == Some(index) => "a waiting job needs its place",
                    _ => continue,
                };
                self.end_hold(builder, *key, reason);
            }
        }
    }

    /// The one that would end last comes first. A job whose outcome is not stored yet must keep its builder.
    fn holds_by_pool(&self, jobs: &Jobs) -> BTreeMap<RunnerId, Vec<HeldJob>> {
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        for builder in self.iter() {
            for (key, until) in builder.running().filter_map(|it| Some((it.claim.job, it.held_until?))) {
                if jobs.get(key).is_none_or(|job| matches!(job.standing, Standing::Reporting { .. })) {
                    let has_no_running_neighbour = builder.running().all(|it| it.held_until.is_some());
                    let held = HeldJob { builder: builder.record.name.clone(), key, until, has_no_running_neighbour };
                    pools.entry(builder.record.pool.clone()).or_default().push(held);
                }
            }
        }
        pools.values_mut().for_each(|holds| holds.sort_by_key(|held| Reverse(held.until)));
        pools
    }

    fn keeps_a_job_waiting(&self, runner: &RunnerState, jobs: &Jobs) -> bool {
        let id = &runner.config.id;
        let is_on_its_way = |builder: &TrackedBuilder| match builder.planned_state() {
            State::Booting | State::Settling => true,
            _ => builder.state().deletion().is_some_and(|deletion| !deletion.is_failing),
        };
        matches!(runner.hold, Some(Hold::Limit(_) | Hold::NoVm(_)))
            && jobs.iter().any(|job| job.runner_id == *id && self.has_waited_long(job))
            && !self.iter().any(|builder| builder.record.pool == *id && is_on_its_way(builder))
    }

    fn has_waited_long(&self, job: &TrackedJob) -> bool {
        matches!(job.standing, Standing::Waiting(_))
            && self.services.since(job.taken.receipt.taken_at) > job.taken.receipt.max_wait / 2
    }

    fn end_hold(&mut self, name: &BuilderName, job: JobKey, reason: &str) {
        let Some(builder) = self.by_name.get_mut(name) else { return };
        let Some(occupant) = builder.record.occupants.iter_mut().rfind(|it| it.claim.job == job) else { return };
        occupant.held_until = None;
        let id = occupant.job_id;
        builder.release(job, id);
        let pool = builder.record.pool.as_str();
        info!(builder = name.as_str(), pool, job = id, reason, "The job's hold has ended");
        self.unsaved.note_change(name);
    }
}
