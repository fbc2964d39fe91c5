//! A lane is one `[[runners]]` entry at work. This file keeps the lanes in step with the config.
//!
//! A lane is known by its token. Its id only labels it, and may pass to another lane when the file changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use spotrunner_cloud::{Shape, Survey};
use spotrunner_config::{Pool, Runner, Settings};
use spotrunner_pool::{Hold, Outdated, Supply};
use spotrunner_status::ProblemKind;
use spotrunner_store::BuilderRecord;
use tokio::task::AbortHandle;
use tracing::{error, info};

use crate::{
    Manager, job::TakenJob, poller::Poller, surveying::keep_surveying, timetable::Timetable, warming::ImageUses,
};

pub const CHECKING_IMAGE: &str = "its image has not been checked yet";

pub struct Lane {
    pub runner: Arc<Runner>,
    /// It has left the config, and stays only for the jobs that it has taken.
    pub is_retired: bool,
    pub poller: Poller,
    pub supply: Supply,
    /// The planner's last word on how many more jobs the pool can serve.
    pub room: u32,
    pub hold: Option<Hold>,
    pub timetable: Option<Arc<Timetable>>,
    /// The fingerprint of a builder made now, once the pool is surveyed.
    pub shape: Option<String>,
    pub image_uses: ImageUses,
    surveyor: Option<AbortHandle>,
}

impl Lane {
    fn new(runner: Arc<Runner>) -> Self {
        Self {
            runner,
            is_retired: false,
            poller: Poller::new(),
            supply: Supply::default(),
            room: 0,
            hold: None,
            timetable: None,
            shape: None,
            image_uses: ImageUses::default(),
            surveyor: None,
        }
    }

    fn goes_on_as(&self, runner: &Runner) -> bool {
        owns(runner, &self.runner.token_fingerprint(), Some(self.runner.executor()))
    }

    pub fn image(&self) -> Option<&str> {
        self.runner.pool.as_ref()?.survey.as_ref()?.image.as_deref()
    }

    /// Only a known difference counts: records of earlier releases, and pools not yet surveyed, have none.
    pub fn outdated(&self, record: &BuilderRecord) -> Option<Outdated> {
        let differs =
            |made: &Option<String>, now: Option<&str>| made.as_ref().zip(now).is_some_and(|(made, now)| made != now);
        match differs(&record.shape, self.shape.as_deref()) {
            true => Some(Outdated::Shape),
            false => differs(&record.image, self.image()).then_some(Outdated::Image),
        }
    }

    fn learn(&mut self, survey: Arc<Survey>) {
        let pool = self.runner.pool.as_ref().map(|pool| pool.surveyed(survey));
        self.shape = pool.as_ref().and_then(Pool::fingerprint);
        self.runner = Arc::new(Runner { pool, ..Runner::clone(&self.runner) });
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.surveyor.iter().for_each(AbortHandle::abort);
    }
}

/// Entries may share a token, but a job that was taken for a container must never reach a shell.
fn owns(runner: &Runner, token_fingerprint: &str, executor: Option<&str>) -> bool {
    executor.is_none_or(|executor| executor == runner.executor()) && runner.has_had(token_fingerprint)
}

impl Manager {
    pub(crate) fn configure(&mut self, mut settings: Settings) {
        let new_ids = self.rearrange_lanes(std::mem::take(&mut settings.runners));
        self.services.written(self.services.store.keep_history(&settings.accounting, self.services.now()));
        self.settings = settings;
        // The next job finds out whether the new settings have mended it.
        self.services.health.problems.clear_all(ProblemKind::Cache);

        let (mut jobs, mut builders) = (std::mem::take(&mut self.jobs), std::mem::take(&mut self.builders));
        for job in jobs.values_mut() {
            job.lane = self.lane_of_job(new_ids.get(&job.lane).unwrap_or(&job.lane), &job.taken);
        }
        let changed = self.relabel(builders.values_mut().map(|builder| &mut builder.record).collect(), &new_ids);
        builders.iter_mut().for_each(|(name, builder)| builder.is_dirty |= changed.contains(name));
        (self.jobs, self.builders) = (jobs, builders);
        let projects: Vec<_> =
            self.lanes.values().filter_map(|lane| Some(lane.runner.pool.as_ref()?.shape.project.clone())).collect();
        projects.into_iter().for_each(|project| self.watch_project(project));
    }

    /// Returns each earlier lane's id from now on.
    fn rearrange_lanes(&mut self, runners: Vec<Runner>) -> BTreeMap<String, String> {
        let (mut earlier, mut new_ids) = (std::mem::take(&mut self.lanes), BTreeMap::new());
        // Among entries that share a token, those that have kept their id choose first.
        let keeps_id = |runner: &Runner| earlier.get(&runner.id).is_some_and(|lane| lane.goes_on_as(runner));
        let (unmoved, others): (Vec<_>, Vec<_>) = runners.into_iter().partition(keeps_id);
        for runner in unmoved.into_iter().chain(others).map(Arc::new) {
            let heirs = earlier.iter().filter(|(_, lane)| lane.goes_on_as(&runner)).map(|(id, _)| id);
            let heir = heirs.min_by_key(|id| **id != runner.id).cloned();
            let lane = heir.as_ref().and_then(|id| earlier.remove(id)).unwrap_or_else(|| Lane::new(runner.clone()));
            new_ids.extend(heir.map(|id| (id, runner.id.clone())));
            self.configure_lane(lane, runner);
        }
        for (id, mut lane) in earlier {
            lane.is_retired = true;
            lane.runner = Arc::new(Runner { id: self.unused_id(&id), ..Runner::clone(&lane.runner) });
            new_ids.insert(id, lane.runner.id.clone());
            self.insert_lane(lane);
        }
        new_ids
    }

    fn configure_lane(&mut self, mut lane: Lane, runner: Arc<Runner>) {
        let earlier = std::mem::replace(&mut lane.runner, runner.clone());
        lane.is_retired = false;
        lane.timetable = runner.pool.as_ref().map(|pool| Arc::new(Timetable::new(pool.policy.schedule.clone())));
        if (&earlier.token, &earlier.server) != (&runner.token, &runner.server) || lane.poller.problem.is_some() {
            lane.poller.start_over();
        }
        let pools = earlier.pool.as_ref().zip(runner.pool.as_ref());
        let unchanged = pools.filter(|(old, new)| {
            (&old.shape, &old.engine, &old.setup.sysctls, &old.setup.ready_command, &old.jump)
                == (&new.shape, &new.engine, &new.setup.sysctls, &new.setup.ready_command, &new.jump)
        });
        match unchanged.and_then(|(old, _)| old.survey.clone()) {
            Some(survey) => lane.learn(survey),
            None => {
                (lane.supply, lane.shape) = (Supply::default(), None);
                lane.supply.unusable = runner.pool.as_ref().map(|_| CHECKING_IMAGE.into());
            }
        }
        self.insert_lane(lane);
    }

    fn insert_lane(&mut self, mut lane: Lane) {
        // Even an unchanged pool is looked at anew, so that a reload finds a new image at once.
        lane.surveyor.take().iter().for_each(AbortHandle::abort);
        let id = lane.runner.id.clone();
        let survey = |pool| keep_surveying(self.services.clone(), self.events.clone(), id.clone(), pool);
        lane.surveyor = lane.runner.pool.clone().map(|pool| self.tasks.spawn(survey(pool)));
        self.lanes.insert(id, lane);
    }

    pub(crate) fn lane_of_job(&self, last_id: &str, TakenJob { receipt, .. }: &TakenJob) -> String {
        self.lane_of(last_id, &receipt.token_fingerprint, receipt.executor.as_deref(), |_| true)
    }

    /// Gives each builder the id and the present token of its runner. Returns the names of those that this changes.
    ///
    /// Entries that share a token are told apart by their limits as well, since their ids may all have changed.
    pub(crate) fn relabel(
        &self,
        mut records: Vec<&mut BuilderRecord>,
        new_ids: &BTreeMap<String, String>,
    ) -> BTreeSet<String> {
        // Those that stay, and of them the ones with two limits to fit, choose first.
        records.sort_by_key(|record| (record.loss.is_some(), record.placement.spot));
        let (mut counts, mut changed) = (BTreeMap::<String, u32>::new(), BTreeSet::new());
        for record in records {
            let has_room = |lane: &Lane| {
                let count = counts.get(&lane.runner.id).copied().unwrap_or(0);
                lane.runner.pool.as_ref().is_some_and(|Pool { policy, .. }| {
                    let stands_in = !record.placement.spot && policy.placements.iter().any(|it| it.spot);
                    policy.limit.is_none_or(|limit| count < limit) && (!stands_in || count < policy.on_demand_limit)
                })
            };
            let last_id = new_ids.get(&record.pool).unwrap_or(&record.pool);
            // An earlier release stored no token. Its builders get no more jobs, since their agent is another's.
            let token = record.token_fingerprint.as_ref();
            let id = token.map_or(last_id.clone(), |it| self.lane_of(last_id, it, Some("docker+machine"), has_room));
            let token = token.map(|old| self.lanes.get(&id).map_or(old.clone(), |it| it.runner.token_fingerprint()));
            if (&record.pool, &record.token_fingerprint) != (&id, &token) {
                changed.insert(record.name.clone());
            }
            *counts.entry(id.clone()).or_default() += 1;
            (record.pool, record.token_fingerprint) = (id, token);
        }
        changed
    }

    /// An id that no lane has if the runner is gone.
    fn lane_of(&self, last_id: &str, token: &str, executor: Option<&str>, has_room: impl Fn(&Lane) -> bool) -> String {
        let owners = self.lanes.iter().filter(|(_, lane)| owns(&lane.runner, token, executor));
        let nearest = owners.min_by_key(|(id, lane)| (!has_room(lane), *id != last_id, lane.is_retired));
        nearest.map_or_else(|| self.unused_id(last_id), |(id, _)| id.clone())
    }

    fn unused_id(&self, wanted: &str) -> String {
        // Within the 63 characters of a label.
        let stem = &wanted[..wanted.floor_char_boundary(50)];
        let others = (2..).map(|count| format!("{stem}-removed-{count}"));
        let mut ids = [wanted.into(), format!("{stem}-removed")].into_iter().chain(others);
        ids.find(|id| !self.lanes.contains_key(id)).expect("the ids are endless")
    }

    pub(crate) fn surveyed(&mut self, id: &str, shape: &Shape, survey: Result<Arc<Survey>, String>) {
        // The config may have changed while the answer was on its way.
        let is_current = |lane: &&mut Lane| lane.runner.pool.as_ref().is_some_and(|pool| pool.shape == *shape);
        let Some(lane) = self.lanes.get_mut(id).filter(is_current) else { return };
        let earlier = lane.image().map(String::from);
        let problem = survey.map(|survey| lane.learn(survey)).err();
        if let Some((earlier, image)) = earlier.zip(lane.image()).filter(|(earlier, image)| earlier != image) {
            info!(pool = id, reason = format!("{image} has taken the place of {earlier}"), "The pool has a new image");
        }
        match &problem {
            _ if problem == lane.supply.unusable => {}
            Some(error) => error!(pool = id, error, "The pool can make no VM, and takes no job that would need one"),
            None => info!(pool = id, "The pool's image is usable"),
        }
        lane.supply.unusable = problem;
    }

    pub(crate) fn drop_finished_lanes(&mut self) {
        self.lanes.retain(|id, lane| {
            !lane.is_retired || lane.poller.open() > 0 || self.jobs.values().any(|job| job.lane == *id)
        });
    }
}
