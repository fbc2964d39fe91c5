//! One `[[runners]]` entry at work.

use std::{collections::BTreeMap, sync::Arc};

use spotrunner_cloud::{Bake, Shape, Survey, Template};
use spotrunner_config::{Pool, Runner};
use spotrunner_pool::{BuilderName, Hold, Outdated, Supply};
use spotrunner_store::BuilderRecord;
use tokio::task::AbortHandle;
use tracing::{error, info, warn};

use super::{Bounds, Queueing, Streaks, Timetable, bake_trust::BakeTrust, image_uses::ImageUses, poller::Poller};
use crate::event::AttemptNews;

const ON_BASE_IMAGE: &str = "The pool boots from its base image";

pub struct RunnerState {
    pub config: Arc<Runner>,
    /// The pool before any survey, since each narrows it anew.
    pub configured_pool: Option<Pool>,
    /// It has left the config, and stays only for the jobs that it has taken.
    pub is_retired: bool,
    pub poller: Poller,
    pub supply: Supply,
    /// How many more jobs the pool can serve, by the last plan.
    pub room: u32,
    /// In builders, by the last plan.
    pub idle_target: u32,
    pub hold: Option<Hold>,
    /// The sizes that jobs wait for in vain, in a pool that has several.
    pub shortages: BTreeMap<String, Hold>,
    /// The shared builders that the last plan gave no more jobs, so that they can be replaced.
    pub closed: BTreeMap<BuilderName, Outdated>,
    pub timetable: Option<Arc<Timetable>>,
    /// That of a builder made now, once the pool is surveyed.
    pub fingerprint: Option<String>,
    pub image_uses: ImageUses,
    pub bake_trust: BakeTrust,
    pub queueing: Queueing,
    pub streaks: Streaks,
    pub(super) surveyor: Option<AbortHandle>,
}

impl RunnerState {
    pub(super) fn new(config: Arc<Runner>) -> Self {
        Self {
            configured_pool: config.pool.clone(),
            config,
            is_retired: false,
            poller: Poller::new(),
            supply: Supply::default(),
            room: 0,
            idle_target: 0,
            hold: None,
            shortages: BTreeMap::new(),
            closed: BTreeMap::new(),
            timetable: None,
            fingerprint: None,
            image_uses: ImageUses::default(),
            bake_trust: BakeTrust::default(),
            queueing: Queueing::default(),
            streaks: Streaks::default(),
            surveyor: None,
        }
    }

    pub(super) fn owns(&self, token_fingerprint: &str, executor: Option<&str>) -> bool {
        owns(&self.config, token_fingerprint, executor)
    }

    pub(super) fn goes_on_as(&self, config: &Runner) -> bool {
        owns(config, &self.config.token_fingerprint(), Some(self.config.executor()))
    }

    pub(super) fn reconfigure(&mut self, config: Arc<Runner>) {
        let earlier = std::mem::replace(&mut self.config, config.clone());
        (self.configured_pool, self.is_retired) = (config.pool.clone(), false);
        self.bake_trust = BakeTrust::default();
        // The next jobs find out whether the new settings have fixed it.
        (self.streaks.restores, self.streaks.saves) = Default::default();
        self.timetable = config.pool.as_ref().map(|pool| Arc::new(Timetable::new(pool.policy.schedule.clone())));
        if (&earlier.token, &earlier.server) != (&config.token, &config.server) || self.poller.problem.is_some() {
            self.poller.start_over();
        }
        let pools = earlier.pool.as_ref().zip(config.pool.as_ref());
        match pools.filter(|(old, new)| old.boots_like(new)).and_then(|(old, _)| old.survey.clone()) {
            Some(survey) => self.learn(survey),
            None => {
                (self.supply, self.fingerprint) = (Supply::default(), None);
                self.supply.unusable = config.pool.as_ref().map(|_| Hold::Surveying);
            }
        }
    }

    pub fn surveyed(&mut self, shape: &Shape, survey: Result<Arc<Survey>, String>) {
        // The config may have changed while the answer was on its way.
        if self.config.pool.as_ref().is_none_or(|pool| pool.shape != *shape) {
            return;
        }
        let (earlier, earlier_bake) = (self.image().map(String::from), self.bake().cloned());
        let survey = survey.map(|survey| self.bake_trust.apply_to(survey));
        let template = survey.as_ref().ok().and_then(|survey| survey.template.as_ref());
        let known = self.config.pool.as_ref().and_then(|pool| pool.survey.as_ref()?.template.as_ref());
        if let Some(part) = template.filter(|_| template != known).and_then(Template::exclusive_part) {
            warn!(pool = self.config.id.as_str(), "The pool is held to one VM, since its template has {part}");
        }
        let (problem, pool) = (survey.map(|survey| self.learn(survey)).err(), &self.config.id);
        if let Some((earlier, image)) = earlier.zip(self.image()).filter(|(earlier, image)| earlier != image) {
            info!(
                pool = pool.as_str(),
                reason = format!("{image} has taken the place of {earlier}"),
                "The pool has a new image"
            );
        }
        match self.bake().filter(|bake| Some(*bake) != earlier_bake.as_ref()) {
            Some(Ok(bake)) => info!(pool = pool.as_str(), image = bake.name, "The pool boots from a baked image"),
            Some(Err(reason)) => warn!(pool = pool.as_str(), reason, "{ON_BASE_IMAGE}"),
            None => {}
        }
        let unusable = problem.clone().map(Hold::Unusable);
        match problem {
            _ if unusable == self.supply.unusable => {}
            Some(error) => {
                error!(pool = pool.as_str(), error, "The pool can make no VM, and takes no job that would need one")
            }
            None => info!(pool = pool.as_str(), "The pool's image is usable"),
        }
        self.supply.unusable = unusable;
    }

    pub fn hear(&mut self, news: AttemptNews) {
        match news {
            AttemptNews::Placed(waited) => self.queueing.note_placed(waited),
            AttemptNews::Started(builder, images) => {
                self.streaks.note_start(builder.as_ref());
                if self.config.pool.is_some() && !images.is_empty() {
                    self.image_uses.note(images);
                }
            }
            AttemptNews::FalseStart(builder, start) => self.streaks.note_false_start(builder, *start),
            AttemptNews::UsedCaches(used) => self.streaks.note_caches(used),
        }
    }

    /// The counts are of the jobs that count towards the bounds: its own, and all runners'.
    pub fn note_load(&mut self, own: u32, in_all: u32, concurrent: u32) {
        self.queueing.note_bounds(Bounds {
            concurrent: Some(concurrent).filter(|most| in_all >= *most),
            limit: self.config.limit.filter(|most| own >= *most),
            most_vms: if let (Some(Hold::Limit(most)), 0) = (&self.hold, self.room) { Some(*most) } else { None },
        });
    }

    /// What a builder made now boots from.
    pub fn image(&self) -> Option<&str> {
        let survey = self.survey()?;
        survey.usable_bake().map(|bake| bake.name.as_str()).or(survey.image.as_deref())
    }

    pub fn bake(&self) -> Option<&Result<Bake, String>> {
        self.survey()?.bake.as_ref()
    }

    pub fn is_from_its_bake(&self, record: &BuilderRecord) -> bool {
        matches!(self.bake(), Some(Ok(bake)) if record.image.as_ref() == Some(&bake.name))
    }

    /// For a builder that was refused or did not boot. True if that is put down to a bake that the pool has left.
    pub fn blames_bake(&mut self, record: &BuilderRecord, was_refused: bool, cause: &str) -> bool {
        if self.bake_trust.has_set_aside(record.image.as_deref()) {
            return true;
        }
        let Some((survey, name)) = self.survey().cloned().zip(record.image.as_ref()) else { return false };
        if !self.is_from_its_bake(record) || !self.bake_trust.failed(name, was_refused, cause) {
            return false;
        }
        warn!(pool = self.config.id.as_str(), reason = self.bake_trust.fault(), "{ON_BASE_IMAGE}");
        let survey = self.bake_trust.apply_to(survey);
        self.learn(survey);
        self.supply.forget_failed_boots();
        true
    }

    fn survey(&self) -> Option<&Arc<Survey>> {
        self.config.pool.as_ref()?.survey.as_ref()
    }

    /// Only a known difference counts: records of earlier releases, and pools not yet surveyed, have none.
    pub fn outdated(&self, record: &BuilderRecord) -> Option<Outdated> {
        let differs =
            |made: &Option<String>, now: Option<&str>| made.as_ref().zip(now).is_some_and(|(made, now)| made != now);
        match differs(&record.fingerprint, self.fingerprint.as_deref()) {
            true => Some(Outdated::Shape),
            false => differs(&record.image, self.image()).then_some(Outdated::Image),
        }
    }

    fn learn(&mut self, survey: Arc<Survey>) {
        let pool = self.configured_pool.as_ref().map(|pool| pool.surveyed(survey));
        self.fingerprint = pool.as_ref().and_then(Pool::fingerprint);
        self.config = Arc::new(Runner { pool, ..Runner::clone(&self.config) });
    }
}

impl Drop for RunnerState {
    fn drop(&mut self) {
        self.surveyor.iter().for_each(AbortHandle::abort);
    }
}

/// Entries may share a token, but a job that was taken for a container must never reach a shell.
fn owns(runner: &Runner, token_fingerprint: &str, executor: Option<&str>) -> bool {
    executor.is_none_or(|executor| executor == runner.executor()) && runner.has_had(token_fingerprint)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pool_gets_its_limit_back_when_its_template_loses_a_fixed_address() {
        let config = "[[runners]]\nurl = 'http://gitlab.test'\ntoken = 'glrt-token'\nexecutor = 'docker+machine'\nlimit = 9\n\
            machine = { MachineDriver = 'google', MachineOptions = ['google-project=builds'] }";
        let runner = spotrunner_config::parse(config, "config.toml".as_ref()).unwrap().settings.runners.remove(0);
        let (shape, mut state) = (runner.pool.as_ref().unwrap().shape.clone(), RunnerState::new(Arc::new(runner)));
        let limits = [json!({ "networkIP": "10.0.0.9" }), json!({})].map(|interface| {
            let template = Some(Template { id: 1, properties: json!({ "networkInterfaces": [interface] }) });
            state.surveyed(&shape, Ok(Arc::new(Survey { template, ..Default::default() })));
            state.config.pool.as_ref().unwrap().policy.limit
        });
        assert_eq!(limits, [Some(1), Some(9)]);
    }
}
