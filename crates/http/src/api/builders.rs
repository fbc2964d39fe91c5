//! Routes about builders.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Path, Query, State},
    http::StatusCode,
};
use serde::{Deserialize, Serialize};
use spotrunner_manager::{Change, Scope};
use spotrunner_status::{Builder, BuilderState};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Answer, Backend, Caller, ErrorResponse, Peer, Shared};

#[derive(Serialize, ToSchema)]
struct Builders {
    builders: Vec<Builder>,
}

#[derive(Deserialize, IntoParams)]
struct Named {
    /// The VM's name.
    name: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct Insistence {
    /// Delete it under its job, which then moves, runs again or fails, as after a preemption.
    force: Option<bool>,
}

pub fn routes() -> OpenApiRouter<Arc<Backend>> {
    OpenApiRouter::new()
        .routes(routes!(builders))
        .routes(routes!(builder, delete_builder))
        .routes(routes!(drain_builder, resume_builder))
}

/// Every builder, until Compute Engine says that it is gone.
#[utoipa::path(
    get, path = "/builders", tag = "builders",
    responses((status = OK, description = "The builders", body = Builders))
)]
async fn builders(State(backend): Shared) -> Answer<Builders> {
    Ok(Json(Builders { builders: backend.control.snapshot().await?.builders.clone() }))
}

/// One builder.
#[utoipa::path(
    get, path = "/builders/{name}", tag = "builders", params(Named),
    responses((status = OK, description = "The builder", body = Builder))
)]
async fn builder(State(backend): Shared, Path(Named { name }): Path<Named>) -> Answer<Builder> {
    Ok(Json(backend.control.snapshot().await?.builder(&name)?))
}

/// Deletes the builder. The pool replaces it if it needs one.
#[utoipa::path(
    delete, path = "/builders/{name}", tag = "builders", params(Named, Insistence),
    responses(
        (status = ACCEPTED, description = "It is being deleted", body = Builder),
        (status = CONFLICT, description = "It is running a job, and the delete was not forced"),
    )
)]
async fn delete_builder(
    State(backend): Shared,
    Extension(by): Caller,
    Path(Named { name }): Path<Named>,
    Query(Insistence { force }): Query<Insistence>,
) -> Result<(StatusCode, Json<Builder>), ErrorResponse> {
    let change = Change::DeleteBuilder { name: name.clone().into(), force: force.unwrap_or_default() };
    Ok((StatusCode::ACCEPTED, apply(&backend, by, &name, change).await?))
}

/// Gives it no new job, and deletes it once it has none.
#[utoipa::path(
    post, path = "/builders/{name}/drain", tag = "builders", params(Named),
    responses((status = OK, description = "The drain is stored", body = Builder))
)]
async fn drain_builder(
    State(backend): Shared,
    Extension(by): Caller,
    Path(Named { name }): Path<Named>,
) -> Answer<Builder> {
    apply(&backend, by, &name, Change::Drain(Scope::Builder(name.clone().into()))).await
}

/// Ends the builder's own drain.
#[utoipa::path(
    delete, path = "/builders/{name}/drain", tag = "builders", params(Named),
    responses(
        (status = OK, description = "It has no drain of its own", body = Builder),
        (status = CONFLICT, description = "It is being deleted already"),
    )
)]
async fn resume_builder(
    State(backend): Shared,
    Extension(by): Caller,
    Path(Named { name }): Path<Named>,
) -> Answer<Builder> {
    apply(&backend, by, &name, Change::Resume(Scope::Builder(name.clone().into()))).await
}

async fn apply(backend: &Backend, by: Peer, name: &str, change: Change) -> Answer<Builder> {
    let before = backend.control.snapshot().await?.builder(name);
    let after = backend.changed(change, by).await?.builder(name);
    // The change itself may have ended it already.
    Ok(Json(after.or_else(|_| before.map(|builder| Builder { state: BuilderState::Deleting, ..builder }))?))
}
