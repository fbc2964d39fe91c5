//! The table of runners, kept in step with the config.
//!
//! A runner is known by its token. Its id only labels it, and may pass to another when the file changes.

mod bake_trust;
mod image_uses;
mod ownership;
mod poller;
mod queueing;
mod state;
mod streaks;
mod surveying;
mod timetable;

use std::{collections::BTreeMap, sync::Arc};

pub use image_uses::most_used_images;
pub use queueing::{Bounds, Queueing};
use spotrunner_cloud::Cloud;
use spotrunner_config::Runner;
use spotrunner_pool::RunnerId;
use spotrunner_store::JobKey;
pub use state::RunnerState;
pub use streaks::{Blame, FalseStart, Streaks};
pub use timetable::Timetable;
use tokio::task::AbortHandle;

use crate::{Services, tasks::Tasks};

pub struct Runners {
    services: Arc<Services>,
    by_id: BTreeMap<RunnerId, RunnerState>,
}

impl Runners {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, by_id: BTreeMap::new() }
    }

    pub fn get(&self, id: &RunnerId) -> Option<&RunnerState> {
        self.by_id.get(id)
    }

    pub fn get_mut(&mut self, id: &RunnerId) -> Option<&mut RunnerState> {
        self.by_id.get_mut(id)
    }

    /// `None` if the runner is gone.
    pub fn config(&self, id: &RunnerId) -> Option<Arc<Runner>> {
        self.get(id).map(|runner| runner.config.clone())
    }

    pub fn iter(&self) -> impl Iterator<Item = &RunnerState> + Clone {
        self.by_id.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut RunnerState> {
        self.by_id.values_mut()
    }

    pub fn ids(&self) -> impl Iterator<Item = &RunnerId> {
        self.by_id.keys()
    }

    /// A runner stays for as long as it has a request open, though its id may change.
    pub fn with_request(&mut self, request: JobKey) -> Option<&mut RunnerState> {
        self.by_id.values_mut().find(|runner| runner.poller.has_open(request))
    }

    pub fn open_requests(&self) -> u32 {
        self.iter().map(|runner| runner.poller.open()).sum()
    }

    /// Leaves out those that a long-polling GitLab seems to hold.
    pub fn hopeful_requests(&self) -> u32 {
        self.iter().map(|runner| runner.poller.hopeful()).sum()
    }

    /// Returns each earlier runner's id from now on.
    pub fn configure(&mut self, configs: Vec<Runner>, tasks: &mut Tasks) -> BTreeMap<RunnerId, RunnerId> {
        configs.iter().flat_map(|config| &config.pool).for_each(|it| self.services.cloud.use_credentials_of(&it.shape));
        let (mut earlier, mut new_ids) = (std::mem::take(&mut self.by_id), BTreeMap::new());
        // Among entries that share a token, those that have kept their id choose first.
        let keeps_id = |config: &Runner| earlier.get(&config.id).is_some_and(|runner| runner.goes_on_as(config));
        let (unmoved, others): (Vec<_>, Vec<_>) = configs.into_iter().partition(keeps_id);
        for config in unmoved.into_iter().chain(others).map(Arc::new) {
            let heirs = earlier.iter().filter(|(_, runner)| runner.goes_on_as(&config)).map(|(id, _)| id);
            let heir = heirs.min_by_key(|id| **id != config.id).cloned();
            let runner = heir.as_ref().and_then(|id| earlier.remove(id));
            let mut runner = runner.unwrap_or_else(|| RunnerState::new(config.clone()));
            new_ids.extend(heir.map(|id| (id, config.id.clone())));
            runner.reconfigure(config);
            self.insert(runner, tasks);
        }
        for (id, mut runner) in earlier {
            runner.is_retired = true;
            runner.config = Arc::new(Runner { id: self.unused_id(&id), ..Runner::clone(&runner.config) });
            new_ids.insert(id, runner.config.id.clone());
            self.insert(runner, tasks);
        }
        new_ids
    }

    /// Forgets the runners that have left the config and have nothing more to do.
    pub fn drop_finished(&mut self, has_jobs: impl Fn(&RunnerId) -> bool) {
        self.by_id.retain(|id, runner| !runner.is_retired || runner.poller.open() > 0 || has_jobs(id));
    }

    fn insert(&mut self, mut runner: RunnerState, tasks: &mut Tasks) {
        // Even an unchanged pool is looked at anew, so that a reload finds a new image at once.
        runner.surveyor.take().iter().for_each(AbortHandle::abort);
        let survey = |events| surveying::keep_surveying(self.services.clone(), events, runner.config.clone());
        runner.surveyor = runner.config.pool.is_some().then(|| tasks.spawn(survey));
        self.by_id.insert(runner.config.id.clone(), runner);
    }
}
