//! The few facts about a job that the manager needs to place, supervise and report it.

use std::{fmt, time::Duration};

use serde::{
    Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value, value::RawValue};

use crate::{
    Secret,
    payload::{DEFAULT_TIMEOUT_SECONDS, PROTECTED_VARIABLE, is_protected},
};

/// Compute Engine ends a VM after at most 120 days, and GitLab caps timeouts at a month.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(100 * 86_400);
const LONGEST_NAME: usize = 255;
/// The fields that a ticket is made from. A job's author has no say in their size.
const FIELDS: [&str; 6] = ["id", "token", "job_info", "git_info", "runner_info", "features"];
pub const SIZE_VARIABLE: &str = "SPOTRUNNER_SIZE";
pub const HOLD_VARIABLE: &str = "SPOTRUNNER_HOLD_ON_FAILURE";
const VARIABLES: [&str; 4] = [PROTECTED_VARIABLE, "SPOTRUNNER_RERUN", SIZE_VARIABLE, HOLD_VARIABLE];
/// As a tree, JSON takes many times the memory of its text.
const LARGEST_VARIABLE: usize = 1024;

/// Read leniently, so that a job whose payload is otherwise unreadable can still be failed with a reason.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub id: u64,
    pub token: Secret,
    pub name: String,
    /// The branch or tag.
    pub reference: String,
    pub project_id: u64,
    pub project_path: String,
    /// From the repository's address, since a job can set its own `CI_PROJECT_URL`.
    pub project_url: Option<String>,
    /// A server too old to say counts as unprotected, unless its variables say otherwise.
    pub protected: bool,
    pub timeout: Duration,
    pub queued_for: Option<Duration>,
    pub queue: Option<Queue>,
    /// How many jobs the project has on shared runners, as GitLab words it: `0` to `4`, `5+` or `+Inf`.
    pub project_jobs_running: String,
    pub failure_reasons: Vec<String>,
    /// The value of `SPOTRUNNER_RERUN`.
    pub rerun: Option<String>,
    /// That of `SPOTRUNNER_SIZE`, or empty.
    pub size: String,
    /// That of `SPOTRUNNER_HOLD_ON_FAILURE`, or empty.
    pub hold: String,
}

/// GitLab's queue when it handed the job out.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    pub size: u32,
    pub depth: u32,
}

impl Ticket {
    /// GitLab sends the id and the token first, so this much of a payload gives a ticket.
    pub const HEAD_BYTES: usize = 256 * 1024;

    /// `None` when the payload lacks the id or token without which GitLab cannot be told anything.
    /// One that is cut short or damaged is read as far as it goes.
    pub fn read(payload: &[u8]) -> Option<Self> {
        let mut fields = Map::new();
        let _ = serde_json::Deserializer::from_slice(payload).deserialize_map(Gleaner(&mut fields));
        let json = Value::Object(fields);
        let list = |pointer: &str| json.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let variable = |key: &str| list("/variables").rfind(|entry| entry["key"] == key)?["value"].as_str();
        let protection = list("/variables").find(|entry| entry["key"] == PROTECTED_VARIABLE);
        let timeout = json["runner_info"]["timeout"].as_u64().filter(|seconds| *seconds > 0);
        let text =
            |value: &Value, longest| value.as_str().unwrap_or_default().chars().take(longest).collect::<String>();
        let count = |key: &str| u32::try_from(json["job_info"][key].as_u64()?).ok();
        let repository = json["git_info"]["repo_url"].as_str().and_then(|url| url::Url::parse(url).ok());
        let repository = repository.filter(|url| matches!(url.scheme(), "http" | "https"));
        let path = repository.as_ref().map_or("", |url| url.path().trim_end_matches(".git").trim_matches('/'));
        Some(Self {
            name: text(&json["job_info"]["name"], LONGEST_NAME),
            reference: text(&json["git_info"]["ref"], LONGEST_NAME),
            project_path: path.into(),
            project_url: repository.as_ref().map(|url| format!("{}/{path}", url.origin().ascii_serialization())),
            queue: count("queue_size").zip(count("queue_depth")).map(|(size, depth)| Queue { size, depth }),
            project_jobs_running: text(&json["job_info"]["project_jobs_running_on_instance_runners_count"], 4),
            id: json["id"].as_u64()?,
            token: json["token"].as_str()?.into(),
            project_id: json["job_info"]["project_id"].as_u64().unwrap_or(0),
            protected: is_protected(
                json["git_info"]["protected"].as_bool(),
                protection.and_then(|it| it["value"].as_str()),
            ),
            timeout: timeout
                .map_or(Duration::from_secs(DEFAULT_TIMEOUT_SECONDS), Duration::from_secs)
                .min(LONGEST_TIMEOUT),
            queued_for: json["job_info"]["time_in_queue_seconds"]
                .as_f64()
                .and_then(|s| Duration::try_from_secs_f64(s).ok()),
            failure_reasons: list("/features/failure_reasons").filter_map(Value::as_str).map(String::from).collect(),
            rerun: variable("SPOTRUNNER_RERUN").map(String::from),
            hold: variable(HOLD_VARIABLE).unwrap_or_default().into(),
            size: variable(SIZE_VARIABLE).unwrap_or_default().into(),
        })
    }
}

/// Keeps the wanted fields as it meets them, so that an error further on loses none.
struct Gleaner<'a>(&'a mut Map<String, Value>);

impl<'de> Visitor<'de> for Gleaner<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a job")
    }

    fn visit_map<Fields: MapAccess<'de>>(self, mut fields: Fields) -> Result<(), Fields::Error> {
        while let Some((name, text)) = fields.next_entry::<String, &RawValue>()? {
            if name == "variables" {
                self.0.insert(name, text.deserialize_seq(WantedVariables).unwrap_or_default().into());
            } else if FIELDS.contains(&name.as_str()) && text.get().len() <= Ticket::HEAD_BYTES {
                self.0.insert(name, tree(text));
            }
        }
        Ok(())
    }
}

/// Keeps the first and the last definition of each, however long the list is.
struct WantedVariables;

#[derive(serde::Deserialize)]
struct Named<'a> {
    key: &'a str,
}

impl<'de> Visitor<'de> for WantedVariables {
    type Value = Vec<Value>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list of variables")
    }

    fn visit_seq<Entries: SeqAccess<'de>>(self, mut entries: Entries) -> Result<Vec<Value>, Entries::Error> {
        let mut kept: Vec<Value> = Vec::new();
        while let Some(text) = entries.next_element::<&RawValue>()? {
            let entry = match text.get().len() {
                ..=LARGEST_VARIABLE => tree(text),
                // It is no size's name, and must not pass for none.
                _ if serde_json::from_str(text.get()).is_ok_and(|Named { key }| key == SIZE_VARIABLE) => {
                    serde_json::json!({ "key": SIZE_VARIABLE, "value": "…" })
                }
                _ => continue,
            };
            if VARIABLES.iter().any(|key| entry["key"] == *key) {
                match kept.iter_mut().filter(|other| other["key"] == entry["key"]).nth(1) {
                    Some(later) => *later = entry,
                    None => kept.push(entry),
                }
            }
        }
        Ok(kept)
    }
}

fn tree(text: &RawValue) -> Value {
    serde_json::from_str(text.get()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAYLOAD: &str = r#"{"id":7,"token":"t","runner_info":{"timeout":60},"steps":STEPS,
        "variables":[{"key":"SPOTRUNNER_RERUN","value":"never"},null,{"key":"SPOTRUNNER_RERUN","value":"always"}]}"#;

    #[test]
    fn any_nesting_leaves_the_ticket_whole() {
        let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
        let ticket = Ticket::read(PAYLOAD.replace("STEPS", &deep).as_bytes()).unwrap();
        assert_eq!((ticket.id, ticket.timeout.as_secs(), ticket.rerun.as_deref()), (7, 60, Some("always")));
    }

    #[test]
    fn of_many_definitions_only_the_first_and_the_last_are_kept() {
        let define = |value: u32| serde_json::json!({"key": "SPOTRUNNER_RERUN", "value": value});
        let list = serde_json::value::to_raw_value(&(0..1000).map(define).collect::<Value>()).unwrap();
        assert_eq!(list.deserialize_seq(WantedVariables).unwrap(), [define(0), define(999)]);
    }

    #[test]
    fn a_payload_that_is_cut_after_its_token_can_still_be_reported() {
        let payload = PAYLOAD.replace("STEPS", "[]");
        let shortest = r#"{"id":7,"token":"t""#.len();
        for length in 0..=payload.len() {
            let found = Ticket::read(&payload.as_bytes()[..length]).map(|it| (it.id, it.token));
            assert_eq!(found, (length >= shortest).then(|| (7, "t".into())), "{length}");
        }
    }
}
