//! Transfers while GitLab or the bucket is away, or something else answers in its place.

use std::{
    collections::VecDeque,
    io::Cursor,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    http::{HeaderMap, StatusCode},
};
use bytes::Bytes;
use serde_json::{Value, json};
use spotrunner_sandbox::Server;

use crate::wire::{Agent, assignment, cloning, with_payload};

type Answer = (u16, &'static str, Vec<u8>);

fn page(status: u16) -> Answer {
    (status, "text/html", b"<html>Sign in</html>".into())
}

fn in_json(status: u16, message: &str) -> Answer {
    (status, "application/json", json!({ "message": message }).to_string().into())
}

/// The job's outcome and log, and how many of the answers were asked for. The last one is repeated.
fn against(answers: Vec<Answer>, patience: u32, change: impl FnOnce(Value, &str) -> Value) -> (Value, String, usize) {
    let state = Arc::new(Mutex::new((VecDeque::from(answers), 0)));
    let shared = state.clone();
    let answer = async move |_: Bytes| {
        let (answers, asked) = &mut *shared.lock().unwrap();
        *asked += 1;
        let (status, kind, body) = if answers.len() > 1 { answers.pop_front().unwrap() } else { answers[0].clone() };
        (
            StatusCode::from_u16(status).unwrap(),
            [("content-type", kind), ("retry-after", "1"), ("location", "/sign-in")],
            body,
        )
    };
    let server = Server::start([127, 0, 0, 1].into(), Router::new().fallback(answer)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let job = change(assignment(folder.path(), &server.url(), &["touch made"], json!({})), &server.url());
    let (mut finished, log) = Agent::run(folder.path(), &[&format!("--outage-seconds={patience}")], job);
    let asked = state.lock().unwrap().1;
    let outcome = finished["outcome"].take();
    (outcome.pointer("/failed/reason").unwrap_or(&outcome).clone(), log, asked)
}

fn uploading(job: Value, _: &str) -> Value {
    with_payload(job, |payload| payload["artifacts"] = json!([{"paths": ["made"]}]))
}

fn downloading(job: Value, _: &str) -> Value {
    let dependency = json!({"id": 7, "token": "job-token", "artifacts_file": {"filename": "a.zip"}});
    with_payload(job, |payload| payload["dependencies"] = json!([dependency]))
}

#[test]
fn an_upload_goes_on_until_gitlab_itself_has_it() {
    let answers = vec![
        page(307),
        page(307),
        page(307),
        page(200),
        page(403),
        page(413),
        in_json(403, "Forbidden"),
        (201, "application/json", b"201".into()),
    ];
    let (outcome, log, asked) = against(answers, 90, uploading);
    assert_eq!((outcome, asked), (json!("success"), 8), "{log}");
}

#[test]
fn a_download_goes_on_until_gitlab_itself_answers() {
    let archive = zip::ZipWriter::new(Cursor::new(Vec::new())).finish().unwrap().into_inner();
    let answers = vec![
        page(302),
        in_json(404, "404 Not Found"),
        page(200),
        page(404),
        page(403),
        (200, "application/octet-stream", archive),
    ];
    let (outcome, log, asked) = against(answers, 90, downloading);
    assert_eq!((outcome, asked), (json!("success"), 6), "{log}");
}

#[test]
fn gitlabs_own_refusal_is_the_jobs_failure_and_its_absence_is_not() {
    let workhorse = (413, "text/plain", b"Request Entity Too Large\n".into());
    for refusal in [workhorse, in_json(403, "403 Forbidden - Job is not running")] {
        let (outcome, log, asked) = against(vec![refusal], 90, uploading);
        assert_eq!((outcome, asked), (json!("script"), 1), "{log}");
    }
    let (outcome, log, _) = against(vec![page(413)], 0, uploading);
    assert!(outcome == "external_dependency" && log.contains("a proxy or firewall answered"), "{log}");
}

#[test]
fn a_clone_is_tried_again_once_its_server_is_back() {
    let clone = |job, url: &str| cloning(job, &format!("{url}/a/b.git"));
    // Git takes this for a repository without branches.
    for (status, count, may_move) in [(502, 1, true), (502, 3, true), (404, 3, false), (403, 3, true)] {
        let answers = [vec![page(status); count], vec![(200, "text/plain", Vec::new())]].concat();
        let (outcome, log, _) = against(answers, 90, |mut job, url| {
            job["may_move"] = may_move.into();
            clone(job, url)
        });
        assert_eq!(outcome, "success", "{log}");
    }
    let (outcome, log, _) = against(vec![page(502)], 0, clone);
    assert_eq!(outcome, "external_dependency", "{log}");
}

#[test]
fn a_clone_waits_for_a_server_that_fails_only_once_it_has_the_token() {
    let failures_left = Arc::new(Mutex::new(3_u32));
    let answer = async move |headers: HeaderMap| {
        let left = &mut *failures_left.lock().unwrap();
        let status = match headers.contains_key("authorization") {
            false => StatusCode::UNAUTHORIZED,
            true if std::mem::replace(left, left.saturating_sub(1)) > 0 => StatusCode::SERVICE_UNAVAILABLE,
            true => StatusCode::OK,
        };
        (status, [("www-authenticate", "Basic")], "")
    };
    let server = Server::start([127, 0, 0, 1].into(), Router::new().fallback(answer)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let job = assignment(folder.path(), &server.url(), &["true"], json!({}));
    let (finished, log) = Agent::run(folder.path(), &[], cloning(job, &format!("{}/a/b.git", server.url())));
    assert_eq!(finished["outcome"], "success", "{log}");
}

#[test]
fn a_bucket_that_is_away_is_waited_for_once_in_a_stage() {
    let saving = |mut job: Value, url: &str| {
        job["cache_urls"] = json!({"a": {"get": url, "put": url}, "b": {"get": url, "put": url}});
        let caches = ["a", "b"].map(|key| json!({"key": key, "paths": ["made"], "policy": "push"}));
        with_payload(job, |payload| payload["cache"] = json!(caches))
    };
    let stored = (200, "text/html; charset=UTF-8", Vec::new());
    let (outcome, log, asked) = against(vec![page(200), page(404), page(503), stored], 90, saving);
    assert_eq!((outcome, asked, log.matches("Created cache").count()), (json!("success"), 5, 2), "{log}");
    let (outcome, log, asked) = against(vec![page(503)], 0, saving);
    assert_eq!((outcome, asked, log.matches("Failed to create cache").count()), (json!("success"), 3, 2), "{log}");
}
