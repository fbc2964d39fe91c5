//! `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;

use axum::{
    Router,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::get,
};
use tokio::net::TcpListener;

use crate::{manager::Health, metrics::Metrics};

pub async fn serve(listener: TcpListener, metrics: Metrics, health: Arc<Health>) -> std::io::Result<()> {
    let render = move || {
        let text = metrics.render().map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()));
        async { text.map(|text| ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text)) }
    };
    let probe = |check: fn(&Health) -> Result<(), String>| {
        let health = health.clone();
        get(move || async move {
            check(&health).map(|()| "ok\n").map_err(|why| (StatusCode::SERVICE_UNAVAILABLE, why + "\n"))
        })
    };
    let routes = Router::new()
        .route("/metrics", get(render))
        .route("/healthz", probe(Health::liveness))
        .route("/readyz", probe(Health::readiness));
    axum::serve(listener, routes).await
}
