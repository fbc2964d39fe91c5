//! The routes that need no token.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use spotrunner_manager::Health;
use tokio::time::timeout;

use crate::{
    Backend,
    error_response::{ErrorResponse, Worded},
};

/// A stuck loop must not fail the scrape, which then shows the gauges as they last were.
const GAUGE_PATIENCE: Duration = Duration::from_secs(2);

pub fn routes() -> Router<Arc<Backend>> {
    let probe = |check: fn(&Health) -> Result<(), String>, word: &'static str| {
        get(async move |State(backend): State<Arc<Backend>>| {
            let unwell = |why| (StatusCode::SERVICE_UNAVAILABLE, Extension(Worded), why + "\n");
            check(&backend.health).map(|()| word).map_err(unwell)
        })
    };
    Router::new()
        .route("/healthz", probe(Health::liveness, "ok\n"))
        .route("/readyz", probe(Health::readiness, "ok\n"))
        // As in gitlab-runner it stays 200 through a drain, since a probe made for that one may restart the VM.
        .route("/health/ready", probe(Health::has_started, "ready\n"))
}

pub async fn metrics(State(backend): State<Arc<Backend>>) -> Result<impl IntoResponse, ErrorResponse> {
    if !matches!(timeout(GAUGE_PATIENCE, backend.control.snapshot()).await, Ok(Ok(_))) {
        backend.metrics.ready.set(0);
    }
    let text = backend.metrics.render();
    let text = text.map_err(|error| ErrorResponse::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}
