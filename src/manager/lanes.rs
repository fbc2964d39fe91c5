//! A lane is one `[[runners]]` entry at work. This file keeps the lanes in step with the config.

use std::{sync::Arc, time::Duration};

use sha2::{Digest, Sha256};
use tokio::{task::AbortHandle, time::sleep};
use tracing::{error, info};

use super::{
    Manager, Services,
    event::{Event, Events},
    poller::Poller,
    timetable::Timetable,
};
use crate::{
    cloud::{Cloud, Shape},
    config::{Runner, Settings},
    pool::{Hold, Supply},
    status::ProblemKind,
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
    image_check: Option<AbortHandle>,
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.image_check.iter().for_each(AbortHandle::abort);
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
            image_check: None,
        });
        let earlier = std::mem::replace(&mut lane.runner, runner.clone());
        lane.is_retired = false;
        lane.timetable = runner.pool.as_ref().map(|pool| Arc::new(Timetable::new(pool.policy.schedule.clone())));
        if (&earlier.token, &earlier.server) != (&runner.token, &runner.server) || lane.poller.problem.is_some() {
            lane.poller.start_over();
        }
        let shapes = [&earlier, &runner].map(|runner| runner.pool.as_ref().map(|pool| &pool.shape));
        if shapes[0] != shapes[1] || lane.image_check.is_none() {
            lane.image_check.take().iter().for_each(AbortHandle::abort);
            lane.supply = Supply::default();
            lane.supply.unusable = shapes[1].map(|_| CHECKING_IMAGE.into());
            let check = |shape: &Shape| {
                check_image(self.services.clone(), self.events.clone(), runner.id.clone(), shape.clone())
            };
            lane.image_check = shapes[1].map(|shape| self.tasks.spawn(check(shape)));
        }
    }

    /// A job follows its runner's token through a rename, and its runner's name through a change of token.
    pub(super) fn lane_of(&self, id: &str, token_fingerprint: &str) -> String {
        let same_token = |lane: &&Lane| !lane.is_retired && fingerprint(&lane.runner) == token_fingerprint;
        let lane = self.lanes.get(id).filter(same_token).or_else(|| self.lanes.values().find(same_token));
        lane.map_or(id, |lane| &lane.runner.id).into()
    }

    pub(super) fn image_checked(&mut self, id: &str, problem: Option<String>) {
        let Some(lane) = self.lanes.get_mut(id) else { return };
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

async fn check_image(services: Arc<Services>, events: Events, lane: String, shape: Shape) {
    let mut backoff = services.backoff(500, 30);
    let (mut was_usable, mut failures) = (false, 0);
    loop {
        let problem = services.cloud.check_image(&shape).await.err();
        let is_passing = problem.as_ref().is_some_and(|error| error.is_worth_repeating());
        failures = if problem.is_some() { failures + 1 } else { 0 };
        if !is_passing || (!was_usable && failures >= 3) {
            was_usable = problem.is_none();
            events
                .send(Event::ImageChecked { lane: lane.clone(), problem: problem.map(|error| error.to_string()) })
                .await;
        }
        if failures == 0 {
            backoff.reset();
            sleep(Duration::from_secs(900)).await;
        } else {
            backoff.wait().await;
        }
    }
}
