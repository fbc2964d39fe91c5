//! One builder outside any pool, for `doctor --boot` or `bake`. It is ordered, booted and deleted by the task that all builders have.

use std::{sync::Arc, time::Duration};

use spotrunner_config::{Pool, Runner};
use spotrunner_link::Link;
use spotrunner_pool::{BuilderName, Placement};
use spotrunner_store::{BootPhase, BuilderEnd, BuilderRecord, EndKind};
use tokio::sync::mpsc;

use super::task::BuilderTask;
use crate::{
    Services,
    builder_handle::BuilderHandle,
    event::{BuilderNews, Event, Events},
};

/// Its VM is deleted by [`Trial::end`], or else by Compute Engine once its life is over.
pub struct Trial {
    pub name: BuilderName,
    services: Arc<Services>,
    handle: Arc<BuilderHandle>,
    events: mpsc::Receiver<Event>,
}

pub enum TrialNews {
    Passed(BootPhase, Duration),
    Ready(Arc<dyn Link>),
    Ended(BuilderEnd),
}

impl Trial {
    pub fn begin(services: Arc<Services>, runner: &Runner, pool: Pool, placement: Placement, life: Duration) -> Self {
        let record = BuilderRecord { slots: 1, ..services.new_builder(runner, &pool, placement, life) };
        let (name, handle) = (record.name.clone(), Arc::new(BuilderHandle::of_stored(&record)));
        let (sender, events) = mpsc::channel(64);
        let task = BuilderTask::new(services.clone(), Events(sender), record, handle.clone(), false).never_stopping();
        tokio::spawn(task.run(None, Some(Arc::new(Runner { pool: Some(pool), ..runner.clone() }))));
        Self { name, services, handle, events }
    }

    /// Safe to cancel.
    pub async fn news(&mut self) -> TrialNews {
        while let Some(event) = self.events.recv().await {
            match event {
                Event::Builder { news: BuilderNews::Passed(step, time), .. } => return TrialNews::Passed(step, time),
                Event::Builder { news: BuilderNews::Ready { link, .. }, .. } => return TrialNews::Ready(link),
                Event::Builder { news: BuilderNews::Ended(end), .. } => return TrialNews::Ended(end),
                _ => {}
            }
        }
        TrialNews::Ended(BuilderEnd::new(EndKind::Broken, "met a bug in spotrunner", self.services.now()))
    }

    /// Safe at any moment, and goes on for as long as it takes. True once the cloud says that there is no such VM.
    pub async fn end(&mut self) -> bool {
        self.handle.end(EndKind::Retired, "has served its purpose", self.services.now());
        // No store has it. Until here, even a builder that failed is kept, for its console.
        self.handle.end_is_stored.cancel();
        while let Some(event) = self.events.recv().await {
            if matches!(event, Event::Builder { news: BuilderNews::Gone, .. }) {
                return true;
            }
        }
        false
    }
}
