//! A line of the log as an event of the admin API.

use std::collections::BTreeMap;

use chrono::Utc;
use serde_json::Value;
use spotrunner_status::{Event, EventLevel};

use super::Fields;

const LONGEST_EVENT_TEXT: usize = 2000;

pub(super) fn event(level: EventLevel, Fields(fields): &Fields) -> Event {
    let text = |value: &Value| {
        value.as_str().map_or_else(|| value.to_string(), |text| text.chars().take(LONGEST_EVENT_TEXT).collect())
    };
    let mut details: BTreeMap<String, _> = fields.iter().map(|(key, value)| (key.to_string(), text(value))).collect();
    Event {
        id: 0,
        at: Utc::now(),
        level,
        message: details.remove("message").unwrap_or_default(),
        reason: ["reason", "cause", "error"].iter().find_map(|key| details.remove(*key)),
        pool: details.remove("pool"),
        builder: details.remove("builder"),
        job: details.remove("job").and_then(|id| id.parse().ok()),
        details,
    }
}
