//! Who may ask, and how fast.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};

use crate::{
    Backend,
    connections::{Peer, TooFast},
    error_response::ErrorResponse,
};

pub const CHALLENGE: [(header::HeaderName, &str); 1] = [(header::WWW_AUTHENTICATE, "Bearer realm=\"spotrunner\"")];

impl Backend {
    pub(crate) fn admits(&self, peer: Option<&Peer>, headers: &HeaderMap) -> bool {
        let credentials = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        peer == Some(&Peer::Socket)
            || credentials
                .is_some_and(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer") && self.token.is(token.trim()))
    }
}

pub async fn require_token(State(backend): State<Arc<Backend>>, request: Request, next: Next) -> Response {
    if backend.admits(request.extensions().get(), request.headers()) {
        return next.run(request).await;
    }
    let detail = "send `Authorization: Bearer` with the admin token, which is in the file that [spotrunner] admin_token_file names, or else in admin.token in the manager's state folder";
    (CHALLENGE, ErrorResponse::new(StatusCode::UNAUTHORIZED, detail)).into_response()
}

pub async fn pace(request: Request, next: Next) -> Response {
    if request.extensions().get::<TooFast>().is_none() {
        return next.run(request).await;
    }
    let fault =
        ErrorResponse::new(StatusCode::TOO_MANY_REQUESTS, "one address may make 100 requests a second; slow down");
    ([(header::RETRY_AFTER, "1")], fault).into_response()
}
