//! `POST jobs/request`, with Workhorse's long polling in front of it.

use std::{sync::Arc, time::Instant};

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::Value;

use super::{Ledger, Record, Shared, Status, job, refusal};

pub(super) async fn request(State(shared): State<Arc<Shared>>, Json(body): Json<Value>) -> Response {
    let token = body["token"].as_str().unwrap_or_default();
    let mut queue_version = shared.queue_version.subscribe();
    let version = format!("version-{}", *queue_version.borrow_and_update());
    let long_poll = {
        let mut ledger = shared.ledger();
        let Some(runner) = ledger.runners.get_mut(token).filter(|runner| !runner.has_expired()) else {
            return refusal(StatusCode::FORBIDDEN, "Forbidden");
        };
        runner.meet(&body);
        runner.requests += 1;
        runner.last_request = body.clone();
        // gitlab-runner has sent one since 15.7. Distributions build older ones without a version.
        let is_old = body["info"]["version"]
            .as_str()
            .is_some_and(|version| version.starts_with("14.") || version == "development version");
        if !is_old
            && !body["system_id"]
                .as_str()
                .is_some_and(|id| id.len() == 14 && (id.starts_with("s_") || id.starts_with("r_")))
        {
            return ledger.complain("a job request has no valid system_id".into());
        }
        ledger.options.long_poll
    };
    let mut response = if body["last_update"] != version {
        match hand_out(&mut shared.ledger(), token, &body["info"]["features"]) {
            Some(payload) => (StatusCode::CREATED, Json(payload)).into_response(),
            None => (StatusCode::NO_CONTENT, [("x-gitlab-last-update", version)]).into_response(),
        }
    } else if long_poll.is_zero() {
        (StatusCode::NO_CONTENT, [("x-gitlab-last-update", version)]).into_response()
    } else {
        // A change and a timeout look the same: no job and no new version.
        let _held = Held::new(&shared, token);
        let _ = tokio::time::timeout(long_poll, queue_version.changed()).await;
        StatusCode::NO_CONTENT.into_response()
    };
    if !long_poll.is_zero() {
        response.headers_mut().insert("gitlab-ci-builds-polling", axum::http::HeaderValue::from_static("yes"));
    }
    response
}

fn hand_out(ledger: &mut Ledger, token: &str, features: &Value) -> Option<Value> {
    loop {
        let is_over = |id: &u64| ledger.jobs.iter().any(|other| other.id == *id && other.status.is_final());
        let is_ready = |record: &Record| {
            let is_for_this_runner = record.job.runner.as_ref().is_none_or(|only| only == token);
            record.status == Status::Pending && is_for_this_runner && record.job.needs.iter().all(is_over)
        };
        let index = ledger.jobs.iter().position(is_ready)?;
        let payload = job::payload(&ledger.jobs[index], &ledger.options.public_url, &ledger.jobs);
        let record = &mut ledger.jobs[index];
        if job::required_features(&payload).iter().any(|feature| features[feature] != true) {
            (record.status, record.failure_reason) = (Status::Failed, Some("runner_unsupported".into()));
            continue;
        }
        (record.status, record.runner, record.taken_at) = (Status::Running, Some(token.into()), Some(Instant::now()));
        let running = || ledger.jobs.iter().filter(|record| record.status.is_live());
        let own = running().filter(|record| record.runner.as_deref() == Some(token)).count();
        ledger.most_running_jobs = ledger.most_running_jobs.max(running().count());
        let runner = ledger.runners.get_mut(token)?;
        runner.most_running_jobs = runner.most_running_jobs.max(own);
        return Some(payload);
    }
}

/// Counts a held request until it is answered or its client hangs up.
struct Held<'a>(&'a Shared, &'a str);

impl<'a> Held<'a> {
    fn new(shared: &'a Shared, token: &'a str) -> Self {
        if let Some(runner) = shared.ledger().runners.get_mut(token) {
            runner.held_requests += 1;
            runner.most_held_requests = runner.most_held_requests.max(runner.held_requests);
        }
        Self(shared, token)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        if let Some(runner) = self.0.ledger().runners.get_mut(self.1) {
            runner.held_requests = runner.held_requests.saturating_sub(1);
        }
    }
}
