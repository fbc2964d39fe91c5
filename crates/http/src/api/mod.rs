//! The admin API. Handlers translate; the manager's loop decides.

mod builders;
mod manager;
mod pools;

use std::sync::Arc;

use axum::{Json, Router, extract::State, http::StatusCode};
use spotrunner_manager::{Change, Snapshot};
use utoipa::{
    OpenApi,
    openapi::{
        self, Content, Ref, RefOr, ResponseBuilder,
        security::{Http, HttpAuthScheme, SecurityScheme},
    },
};
use utoipa_axum::{router::OpenApiRouter, routes};

use crate::{
    Backend,
    connections::Peer,
    error_response::{ErrorResponse, MEDIA_TYPE},
};

pub const PREFIX: &str = "/api/v1";
const ANY_ROUTES_FAULTS: [(&str, &str); 9] = [
    ("400", "A parameter or the body cannot be read"),
    ("401", "The token is missing or wrong"),
    ("403", "The token is the read-only one, and the request a change"),
    ("404", "There is no such pool, builder, job or route"),
    ("408", "The request took too long"),
    ("413", "The body is too large"),
    ("429", "This address asks too often"),
    ("503", "The manager's loop does not answer"),
    ("507", "The change cannot be stored, and was not made"),
];

type Shared = State<Arc<Backend>>;
type Caller = axum::Extension<Peer>;
type Answer<T> = Result<Json<T>, ErrorResponse>;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "spotrunner admin API",
        description = "Drains and overrides outlast a restart, and every request is safe to repeat. Later releases may add fields. The read-only token opens every GET. On admin.sock no token is needed."
    ),
    components(schemas(ErrorResponse)),
    security(("token" = []))
)]
struct Outline;

pub fn routes() -> Router<Arc<Backend>> {
    // With a fallback of its own, an unknown route too asks for the token first.
    described().split_for_parts().0.fallback(async || StatusCode::NOT_FOUND)
}

fn described() -> OpenApiRouter<Arc<Backend>> {
    OpenApiRouter::new()
        .merge(manager::routes())
        .merge(pools::routes())
        .merge(builders::routes())
        .routes(routes!(document))
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", responses((status = OK, description = "OpenAPI 3.1", body = Object)))]
async fn document() -> Json<openapi::OpenApi> {
    let mut document = Outline::openapi().nest(PREFIX, described().into_openapi());
    document.info.license = None;
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", token);
    let paths = document.paths.paths.values_mut();
    for operation in paths.flat_map(|path| [&mut path.get, &mut path.put, &mut path.post, &mut path.delete]).flatten() {
        let responses = &mut operation.responses.responses;
        for (status, meaning) in ANY_ROUTES_FAULTS {
            responses.entry(status.into()).or_insert_with(|| ResponseBuilder::new().description(meaning).into());
        }
        for (_, response) in responses.iter_mut().filter(|(status, _)| !status.starts_with('2')) {
            if let RefOr::T(response) = response {
                response.content.insert(MEDIA_TYPE.into(), Content::new(Some(Ref::from_schema_name("Fault"))).into());
            }
        }
    }
    Json(document)
}

impl Backend {
    /// The snapshot after the change.
    async fn changed(&self, change: Change, by: Peer) -> Result<Arc<Snapshot>, ErrorResponse> {
        self.control.change(change, by.to_string()).await?;
        Ok(self.control.snapshot().await?)
    }
}
