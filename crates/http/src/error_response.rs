//! Errors, as RFC 9457 has them.

use std::time::Duration;

use axum::{
    Json,
    body::to_bytes,
    extract::Request,
    http::{
        HeaderValue, StatusCode,
        header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use spotrunner_manager::AdminError;
use tokio::time::timeout;
use utoipa::ToSchema;

use crate::LARGEST_BODY;

pub const MEDIA_TYPE: &str = "application/problem+json";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Serialize, ToSchema)]
#[schema(as = Fault)]
pub struct ErrorResponse {
    #[serde(rename = "type")]
    kind: &'static str,
    title: &'static str,
    status: u16,
    /// The cause and the fix.
    pub detail: String,
    /// Each mistake of a rejected config, with its line.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mistakes: Vec<String>,
}

/// Marks an error whose body is already as it should be.
#[derive(Clone, Copy)]
pub struct Worded;

impl ErrorResponse {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self { kind: "about:blank", title, status: status.as_u16(), detail: detail.into(), mistakes: Vec::new() }
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).expect("it was made from a status")
    }
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        (self.status(), axum::Extension(Worded), [(CONTENT_TYPE, MEDIA_TYPE)], Json(self)).into_response()
    }
}

impl From<AdminError> for ErrorResponse {
    fn from(refusal: AdminError) -> Self {
        let status = match refusal {
            AdminError::NoSuchPool { .. } | AdminError::NoSuchBuilder(_) => StatusCode::NOT_FOUND,
            AdminError::NothingToScale(_) | AdminError::Removed(_) | AdminError::Busy(_) | AdminError::TooLate(_) => {
                StatusCode::CONFLICT
            }
            AdminError::Unstored => StatusCode::INSUFFICIENT_STORAGE,
            AdminError::Unanswered => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, refusal.to_string())
    }
}

/// Gives each request a deadline, and rewords the errors that the router and its extractors make.
pub async fn as_problems(request: Request, next: Next) -> Response {
    let late = |_| ErrorResponse::new(StatusCode::REQUEST_TIMEOUT, "the request took over 15 s").into_response();
    let mut response = timeout(REQUEST_TIMEOUT, next.run(request)).await.unwrap_or_else(late);
    if response.status().as_u16() >= 400 && response.extensions().get::<Worded>().is_none() {
        let (mut parts, body) = response.into_parts();
        let detail = match parts.status {
            StatusCode::NOT_FOUND => "there is no such route; /api/v1/openapi.json lists them".into(),
            StatusCode::METHOD_NOT_ALLOWED => "this route takes only the methods in the Allow header".into(),
            StatusCode::PAYLOAD_TOO_LARGE => format!("a body may have at most {LARGEST_BODY} bytes"),
            _ => String::from_utf8_lossy(&to_bytes(body, 4 * LARGEST_BODY).await.unwrap_or_default()).into(),
        };
        [CONTENT_TYPE, CONTENT_LENGTH].iter().for_each(|name| _ = parts.headers.remove(name));
        response = (parts.headers, ErrorResponse::new(parts.status, detail)).into_response();
    }
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
