//! The read-only status page. It is rendered here, where all text is escaped; its script only refreshes it.

mod chart;
mod cost;
mod job;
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
    AdminToken, Backend,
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
    /// Shows that job in place of the overview.
    job: Option<String>,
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
    Query(Link { key, job }): Query<Link>,
    headers: HeaderMap,
) -> Result<Response, ErrorResponse> {
    let linked = key.and_then(|key| backend.tokens.either(|token| token.opens_page(&key)));
    if !(linked.is_some() || backend.access(Some(&peer), &headers).is_some() || has_pass(&backend, &headers)) {
        return Ok(sign_in_form(None));
    }
    let page = match job {
        Some(id) => job_page(&backend, &id).await,
        None => overview_page(&backend).await?,
    };
    Ok((linked.map(pass), page).into_response())
}

async fn overview_page(backend: &Backend) -> Result<Response, ErrorResponse> {
    let past = backend.ledger.recent().await;
    let snapshot = backend.control.snapshot().await?;
    let events = backend.health.events.find(&EventFilter { limit: Some(EVENTS_SHOWN), ..Default::default() }).events;
    let body = overview::render(&snapshot, past.as_deref(), &events);
    Ok(document(&format!("spotrunner: {}", snapshot.status.verdict()), body))
}

async fn job_page(backend: &Backend, id: &str) -> Response {
    let story = match job_id(id) {
        Some(id) => backend.story(id).await,
        None => Err(ErrorResponse::new(StatusCode::BAD_REQUEST, "write the job's number, as in ?job=1234")),
    };
    match story {
        Ok(story) => document(&format!("spotrunner: job {} {}", story.id, story.verdict()), job::render(&story)),
        Err(fault) => {
            let page = document("spotrunner: no such job", job::render_fault(&fault.detail));
            (fault.status(), Extension(Worded), page).into_response()
        }
    }
}

/// GitLab shows it with a `#`.
fn job_id(text: &str) -> Option<u64> {
    text.trim().trim_start_matches('#').parse().ok()
}

async fn sign_in(
    State(backend): State<Arc<Backend>>,
    Query(Link { job, .. }): Query<Link>,
    Form(SignIn { token }): Form<SignIn>,
) -> Response {
    // Relative, so that it also works under a proxy's prefix.
    let next = job.as_deref().and_then(job_id).map_or("./".into(), |id| format!("./?job={id}"));
    match backend.tokens.either(|known| known.is(token.trim())) {
        Some(token) => (pass(token), Redirect::to(&next)).into_response(),
        None => sign_in_form(Some("That is not a token of this manager.")),
    }
}

fn pass(token: &AdminToken) -> [(header::HeaderName, String); 1] {
    let key = token.page_key();
    // Managers reached through tunnels share a host name, and so their cookies.
    let name = format!("spotrunner-{}", hex::encode(&Sha256::digest(&key)[..4]));
    [(header::SET_COOKIE, Cookie::build((name, key)).http_only(true).same_site(SameSite::Lax).to_string())]
}

fn has_pass(backend: &Backend, headers: &HeaderMap) -> bool {
    let lines = headers.get_all(header::COOKIE).into_iter().filter_map(|line| line.to_str().ok());
    lines
        .flat_map(Cookie::split_parse)
        .flatten()
        .any(|cookie| backend.tokens.either(|token| token.opens_page(cookie.value())).is_some())
}

fn sign_in_form(complaint: Option<&str>) -> Response {
    let form = html! {
        main.sign-in {
            h1 { "spotrunner" }
            form method="post" {
                label for="token" { "Admin or read-only token" }
                input #token name="token" type="password" autocomplete="current-password" required autofocus;
                button { "Open the status page" }
            }
            @if let Some(complaint) = complaint { p.bad role="alert" { (complaint) } }
            p.quiet {
                "Unless the config names other files, they are " code { "admin.token" } " and "
                code { "read-only.token" } " in the manager's state folder."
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
