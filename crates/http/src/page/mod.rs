//! The read-only status page. It is rendered here, where all text is escaped; its script only refreshes it.

mod chart;
mod cost;
mod overview;
mod pool;
mod sizes;
mod table;
mod week;

use std::sync::{Arc, LazyLock};

use axum::{
    Extension, Form, Router,
    extract::{Query, State},
    http::{HeaderMap, StatusCode, header},
    response::{Html, IntoResponse, Redirect, Response},
    routing::get,
};
use base64::prelude::*;
use cookie::{Cookie, SameSite};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use spotrunner_status::EventFilter;

use crate::{
    Backend,
    access::CHALLENGE,
    connections::Peer,
    error_response::{ErrorResponse, Worded},
};

pub const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("refresh.js");
const EVENTS_SHOWN: u16 = 30;

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    )
});

#[derive(Deserialize)]
struct Link {
    key: Option<String>,
}

#[derive(Deserialize)]
struct SignIn {
    token: String,
}

pub fn routes() -> Router<Arc<Backend>> {
    Router::new().route("/", get(show).post(sign_in))
}

async fn show(
    State(backend): State<Arc<Backend>>,
    Extension(peer): Extension<Peer>,
    Query(Link { key }): Query<Link>,
    headers: HeaderMap,
) -> Result<Response, ErrorResponse> {
    let is_linked = key.is_some_and(|key| backend.token.opens_page(&key));
    if !(is_linked || backend.admits(Some(&peer), &headers) || has_pass(&backend, &headers)) {
        return Ok(sign_in_form(None));
    }
    let past = backend.ledger.recent().await;
    let snapshot = backend.control.snapshot().await?;
    let events = backend.events.find(&EventFilter { limit: Some(EVENTS_SHOWN), ..Default::default() });
    let body = overview::render(&snapshot, past.as_deref(), &events);
    let page = document(&format!("spotrunner: {}", snapshot.status.verdict()), body);
    Ok((is_linked.then(|| pass(&backend)), page).into_response())
}

async fn sign_in(State(backend): State<Arc<Backend>>, Form(SignIn { token }): Form<SignIn>) -> Response {
    match backend.token.is(token.trim()) {
        // Relative, so that it also works under a proxy's prefix.
        true => (pass(&backend), Redirect::to("./")).into_response(),
        false => sign_in_form(Some("That is not this manager's admin token.")),
    }
}

fn pass(backend: &Backend) -> [(header::HeaderName, String); 1] {
    let key = backend.token.page_key();
    // Managers reached through tunnels share a host name, and so their cookies.
    let name = format!("spotrunner-{}", hex::encode(&Sha256::digest(&key)[..4]));
    [(header::SET_COOKIE, Cookie::build((name, key)).http_only(true).same_site(SameSite::Lax).to_string())]
}

fn has_pass(backend: &Backend, headers: &HeaderMap) -> bool {
    let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(Cookie::split_parse).flatten().any(|cookie| backend.token.opens_page(cookie.value()))
}

fn sign_in_form(complaint: Option<&str>) -> Response {
    let form = html! {
        main.sign-in {
            h1 { "spotrunner" }
            form method="post" action="./" {
                label for="token" { "Admin token" }
                input #token name="token" type="password" autocomplete="current-password" required autofocus;
                button { "Open the status page" }
            }
            @if let Some(complaint) = complaint { p.bad role="alert" { (complaint) } }
            p.quiet {
                "It is in the file that " code { "admin_token_file" } " names, or else in "
                code { "admin.token" } " in the manager's state folder."
            }
        }
    };
    (StatusCode::UNAUTHORIZED, Extension(Worded), CHALLENGE, document("spotrunner: sign in", form)).into_response()
}

fn document(title: &str, body: Markup) -> Response {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body { (body) script type="module" { (PreEscaped(SCRIPT)) } }
        }
    };
    let headers = [(header::CONTENT_SECURITY_POLICY, POLICY.as_str()), (header::REFERRER_POLICY, "no-referrer")];
    (headers, Html(page.into_string())).into_response()
}
