//! One builder outside any pool, for `doctor --boot`. It is ordered, booted and deleted by the task that all builders have.

use std::{sync::Arc, time::Duration};

use spotrunner_config::{Pool, Runner};
use spotrunner_link::Link;
use spotrunner_pool::Placement;
use spotrunner_store::{Loss, LossKind};
use tokio::sync::mpsc;

use crate::{
    Services,
    builder::{Fate, Keeper},
    event::{BuilderNews, Event, Events},
};

/// Its VM is deleted by [`Trial::end`], or else by Compute Engine once its life is over.
pub struct Trial {
    pub name: String,
    services: Arc<Services>,
    fate: Arc<Fate>,
    events: mpsc::Receiver<Event>,
}

pub enum TrialNews {
    Passed(&'static str, Duration),
    Ready(Arc<dyn Link>),
    Lost(Loss),
}

impl Trial {
    pub fn begin(services: Arc<Services>, runner: &Runner, pool: Pool, placement: Placement, life: Duration) -> Self {
        let record = services.new_builder(runner, &pool, placement, life);
        let (name, fate) = (record.name.clone(), Arc::new(Fate::default()));
        // No store has it.
        fate.note_stored();
        let (sender, events) = mpsc::channel(64);
        let keeper = Keeper::new(services.clone(), Events(sender), record, fate.clone(), false);
        tokio::spawn(keeper.run(None, Some(Arc::new(Runner { pool: Some(pool), ..runner.clone() }))));
        Self { name, services, fate, events }
    }

    /// Safe to cancel.
    pub async fn news(&mut self) -> TrialNews {
        while let Some(event) = self.events.recv().await {
            match event {
                Event::Builder { news: BuilderNews::Passed(step, time), .. } => return TrialNews::Passed(step, time),
                Event::Builder { news: BuilderNews::Ready(_, link), .. } => return TrialNews::Ready(link),
                Event::Builder { news: BuilderNews::Lost(loss), .. } => return TrialNews::Lost(loss),
                _ => {}
            }
        }
        TrialNews::Lost(Loss {
            kind: LossKind::Broken,
            cause: "met a bug in spotrunner".into(),
            at: self.services.now(),
        })
    }

    /// Safe at any moment, and goes on for as long as it takes. True once the cloud says that there is no such VM.
    pub async fn end(&mut self) -> bool {
        self.fate.lose(LossKind::Retired, "has served its purpose", self.services.now());
        while let Some(event) = self.events.recv().await {
            if matches!(event, Event::Builder { news: BuilderNews::Gone, .. }) {
                return true;
            }
        }
        false
    }
}
