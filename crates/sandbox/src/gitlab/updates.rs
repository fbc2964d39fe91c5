//! `PUT jobs/:id` and `PATCH jobs/:id/trace`.

use std::{sync::Arc, time::Instant};

use axum::{
    Json,
    extract::{Path, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use serde_json::Value;

use super::{Ledger, Record, Shared, Status, header, refusal};

const INTERVAL: &str = "x-gitlab-trace-update-interval";

pub(super) async fn state(State(shared): State<Arc<Shared>>, Path(id): Path<u64>, Json(body): Json<Value>) -> Response {
    let mut ledger = shared.ledger();
    let delays = ledger.options.final_state_delays;
    let job = match live_job(&mut ledger, id, body["token"].as_str().unwrap_or_default()) {
        Ok(job) => job,
        Err(refusal) => return *refusal,
    };
    let reported = match body["state"].as_str() {
        Some("running") => return [("job-status", job.status.name())].into_response(),
        Some("success") => Status::Success,
        Some("failed") => Status::Failed,
        other => return ledger.complain(format!("job {id}: {other:?} is not a state")),
    };
    job.final_states_received += 1;
    if job.final_states_received <= delays {
        return (StatusCode::ACCEPTED, [("job-status", job.status.name()), (INTERVAL, "1".into())]).into_response();
    }
    job.status = if job.status == Status::Canceling { Status::Canceled } else { reported };
    job.finished_at = Some(Instant::now());
    job.exit_code = body["exit_code"].as_i64();
    if reported == Status::Failed {
        job.failure_reason = Some(body["failure_reason"].as_str().unwrap_or("unknown_failure").into());
    }
    let response = [("job-status", job.status.name())].into_response();
    let (checksum, size) = (format!("crc32:{:08x}", crc32fast::hash(&job.trace)), job.trace.len());
    if !body["output"].is_null() && (body["output"]["checksum"] != checksum || body["output"]["bytesize"] != size) {
        ledger.complaints.push(format!("job {id}: the log has {size} bytes and {checksum}, not {}", body["output"]));
    }
    if ledger.jobs.iter().any(|other| other.job.needs.contains(&id)) {
        shared.wake_runners();
    }
    response
}

pub(super) async fn trace(
    State(shared): State<Arc<Shared>>,
    Path(id): Path<u64>,
    headers: HeaderMap,
    chunk: Bytes,
) -> Response {
    let mut ledger = shared.ledger();
    let interval = ledger.options.trace_interval_seconds;
    let job = match live_job(&mut ledger, id, header(&headers, "job-token")) {
        Ok(job) => job,
        Err(refusal) => return *refusal,
    };
    let interval = job.trace_interval_seconds.unwrap_or(interval).to_string();
    let range = header(&headers, "content-range");
    let first = range.split_once('-').and_then(|(first, last)| {
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        (last.checked_sub(first)?.checked_add(1)? == chunk.len()).then_some(first)
    });
    let Some(first) = first else {
        return ledger.complain(format!("job {id}: Content-Range {range:?} does not fit {} bytes", chunk.len()));
    };
    if first == job.trace.len() {
        job.trace.extend_from_slice(&chunk);
    }
    let is_stored = job.trace.get(first..) == Some(&chunk);
    let status = if is_stored { StatusCode::ACCEPTED } else { StatusCode::RANGE_NOT_SATISFIABLE };
    let range = format!("0-{}", job.trace.len());
    (status, [("range", range), ("job-status", job.status.name()), (INTERVAL, interval)]).into_response()
}

pub(super) fn live_job<'a>(ledger: &'a mut Ledger, id: u64, token: &str) -> Result<&'a mut Record, Box<Response>> {
    let forbidden = || refusal(StatusCode::FORBIDDEN, "Forbidden");
    let job = ledger.job(id).filter(|job| job.token == token).ok_or_else(forbidden)?;
    job.heard_from = true;
    match job.status.is_live() {
        true => Ok(job),
        false => Err(([("job-status", job.status.name())], forbidden()).into_response().into()),
    }
}
