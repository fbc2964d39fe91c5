use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex},
};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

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
    /// Only those from this moment on.
    #[param(nullable = false)]
    pub since: Option<DateTime<Utc>>,
    /// At most this many; 100 by default, and never more than 10,000.
    #[param(maximum = 65535)]
    pub limit: Option<u16>,
}

impl EventFilter {
    pub const MOST_EVENTS: u16 = 10_000;

    pub fn most(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).min(Self::MOST_EVENTS).into()
    }

    /// No event with a lower id passes.
    pub fn first_id(&self) -> u64 {
        let by_time = self.since.map_or(0, |since| since.timestamp_micros().max(0).unsigned_abs());
        by_time.max(self.after.map_or(0, |after| after + 1))
    }

    /// Of those that pass, in order: the first after `after`, and otherwise the latest.
    pub fn cut<T>(&self, events: &mut Vec<T>) {
        let skipped = if self.after.is_some() { 0 } else { events.len().saturating_sub(self.most()) };
        events.drain(..skipped);
        events.truncate(self.most());
    }
}

/// The latest events. The history has the earlier ones.
#[derive(Clone, Default)]
pub struct EventLog(Arc<Mutex<VecDeque<Arc<Event>>>>);

impl EventLog {
    pub const CAPACITY: usize = 2000;

    /// Gives the event its id.
    pub fn record(&self, event: Event) {
        push(&mut self.0.lock().expect("nothing panics under this lock"), event);
    }

    /// Puts those of the last process before this one's, whose ids grow from theirs whatever the clock says.
    pub fn recall(&self, earlier: Vec<Event>) {
        let mut events = self.0.lock().expect("nothing panics under this lock");
        let own = std::mem::replace(&mut *events, earlier.into_iter().map(Arc::new).collect());
        own.into_iter().for_each(|event| push(&mut events, Arc::unwrap_or_clone(event)));
    }

    pub fn after(&self, id: u64) -> Vec<Arc<Event>> {
        let events = self.0.lock().expect("nothing panics under this lock");
        events.range(events.partition_point(|event| event.id <= id)..).cloned().collect()
    }

    /// Oldest first.
    pub fn find(&self, filter: &EventFilter) -> Found {
        // The manager logs under this lock, so the search happens outside it.
        let mut events = self.after(0);
        let oldest = events.first().filter(|_| events.len() == Self::CAPACITY).map(|oldest| oldest.id);
        events.retain(|event| {
            (filter.pool.is_none() || filter.pool == event.pool)
                && (filter.builder.is_none() || filter.builder == event.builder)
                && (filter.job.is_none() || filter.job == event.job)
                && event.id >= filter.first_id()
        });
        let wants_earlier = filter.after.is_some() || events.len() < filter.most();
        filter.cut(&mut events);
        let events = events.into_iter().map(Arc::unwrap_or_clone).collect();
        Found { events, more_before: oldest.filter(|oldest| wants_earlier && filter.first_id() < *oldest) }
    }
}

pub struct Found {
    pub events: Vec<Event>,
    /// The history may have more that belong in the answer, with ids below this.
    pub more_before: Option<u64>,
}

fn push(events: &mut VecDeque<Arc<Event>>, mut event: Event) {
    event.id = event.at.timestamp_micros().unsigned_abs().max(events.back().map_or(0, |last| last.id) + 1);
    if events.len() >= EventLog::CAPACITY {
        events.pop_front();
    }
    events.push_back(Arc::new(event));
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
        let jobs = |filter| log.find(&filter).events.iter().map(|event| event.job.unwrap()).collect::<Vec<_>>();
        assert_eq!(jobs(EventFilter { limit: Some(2), ..Default::default() }), [2498, 2499]);
        assert_eq!(jobs(EventFilter { limit: Some(2), after: Some(0), ..Default::default() }), [500, 501]);
        assert_eq!(jobs(EventFilter { after: Some(2499), ..Default::default() }), [2499]);
        let more_before = |filter| log.find(&filter).more_before;
        assert_eq!(more_before(EventFilter { job: Some(7), ..Default::default() }), Some(501));
        assert_eq!(more_before(EventFilter { job: Some(7), after: Some(600), ..Default::default() }), None);
        assert_eq!(more_before(EventFilter::default()), None);
        assert_eq!(jobs(EventFilter { job: Some(700), ..Default::default() }), [700]);
    }
}
