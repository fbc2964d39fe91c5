//! Carries the log's events to the history, a second's worth at a time.

use std::sync::Arc;

use spotrunner_status::EventLog;

use crate::Services;

#[derive(Default)]
pub struct EventKeeper {
    last_saved: u64,
}

impl EventKeeper {
    pub fn recall(&mut self, services: &Services) {
        let earlier = services.store.latest_events(EventLog::CAPACITY as u16).unwrap_or_default();
        self.last_saved = earlier.last().map_or(0, |last| last.id);
        services.health.events.recall(earlier);
    }

    /// `None` if there is nothing new. A failure is not logged, since that would be another event.
    pub fn save(&mut self, services: &Arc<Services>) -> Option<impl Future<Output = ()> + use<>> {
        let (events, services) = (services.health.events.after(self.last_saved), services.clone());
        self.last_saved = events.last()?.id;
        Some(async move { drop(services.writer.in_database(move |store| store.put_events(&events)).await) })
    }
}
