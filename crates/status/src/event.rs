use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

const MOST_EVENTS: usize = 2000;
const DEFAULT_LIMIT: u16 = 100;

/// A decision, fault or change. These are the log's lines from `info` up, whatever `log_level` says.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Grows with each event, across restarts too.
    pub id: u64,
    pub at: DateTime<Utc>,
    pub level: EventLevel,
    pub message: String,
    pub reason: Option<String>,
    pub pool: Option<String>,
    pub builder: Option<String>,
    pub job: Option<u64>,
    pub details: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EventLevel {
    Info,
    Warning,
    Error,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct EventFilter {
    pub pool: Option<String>,
    pub builder: Option<String>,
    #[param(maximum = 9007199254740991_u64)]
    pub job: Option<u64>,
    /// Only the events that follow the one with this id, from the oldest on.
    #[param(maximum = 9007199254740991_u64)]
    pub after: Option<u64>,
    /// At most this many; 100 by default. The manager remembers 2,000.
    #[param(maximum = 65535)]
    pub limit: Option<u16>,
}

/// The latest events since the manager started.
#[derive(Clone, Default)]
pub struct EventLog(Arc<Mutex<VecDeque<Arc<Event>>>>);

impl EventLog {
    /// Gives the event its id.
    pub fn record(&self, mut event: Event) {
        let mut events = self.0.lock().expect("nothing panics under this lock");
        event.id = event.at.timestamp_micros().unsigned_abs().max(events.back().map_or(0, |last| last.id + 1));
        if events.len() == MOST_EVENTS {
            events.pop_front();
        }
        events.push_back(Arc::new(event));
    }

    /// Oldest first.
    pub fn find(&self, filter: &EventFilter) -> Vec<Event> {
        // The manager logs under this lock, so the search happens outside it.
        let mut events = self.0.lock().expect("nothing panics under this lock").clone();
        events.retain(|event| {
            (filter.pool.is_none() || filter.pool == event.pool)
                && (filter.builder.is_none() || filter.builder == event.builder)
                && (filter.job.is_none() || filter.job == event.job)
                && Some(event.id) > filter.after
        });
        let limit = filter.limit.unwrap_or(DEFAULT_LIMIT).into();
        let skipped = if filter.after.is_some() { 0 } else { events.len().saturating_sub(limit) };
        events.into_iter().skip(skipped).take(limit).map(Arc::unwrap_or_clone).collect()
    }
}

impl Event {
    /// The message with its reason, for people.
    pub fn sentence(&self) -> String {
        let mut sentence = self.message.clone();
        sentence.extend(self.reason.iter().map(|reason| format!(": {reason}")));
        sentence
    }

    /// What it concerns, and its details, as `key=value` words.
    pub fn facts(&self) -> String {
        let job = self.job.map(|job| job.to_string());
        let subjects = [("pool", &self.pool), ("builder", &self.builder), ("job", &job)];
        let subjects = subjects.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        let details = self.details.iter().map(|(key, value)| (key.as_str(), value));
        subjects.chain(details).map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_the_latest_and_a_follower_misses_none_of_them() {
        let log = EventLog::default();
        for job in 0..2500 {
            log.record(Event {
                id: 0,
                at: DateTime::UNIX_EPOCH,
                level: EventLevel::Info,
                message: String::new(),
                reason: None,
                pool: None,
                builder: None,
                job: Some(job),
                details: BTreeMap::new(),
            });
        }
        let jobs = |filter| log.find(&filter).iter().map(|event| event.job.unwrap()).collect::<Vec<_>>();
        assert_eq!(jobs(EventFilter { limit: Some(2), ..Default::default() }), [2498, 2499]);
        assert_eq!(jobs(EventFilter { limit: Some(2), after: Some(0), ..Default::default() }), [500, 501]);
        assert_eq!(jobs(EventFilter { after: Some(2498), ..Default::default() }), [2499]);
        assert_eq!(jobs(EventFilter { job: Some(700), ..Default::default() }), [700]);
    }
}
