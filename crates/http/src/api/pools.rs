//! Routes about pools.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    body::Bytes,
    extract::{Path, State},
    http::StatusCode,
};
use serde::{Deserialize, Serialize};
use spotrunner_manager::{Change, Scope};
use spotrunner_status::{Override, Pool};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Answer, Backend, Caller, ErrorResponse, Peer, Shared};

#[derive(Serialize, ToSchema)]
struct Pools {
    pools: Vec<Pool>,
}

#[derive(Deserialize, IntoParams)]
struct Named {
    /// The pool's id.
    pool: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Scale {
    #[schema(value_type = u32, maximum = 10000)]
    idle_count: f64,
    /// Without it, the override lasts until it is cleared.
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 31622400)]
    expires_in_seconds: Option<f64>,
}

pub fn routes() -> OpenApiRouter<Arc<Backend>> {
    OpenApiRouter::new()
        .routes(routes!(pools))
        .routes(routes!(pool))
        .routes(routes!(scale, clear_scale))
        .routes(routes!(drain_pool, resume_pool))
}

/// Every runner of the config.
#[utoipa::path(get, path = "/pools", tag = "pools", responses((status = OK, description = "The pools", body = Pools)))]
async fn pools(State(backend): Shared) -> Answer<Pools> {
    Ok(Json(Pools { pools: backend.control.snapshot().await?.pools() }))
}

/// One pool.
#[utoipa::path(
    get, path = "/pools/{pool}", tag = "pools", params(Named),
    responses((status = OK, description = "The pool", body = Pool))
)]
async fn pool(State(backend): Shared, Path(Named { pool }): Path<Named>) -> Answer<Pool> {
    Ok(Json(backend.control.snapshot().await?.pool(&pool)?))
}

/// Overrides the idle count, whatever the schedule says. `limit` and `IdleTime` still hold.
#[utoipa::path(
    put, path = "/pools/{pool}/scale", tag = "pools", params(Named), request_body = Scale,
    responses(
        (status = OK, description = "The override is stored", body = Pool),
        (status = CONFLICT, description = "The runner has no builders, or has left the config"),
        (status = UNPROCESSABLE_ENTITY, description = "A field is missing, unknown or out of range"),
    )
)]
async fn scale(
    State(backend): Shared,
    Extension(by): Caller,
    Path(Named { pool }): Path<Named>,
    body: Bytes,
) -> Answer<Pool> {
    let (idle_count, lasts) = read_scale(&body)?;
    apply(&backend, by, &pool, Change::Scale { pool: pool.clone().into(), idle_count, lasts }).await
}

/// Whatever the content type, since `curl -d` calls everything a form.
fn read_scale(body: &[u8]) -> Result<(u32, Option<Duration>), ErrorResponse> {
    let refuse = |status, cause: &dyn std::fmt::Display| {
        ErrorResponse::new(
            status,
            format!(r#"{cause}; send JSON such as {{"idle_count": 3, "expires_in_seconds": 7200}}"#),
        )
    };
    let invalid = |cause: &dyn std::fmt::Display| refuse(StatusCode::UNPROCESSABLE_ENTITY, cause);
    let fields: serde_json::Map<_, _> =
        serde_json::from_slice(body).map_err(|error| refuse(StatusCode::BAD_REQUEST, &error))?;
    let scale: Scale = serde_path_to_error::deserialize(fields).map_err(|error| invalid(&error))?;
    // To JSON Schema, 3.0 is an integer too.
    let whole = |name: &str, number: f64, least: u32, most: u32| {
        let fits = number.fract() == 0.0 && (f64::from(least)..=f64::from(most)).contains(&number);
        fits.then_some(number as u32)
            .ok_or_else(|| invalid(&format!("{name} must be a whole number from {least} to {most}")))
    };
    let seconds =
        scale.expires_in_seconds.map(|seconds| whole("expires_in_seconds", seconds, 1, Override::MOST_SECONDS));
    let lasts = seconds.transpose()?.map(|seconds| Duration::from_secs(seconds.into()));
    Ok((whole("idle_count", scale.idle_count, 0, Override::MOST_IDLE)?, lasts))
}

/// Clears the override.
#[utoipa::path(
    delete, path = "/pools/{pool}/scale", tag = "pools", params(Named),
    responses((status = OK, description = "The config decides again", body = Pool))
)]
async fn clear_scale(State(backend): Shared, Extension(by): Caller, Path(Named { pool }): Path<Named>) -> Answer<Pool> {
    apply(&backend, by, &pool, Change::ClearScale { pool: pool.clone().into() }).await
}

/// Takes no new jobs for this runner, lets those taken finish, and deletes its builders.
#[utoipa::path(
    post, path = "/pools/{pool}/drain", tag = "pools", params(Named),
    responses((status = OK, description = "The drain is stored", body = Pool))
)]
async fn drain_pool(State(backend): Shared, Extension(by): Caller, Path(Named { pool }): Path<Named>) -> Answer<Pool> {
    apply(&backend, by, &pool, Change::Drain(Scope::Pool(pool.clone().into()))).await
}

/// Ends the pool's own drain. One of the whole manager stays.
#[utoipa::path(
    delete, path = "/pools/{pool}/drain", tag = "pools", params(Named),
    responses((status = OK, description = "The pool has no drain of its own", body = Pool))
)]
async fn resume_pool(State(backend): Shared, Extension(by): Caller, Path(Named { pool }): Path<Named>) -> Answer<Pool> {
    apply(&backend, by, &pool, Change::Resume(Scope::Pool(pool.clone().into()))).await
}

async fn apply(backend: &Backend, by: Peer, pool: &str, change: Change) -> Answer<Pool> {
    Ok(Json(backend.changed(change, by).await?.pool(pool)?))
}
