//! `/api/v4/runners`: registering, verifying and deleting runners, and resetting their tokens.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use chrono::{SecondsFormat, Utc};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{GitLab, Ledger, Runner, Shared, header, refusal};

const SHORTEST_TIMEOUT: i64 = 600;

/// Answers with a refusal, or with what was asked for.
type Answer = Result<Response, Response>;

pub(super) async fn register(State(shared): State<Arc<Shared>>, Json(body): Json<Value>) -> Answer {
    let mut ledger = shared.ledger();
    let fits = |key, kind: fn(&Value) -> bool| body.get(key).is_none_or(kind);
    let is_well_typed = ["run_untagged", "locked", "paused"].iter().all(|key| fits(*key, Value::is_boolean))
        && ["description", "tag_list", "maintenance_note"].iter().all(|key| fits(*key, Value::is_string))
        && fits("maximum_timeout", Value::is_i64)
        && fits("access_level", |level| level == "not_protected" || level == "ref_protected");
    if !is_well_typed {
        return Err(ledger.complain(format!("a registration has a field of the wrong kind: {body}")));
    }
    if !ledger.options.allows_registration {
        return Err(refusal(StatusCode::GONE, "Gone - runner registration disallowed"));
    }
    if body["token"] != GitLab::REGISTRATION_TOKEN {
        return Err(refusal(StatusCode::FORBIDDEN, "Forbidden - invalid token supplied"));
    }
    let invalid = |fields| Err((StatusCode::BAD_REQUEST, Json(json!({ "message": fields }))).into_response());
    if body["maximum_timeout"].as_i64().is_some_and(|seconds| seconds < SHORTEST_TIMEOUT) {
        return invalid(json!({ "maximum_timeout": ["needs to be at least 10 minutes"] }));
    }
    if body["run_untagged"] == false && body["tag_list"].as_str().is_none_or(str::is_empty) {
        return invalid(json!({ "tags_list": ["can not be empty when runner is not allowed to pick untagged jobs"] }));
    }
    let runner = Runner { registration: body, ..ledger.new_runner() };
    Ok((StatusCode::CREATED, Json(ledger.give_token("glrtr-", runner))).into_response())
}

pub(super) async fn verify(State(shared): State<Arc<Shared>>, Json(body): Json<Value>) -> Answer {
    let mut ledger = shared.ledger();
    let runner = authenticate(&mut ledger, &body)?;
    runner.meet(&body);
    Ok(Json(json!({ "id": runner.id, "token": body["token"], "token_expires_at": expiry(runner) })).into_response())
}

pub(super) async fn delete(State(shared): State<Arc<Shared>>, Json(body): Json<Value>) -> Answer {
    let mut ledger = shared.ledger();
    let id = authenticate(&mut ledger, &body)?.id;
    ledger.runners.retain(|_, runner| runner.id != id);
    Ok(StatusCode::NO_CONTENT.into_response())
}

pub(super) async fn delete_manager(State(shared): State<Arc<Shared>>, Json(body): Json<Value>) -> Answer {
    let mut ledger = shared.ledger();
    let Some(system_id) = body["system_id"].as_str() else {
        return Err(ledger.complain("a manager is deleted without its system_id".into()));
    };
    match authenticate(&mut ledger, &body)?.managers.remove(system_id) {
        true => Ok(StatusCode::NO_CONTENT.into_response()),
        false => Err(refusal(StatusCode::NOT_FOUND, "Runner manager not found")),
    }
}

pub(super) async fn reset(State(shared): State<Arc<Shared>>, Json(body): Json<Value>) -> Answer {
    let mut ledger = shared.ledger();
    let id = authenticate(&mut ledger, &body)?.id;
    ledger.reset(id)
}

pub(super) async fn reset_as_user(
    State(shared): State<Arc<Shared>>,
    Path(id): Path<u64>,
    headers: HeaderMap,
) -> Answer {
    match header(&headers, "private-token") {
        GitLab::OWNERS_ACCESS_TOKEN => shared.ledger().reset(id),
        _ => Err(refusal(StatusCode::UNAUTHORIZED, "Unauthorized")),
    }
}

fn authenticate<'a>(ledger: &'a mut Ledger, body: &Value) -> Result<&'a mut Runner, Response> {
    let runner = ledger.runners.get_mut(body["token"].as_str().unwrap_or_default());
    runner.filter(|runner| !runner.has_expired()).ok_or_else(|| refusal(StatusCode::FORBIDDEN, "Forbidden"))
}

fn expiry(runner: &Runner) -> Option<String> {
    runner.token_expires_at.map(|time| time.to_rfc3339_opts(SecondsFormat::Millis, true))
}

impl Runner {
    /// GitLab records a manager, and what it can do, at its first call.
    pub(super) fn meet(&mut self, body: &Value) {
        if self.managers.insert(body["system_id"].as_str().unwrap_or("<legacy>").into()) {
            self.cancels_gracefully = body["info"]["features"]["cancel_gracefully"] == true;
        }
    }

    pub(super) fn has_expired(&self) -> bool {
        self.token_expires_at.is_some_and(|time| time <= Utc::now())
    }
}

impl Ledger {
    pub(super) fn new_runner(&mut self) -> Runner {
        self.runners_made += 1;
        let token_expires_at = self.options.token_lifetime.map(|lifetime| Utc::now() + lifetime);
        Runner { id: self.runners_made, token_expires_at, ..Runner::default() }
    }

    fn reset(&mut self, id: u64) -> Answer {
        let found = self.runners.extract_if(.., |_, runner| runner.id == id).next();
        let (old, mut runner) = found.ok_or_else(|| refusal(StatusCode::NOT_FOUND, "Runner Not Found"))?;
        runner.token_expires_at = self.options.token_lifetime.map(|lifetime| Utc::now() + lifetime);
        let mut answer = self.give_token(if old.starts_with("glrt-") { "glrt-" } else { "glrtr-" }, runner);
        answer.as_object_mut().map(|fields| fields.remove("id"));
        let renamed = self.jobs.iter_mut().flat_map(|job| [&mut job.runner, &mut job.job.runner]).flatten();
        renamed.filter(|token| **token == old).for_each(|token| *token = answer["token"].as_str().unwrap_or("").into());
        Ok((StatusCode::CREATED, Json(answer)).into_response())
    }

    fn give_token(&mut self, prefix: &str, runner: Runner) -> Value {
        let token = format!("{prefix}{}", Uuid::new_v4().simple());
        let answer = json!({ "id": runner.id, "token": token, "token_expires_at": expiry(&runner) });
        self.runners.insert(token, runner);
        answer
    }
}
