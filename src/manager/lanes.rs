//! A lane is one `[[runners]]` entry at work. This file keeps the lanes in step with the config.

use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::task::AbortHandle;
use tracing::{error, info};

use super::{Manager, poller::Poller, surveying::keep_surveying, timetable::Timetable, warming::ImageUses};
use crate::{
    cloud::{Shape, Survey},
    config::{Pool, Runner, Settings},
    pool::{Hold, Outdated, Supply},
    status::ProblemKind,
    store::BuilderRecord,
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

pub fn fingerprint(runner: &Runner) -> String {
    hex::encode(&Sha256::digest(runner.token.expose())[..8])
}

impl Manager {
    pub(super) fn configure(&mut self, mut settings: Settings) {
        self.lanes.values_mut().for_each(|lane| lane.is_retired = true);
        for runner in std::mem::take(&mut settings.runners) {
            self.configure_lane(Arc::new(runner));
        }
        self.services.written(self.services.store.keep_history(&settings.accounting, self.services.now()));
        self.settings = settings;
        // The next job finds out whether the new settings have mended it.
        self.services.health.problems.clear_all(ProblemKind::Cache);
        let moves: Vec<_> =
            self.jobs.iter().map(|(key, job)| (*key, self.lane_of(&job.lane, &job.fingerprint))).collect();
        for (key, lane) in moves {
            self.jobs.entry(key).and_modify(|job| job.lane = lane);
        }
        let projects: Vec<_> =
            self.lanes.values().filter_map(|lane| Some(lane.runner.pool.as_ref()?.shape.project.clone())).collect();
        projects.into_iter().for_each(|project| self.watch_project(project));
    }

    fn configure_lane(&mut self, runner: Arc<Runner>) {
        let lane = self.lanes.entry(runner.id.clone()).or_insert_with(|| Lane {
            runner: runner.clone(),
            is_retired: false,
            poller: Poller::new(),
            supply: Supply::default(),
            room: 0,
            hold: None,
            timetable: None,
            shape: None,
            image_uses: ImageUses::default(),
            surveyor: None,
        });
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
        // Even an unchanged pool is looked at anew, so that a reload finds a new image at once.
        lane.surveyor.take().iter().for_each(AbortHandle::abort);
        let survey = |pool| keep_surveying(self.services.clone(), self.events.clone(), runner.id.clone(), pool);
        lane.surveyor = lane.runner.pool.clone().map(|pool| self.tasks.spawn(survey(pool)));
    }

    /// A job follows its runner's token through a rename, and its runner's name through a change of token.
    pub(super) fn lane_of(&self, id: &str, token_fingerprint: &str) -> String {
        let same_token = |lane: &&Lane| !lane.is_retired && fingerprint(&lane.runner) == token_fingerprint;
        let lane = self.lanes.get(id).filter(same_token).or_else(|| self.lanes.values().find(same_token));
        lane.map_or(id, |lane| &lane.runner.id).into()
    }

    pub(super) fn surveyed(&mut self, id: &str, shape: &Shape, survey: Result<Arc<Survey>, String>) {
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

    pub(super) fn drop_finished_lanes(&mut self) {
        self.lanes.retain(|id, lane| {
            !lane.is_retired || lane.poller.open() > 0 || self.jobs.values().any(|job| job.lane == *id)
        });
    }
}
