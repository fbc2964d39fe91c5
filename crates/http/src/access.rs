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

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Change,
}

impl Backend {
    pub(crate) fn access(&self, peer: Option<&Peer>, headers: &HeaderMap) -> Option<Access> {
        if peer == Some(&Peer::Socket) {
            return Some(Access::Change);
        }
        let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        let tokens = [(&self.tokens.admin, Access::Change), (&self.tokens.read_only, Access::Read)];
        let known =
            tokens.into_iter().find(|(known, _)| scheme.eq_ignore_ascii_case("bearer") && known.is(token.trim()));
        known.map(|(_, access)| access)
    }
}

pub async fn require_token(State(backend): State<Arc<Backend>>, request: Request, next: Next) -> Response {
    match backend.access(request.extensions().get(), request.headers()) {
        Some(access) if access == Access::Change || request.method().is_safe() => next.run(request).await,
        Some(_) => {
            let detail = "this is the read-only token; a change needs the admin token";
            ErrorResponse::new(StatusCode::FORBIDDEN, detail).into_response()
        }
        None => {
            let detail = "send `Authorization: Bearer` with a token. Unless the config names other files, they are admin.token and read-only.token in the manager's state folder";
            (CHALLENGE, ErrorResponse::new(StatusCode::UNAUTHORIZED, detail)).into_response()
        }
    }
}

pub async fn pace(request: Request, next: Next) -> Response {
    if request.extensions().get::<TooFast>().is_none() {
        return next.run(request).await;
    }
    let fault =
        ErrorResponse::new(StatusCode::TOO_MANY_REQUESTS, "one address may make 100 requests a second; slow down");
    ([(header::RETRY_AFTER, "1")], fault).into_response()
}
