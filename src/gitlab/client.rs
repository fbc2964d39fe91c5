//! The runner API over HTTP.

use std::{
    collections::BTreeMap,
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

use async_trait::async_trait;
use reqwest::{Method, RequestBuilder, Response, StatusCode, header::HeaderMap, redirect};
use serde_json::json;

use super::{Answer, ApiError, GitLab, JobAddress, JobRequest, Offer, Server, Update, Verdict};
use crate::{job::Secret, metrics::Metrics};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LARGEST_PAYLOAD: usize = 24 * 1024 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Well above any long poll: giving up on a request early could strand the job that it brings.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
const UPDATE_TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(900);

pub struct Client {
    connections: Mutex<BTreeMap<Server, reqwest::Client>>,
    metrics: Metrics,
}

impl Client {
    pub fn new(metrics: Metrics) -> Self {
        Self { connections: Mutex::default(), metrics }
    }

    /// Makes the next call read the TLS files again.
    pub fn forget_connections(&self) {
        self.connections.lock().expect("nothing panics under this lock").clear();
    }

    fn call(&self, server: &Server, method: Method, path: &str) -> Result<RequestBuilder, ApiError> {
        let mut connections = self.connections.lock().expect("nothing panics under this lock");
        if !connections.contains_key(server) {
            let client = connect(server).map_err(|error| ApiError::unavailable(format!("{error:#}")))?;
            connections.insert(server.clone(), client);
        }
        let request = connections[server].request(method, format!("{}/api/v4/{path}", server.url));
        Ok(request.header("X-Request-Id", uuid::Uuid::new_v4().simple().to_string()).timeout(UPDATE_TIMEOUT))
    }

    /// `caller` is the runner's short token and system id.
    async fn send(&self, endpoint: &str, caller: [&String; 2], request: RequestBuilder) -> Result<Response, ApiError> {
        let (client, request) = request.build_split();
        let request = request.map_err(transport_error)?;
        let (method, began) = (request.method().as_str().to_lowercase(), Instant::now());
        let response = client.execute(request).await;
        let status = response.as_ref().ok().map(|response| response.status().as_u16().to_string());
        self.metrics.api_calls.with_label_values(&["gitlab", endpoint, status.as_deref().unwrap_or("error")]).inc();
        if let Some(status) = &status {
            let (stock, class) = (&self.metrics.stock, format!("{}xx", &status[..1]));
            let labels = |status| [caller[0], caller[1], endpoint, status, &method];
            stock.api_statuses.with_label_values(&labels(status)).inc();
            stock.api_duration.with_label_values(&labels(&class)).observe(began.elapsed().as_secs_f64());
        }
        response.map_err(transport_error)
    }
}

#[async_trait]
impl GitLab for Client {
    async fn request_job(&self, server: &Server, request: &JobRequest) -> Result<Offer, ApiError> {
        let info = info(request.executor, &request.features);
        let mut body = json!({ "token": request.token, "system_id": request.system_id, "info": info });
        if let Some(version) = &request.last_update {
            body["last_update"] = version.as_str().into();
        }
        let call = self.call(server, Method::POST, "jobs/request")?.timeout(REQUEST_TIMEOUT);
        let response = self
            .send(
                "request_job",
                [&request.short_token, &request.system_id],
                call.header("RUNNER-TOKEN", request.token.expose()).json(&body),
            )
            .await?;
        let headers = response.headers();
        match response.status() {
            StatusCode::CREATED => read_payload(response).await.map(Offer::Job),
            StatusCode::NO_CONTENT | StatusCode::CONFLICT => Ok(Offer::Nothing {
                last_update: header(headers, "X-GitLab-Last-Update").map(String::from),
                long_polling: header(headers, "Gitlab-Ci-Builds-Polling") == Some("yes"),
            }),
            StatusCode::FORBIDDEN => Err(ApiError::TokenRejected),
            _ => Err(refusal(&response)),
        }
    }

    async fn patch_trace(&self, job: &JobAddress, offset: u64, bytes: Vec<u8>) -> Result<Answer, ApiError> {
        let path = format!("jobs/{}/trace?debug_trace={}", job.id, job.debug_trace);
        let call = self
            .call(&job.server, Method::PATCH, &path)?
            .header("JOB-TOKEN", job.token.expose())
            .header("Content-Type", "text/plain")
            .header("Content-Range", format!("{offset}-{}", offset + bytes.len() as u64 - 1));
        let response = self.send("patch_trace", job.caller.each_ref(), call.body(bytes)).await?;
        // Despite the header's name, its second number is the count of bytes stored.
        let stored = header(response.headers(), "Range").and_then(|range| range.split_once('-')?.1.parse().ok());
        match (response.status(), stored) {
            (StatusCode::ACCEPTED, _) => answer(&response, Some(Verdict::Accepted)),
            (StatusCode::RANGE_NOT_SATISFIABLE, Some(stored)) => answer(&response, Some(Verdict::ResumeAt(stored))),
            _ => answer(&response, None),
        }
    }

    async fn update_job(&self, job: &JobAddress, update: &Update) -> Result<Answer, ApiError> {
        let mut body = json!({ "token": job.token, "state": "running" });
        if let Update::Final { failure_reason, exit_code, checksum, bytes } = update {
            body["state"] = if failure_reason.is_some() { "failed" } else { "success" }.into();
            body["checksum"] = format!("crc32:{checksum:08x}").into();
            body["output"] = json!({ "checksum": body["checksum"], "bytesize": bytes });
            if let Some(reason) = failure_reason {
                body["failure_reason"] = (*reason).into();
            }
            if let Some(code) = exit_code {
                body["exit_code"] = (*code).into();
            }
        }
        let call = self.call(&job.server, Method::PUT, &format!("jobs/{}", job.id))?;
        let response = self
            .send("update_job", job.caller.each_ref(), call.header("JOB-TOKEN", job.token.expose()).json(&body))
            .await?;
        match response.status() {
            StatusCode::OK => answer(&response, Some(Verdict::Accepted)),
            StatusCode::ACCEPTED => answer(&response, Some(Verdict::Repeat)),
            StatusCode::PRECONDITION_FAILED => answer(&response, Some(Verdict::ResumeAt(0))),
            _ => answer(&response, None),
        }
    }
}

pub(super) fn info(executor: &str, features: &serde_json::Value) -> serde_json::Value {
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    json!({
        "name": "spotrunner", "version": VERSION, "platform": "linux", "architecture": architecture,
        "executor": executor, "shell": "bash", "features": features,
    })
}

pub(super) fn connect(server: &Server) -> anyhow::Result<reqwest::Client> {
    // Any other redirect would turn the call into a GET.
    let redirects = redirect::Policy::custom(|attempt| match attempt.status().as_u16() {
        307 | 308 if attempt.previous().len() < 5 => attempt.follow(),
        _ => attempt.stop(),
    });
    let builder = server.read_tls()?.http_client()?.redirect(redirects).connect_timeout(CONNECT_TIMEOUT);
    Ok(builder.user_agent(format!("spotrunner {VERSION} (linux)")).build()?)
}

async fn read_payload(mut response: Response) -> Result<Secret, ApiError> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(transport_error)? {
        bytes.extend_from_slice(&chunk);
        if bytes.len() > LARGEST_PAYLOAD {
            let limit = LARGEST_PAYLOAD >> 20;
            return Err(ApiError::unavailable(format!("dropped a job whose description exceeds {limit} MiB")));
        }
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

fn answer(response: &Response, verdict: Option<Verdict>) -> Result<Answer, ApiError> {
    let status = header(response.headers(), "Job-Status");
    let is_over = response.status() == StatusCode::FORBIDDEN || matches!(status, Some("canceled" | "failed"));
    let verdict = if is_over { Verdict::Over } else { verdict.ok_or_else(|| refusal(response))? };
    let interval = seconds(response.headers(), "X-GitLab-Trace-Update-Interval");
    Ok(Answer { verdict, canceling: status == Some("canceling"), interval })
}

pub(super) fn refusal(response: &Response) -> ApiError {
    let (status, headers) = (response.status(), response.headers());
    if status == StatusCode::NOT_FOUND {
        return ApiError::NotFound;
    }
    let hint = if status.is_redirection() { ". Set `url` to the address that it redirects to" } else { "" };
    let reset = header(headers, "RateLimit-ResetTime").and_then(|date| httpdate::parse_http_date(date).ok());
    let until_reset = reset.and_then(|reset| reset.duration_since(SystemTime::now()).ok());
    let retry_after = until_reset.map(|pause| pause.min(LONGEST_PAUSE)).or_else(|| seconds(headers, "Retry-After"));
    ApiError::Unavailable { cause: format!("GitLab answered {status}{hint}"), retry_after }
}

pub(super) fn transport_error(error: reqwest::Error) -> ApiError {
    let cause = format!("{:#}", anyhow::Error::from(error.without_url()));
    let hint = if cause.contains("UnknownIssuer") { ". Name the server's CA certificate in `tls-ca-file`" } else { "" };
    ApiError::unavailable(format!("cannot reach GitLab: {cause}{hint}"))
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().filter(|value| !value.is_empty())
}

fn seconds(headers: &HeaderMap, name: &str) -> Option<Duration> {
    let seconds = header(headers, name)?.parse().ok().filter(|seconds| *seconds > 0)?;
    Some(Duration::from_secs(seconds).min(LONGEST_PAUSE))
}
