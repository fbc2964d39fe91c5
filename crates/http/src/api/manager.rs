//! Routes about the manager as a whole.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Path, Query, State},
    http::StatusCode,
};
use chrono::Utc;
use serde::{Deserialize, Serialize};
use spotrunner_manager::{Change, Scope};
use spotrunner_status::{
    Configuration, Cost, CostFilter, Event, EventFilter, Job, JobStory, SizeFilter, SizeReport, Status,
};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{Answer, Backend, Caller, ErrorResponse, Shared};

/// The largest that every reader of JSON holds exactly.
const LARGEST_ID: u64 = (1 << 53) - 1;

#[derive(Serialize, ToSchema)]
struct Jobs {
    jobs: Vec<Job>,
}

#[derive(Serialize, ToSchema)]
struct Events {
    events: Vec<Event>,
}

#[derive(Deserialize, IntoParams)]
struct Numbered {
    /// GitLab's id for the job.
    #[param(maximum = 9007199254740991_u64)]
    id: u64,
}

pub fn routes() -> OpenApiRouter<Arc<Backend>> {
    OpenApiRouter::new()
        .routes(routes!(status))
        .routes(routes!(drain, resume))
        .routes(routes!(jobs))
        .routes(routes!(job))
        .routes(routes!(events))
        .routes(routes!(cost))
        .routes(routes!(sizes))
        .routes(routes!(reload))
}

/// Whether CI is healthy, and if not, what to do.
#[utoipa::path(get, path = "/status", tag = "manager", responses((status = OK, description = "The status", body = Status)))]
async fn status(State(backend): Shared) -> Answer<Status> {
    Ok(Json(backend.control.snapshot().await?.status.clone()))
}

/// Takes no new jobs, lets those taken finish, and deletes the builders.
#[utoipa::path(post, path = "/drain", tag = "manager", responses((status = OK, description = "The drain is stored", body = Status)))]
async fn drain(State(backend): Shared, Extension(by): Caller) -> Answer<Status> {
    Ok(Json(backend.changed(Change::Drain(Scope::Manager), by).await?.status.clone()))
}

/// Ends the manager's drain. Those of single pools and builders stay.
#[utoipa::path(delete, path = "/drain", tag = "manager", responses((status = OK, description = "It serves again", body = Status)))]
async fn resume(State(backend): Shared, Extension(by): Caller) -> Answer<Status> {
    Ok(Json(backend.changed(Change::Resume(Scope::Manager), by).await?.status.clone()))
}

/// The jobs in flight, oldest first.
#[utoipa::path(get, path = "/jobs", tag = "manager", responses((status = OK, description = "The jobs", body = Jobs)))]
async fn jobs(State(backend): Shared) -> Answer<Jobs> {
    Ok(Json(Jobs { jobs: backend.control.snapshot().await?.jobs.clone() }))
}

/// One job, in flight or past: its timeline, attempts, stages, caches, use, cost and events.
#[utoipa::path(
    get, path = "/jobs/{id}", tag = "manager", params(Numbered),
    responses((status = OK, description = "The job", body = JobStory))
)]
async fn job(State(backend): Shared, Path(Numbered { id }): Path<Numbered>) -> Answer<JobStory> {
    backend.story(id).await.map(Json)
}

/// Decisions, faults and changes, oldest first.
#[utoipa::path(
    get, path = "/events", tag = "manager", params(EventFilter),
    responses((status = OK, description = "The events", body = Events))
)]
async fn events(State(backend): Shared, Query(filter): Query<EventFilter>) -> Answer<Events> {
    if filter.job.max(filter.after) > Some(LARGEST_ID) {
        return Err(ErrorResponse::new(
            StatusCode::BAD_REQUEST,
            format!("`job` and `after` may be at most {LARGEST_ID}"),
        ));
    }
    Ok(Json(Events { events: backend.events(filter).await? }))
}

/// VM-hours and money by pool, project and day, and by what `by` names.
#[utoipa::path(
    get, path = "/cost", tag = "manager", params(CostFilter),
    responses(
        (status = OK, description = "The cost", body = Cost),
        (status = SERVICE_UNAVAILABLE, description = "The history cannot be read, or too many ask for it"),
    )
)]
async fn cost(State(backend): Shared, Query(filter): Query<CostFilter>) -> Answer<Cost> {
    backend.ledger.report(move |history| history.cost(&filter, None, Utc::now())).await.map(Json)
}

/// What jobs use of their machines, and what the right sizes would save.
#[utoipa::path(
    get, path = "/sizes", tag = "manager", params(SizeFilter),
    responses(
        (status = OK, description = "The jobs, the dearest first", body = SizeReport),
        (status = SERVICE_UNAVAILABLE, description = "The history cannot be read, or too many ask for it"),
    )
)]
async fn sizes(State(backend): Shared, Query(filter): Query<SizeFilter>) -> Answer<SizeReport> {
    backend.ledger.report(move |history| history.sizes(&filter, None, Utc::now())).await.map(Json)
}

/// Reads the config file again. Running jobs are untouched.
#[utoipa::path(
    post, path = "/reload", tag = "manager",
    responses(
        (status = OK, description = "The config now in force", body = Configuration),
        (status = UNPROCESSABLE_ENTITY, description = "The file has mistakes, and the old config stays"),
    )
)]
async fn reload(State(backend): Shared, Extension(by): Caller) -> Answer<Configuration> {
    backend.config_file.reload(&by.to_string()).await.map(Json).map_err(|mistakes| {
        let detail = "the old config stays in force; correct the file's mistakes";
        let mut fault = ErrorResponse::new(StatusCode::UNPROCESSABLE_ENTITY, detail);
        fault.mistakes = mistakes;
        fault
    })
}
