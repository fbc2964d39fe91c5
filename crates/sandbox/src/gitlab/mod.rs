//! GitLab as a runner sees it: the job queue, logs, artifacts and git.

mod artifacts;
mod git;
mod job;
mod queue;
mod record;
mod runners;
mod updates;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::StatusCode,
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{delete, get, patch, post, put},
};
use chrono::{DateTime, Utc};
pub use git::Repository;
pub use job::FakeJob;
pub use record::{Artifact, Record, Status};
use serde_json::json;
use tokio::sync::watch;

use crate::{
    Server,
    faults::Faults,
    server::{hang_up, lock},
};

pub struct GitLab {
    server: Server,
    shared: Arc<Shared>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    Request,
    Update,
    Trace,
    Upload,
    Download,
    Git,
    /// All that is under `/runners`.
    Runners,
}

#[derive(Clone, Copy, Debug)]
pub enum GitLabFault {
    Status(u16),
    /// The call has no effect and gets no answer.
    HangUp,
    /// The call takes effect, but its answer is lost.
    LoseAnswer,
    /// The call takes effect, and is answered at [`GitLab::heal`].
    HoldAnswer,
}

#[derive(Clone, Debug)]
pub struct Options {
    /// How long a job request is held; zero turns long polling off.
    pub long_poll: Duration,
    /// How often a final state is answered with 202 before it is accepted.
    pub final_state_delays: u32,
    pub trace_interval_seconds: u32,
    pub largest_artifact: usize,
    /// What payloads name, when a proxy is in front.
    pub public_url: String,
    pub allows_registration: bool,
    /// Of the runner tokens that are given from now on.
    pub token_lifetime: Option<Duration>,
}

/// What one runner token has done.
#[derive(Clone, Debug, Default)]
pub struct Runner {
    pub id: u64,
    pub token_expires_at: Option<DateTime<Utc>>,
    /// The body of the call that registered it, if one did.
    pub registration: serde_json::Value,
    /// Their system ids.
    pub managers: BTreeSet<String>,
    pub requests: usize,
    pub held_requests: usize,
    pub most_held_requests: usize,
    pub most_running_jobs: usize,
    /// The body of its latest job request.
    pub last_request: serde_json::Value,
    /// From its manager's first call, as GitLab stores it.
    pub cancels_gracefully: bool,
}

struct Shared {
    repositories: PathBuf,
    ledger: Mutex<Ledger>,
    queue_version: watch::Sender<u64>,
    healed: tokio::sync::Notify,
}

struct Ledger {
    options: Options,
    runners: BTreeMap<String, Runner>,
    runners_made: u64,
    /// Job N is at N - 1.
    jobs: Vec<Record>,
    projects: Vec<String>,
    most_running_jobs: usize,
    faults: Faults<Endpoint, GitLabFault>,
    complaints: Vec<String>,
}

impl GitLab {
    pub const PROJECT: &str = "group/project";
    pub const REGISTRATION_TOKEN: &str = "GR1348941registersNewRunners";
    pub const OWNERS_ACCESS_TOKEN: &str = "glpat-ownerOfEveryRunner";

    /// Starts with [`Self::PROJECT`], which has one commit on `main`, and no runner.
    pub fn start(ip: IpAddr, repositories: &Path) -> io::Result<Self> {
        let options = Options {
            long_poll: Duration::from_secs(50),
            final_state_delays: 0,
            trace_interval_seconds: 1,
            largest_artifact: 100 * 1024 * 1024,
            public_url: String::new(),
            allows_registration: true,
            token_lifetime: None,
        };
        let ledger = Mutex::new(Ledger {
            options,
            runners: BTreeMap::new(),
            runners_made: 0,
            jobs: Vec::new(),
            projects: Vec::new(),
            most_running_jobs: 0,
            faults: Faults::default(),
            complaints: Vec::new(),
        });
        let shared = Arc::new(Shared {
            repositories: repositories.into(),
            ledger,
            queue_version: watch::Sender::new(1),
            healed: Default::default(),
        });
        let gitlab = Self { server: Server::start(ip, routes(&shared))?, shared };
        gitlab.configure(|options| options.public_url = gitlab.server.url());
        gitlab.repository(Self::PROJECT)?.commit(&[("README.md", "A sample project.\n")])?;
        Ok(gitlab)
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    pub fn url(&self) -> String {
        self.shared.ledger().options.public_url.clone()
    }

    pub fn configure(&self, change: impl FnOnce(&mut Options)) {
        change(&mut self.shared.ledger().options);
    }

    pub fn add_runner(&self, token: &str) {
        let mut ledger = self.shared.ledger();
        let runner = ledger.new_runner();
        ledger.runners.entry(token.into()).or_insert(runner);
    }

    pub fn remove_runner(&self, token: &str) {
        self.shared.ledger().runners.remove(token);
        self.shared.wake_runners();
    }

    pub fn runner(&self, token: &str) -> Runner {
        self.shared.ledger().runners.get(token).cloned().unwrap_or_default()
    }

    /// Those of all runners, in the order in which the runners were made.
    pub fn tokens(&self) -> Vec<String> {
        let ledger = self.shared.ledger();
        let by_id: BTreeMap<_, _> = ledger.runners.iter().map(|(token, runner)| (runner.id, token.clone())).collect();
        by_id.into_values().collect()
    }

    /// The project's repository, made empty at first use.
    pub fn repository(&self, project: &str) -> io::Result<Repository> {
        Repository::open(self.shared.repositories.join(format!("{project}.git")))
    }

    pub fn enqueue(&self, job: FakeJob) -> io::Result<u64> {
        Ok(self.enqueue_all([job])?[0])
    }

    /// Runners see all of them at once.
    pub fn enqueue_all(&self, jobs: impl IntoIterator<Item = FakeJob>) -> io::Result<Vec<u64>> {
        let mut resolved: Vec<(FakeJob, String)> = Vec::new();
        for job in jobs {
            let sha = match resolved.last() {
                Some((last, sha)) if (&last.project, &last.reference) == (&job.project, &job.reference) => sha.clone(),
                _ => self.repository(&job.project)?.git(&["rev-parse", &format!("{}^{{commit}}", job.reference)])?,
            };
            resolved.push((job, sha));
        }
        let mut ledger = self.shared.ledger();
        let mut ids = Vec::new();
        for (job, sha) in resolved {
            if !ledger.projects.contains(&job.project) {
                ledger.projects.push(job.project.clone());
            }
            let project_id = ledger.projects.iter().take_while(|project| **project != job.project).count() as u64 + 1;
            let id = ledger.jobs.len() as u64 + 1;
            ledger.jobs.push(Record::new(id, job, project_id, sha));
            ids.push(id);
        }
        self.shared.wake_runners();
        Ok(ids)
    }

    /// # Panics
    /// If `enqueue` never gave this id.
    pub fn job(&self, id: u64) -> Record {
        self.with_job(id, |job| job.clone())
    }

    /// Reads or changes the record in place, which spares the copy of a long log. Panics like [`Self::job`].
    pub fn with_job<T>(&self, id: u64, work: impl FnOnce(&mut Record) -> T) -> T {
        work(self.shared.ledger().job(id).expect("the job was enqueued"))
    }

    pub fn jobs(&self) -> Vec<Record> {
        self.shared.ledger().jobs.clone()
    }

    pub fn count(&self, wanted: impl Fn(&Record) -> bool) -> usize {
        self.shared.ledger().jobs.iter().filter(|job| wanted(job)).count()
    }

    pub fn most_running_jobs(&self) -> usize {
        self.shared.ledger().most_running_jobs
    }

    /// The Cancel button: graceful if the runner said that it can be.
    pub fn cancel(&self, id: u64) {
        let mut ledger = self.shared.ledger();
        let runner = ledger.job(id).and_then(|job| job.runner.clone());
        let graceful =
            runner.and_then(|token| ledger.runners.get(&token)).is_some_and(|runner| runner.cancels_gracefully);
        if let Some(job) = ledger.job(id).filter(|job| !job.status.is_final()) {
            job.status = if graceful { Status::Canceling } else { Status::Canceled };
        }
    }

    /// Ends the job on the server at once, so that its token stops working.
    pub fn force_cancel(&self, id: u64) {
        if let Some(job) = self.shared.ledger().job(id) {
            job.status = Status::Canceled;
        }
    }

    pub fn fail(&self, endpoint: Endpoint, fault: GitLabFault, times: usize) {
        self.shared.ledger().faults.line_up(endpoint, fault, times);
    }

    /// Every call meets `fault` until [`Self::heal`].
    pub fn go_down(&self, fault: GitLabFault) {
        use Endpoint::*;
        for endpoint in [Request, Update, Trace, Upload, Download, Git, Runners] {
            self.fail(endpoint, fault, usize::MAX);
        }
        self.shared.wake_runners();
    }

    pub fn heal(&self) {
        self.shared.ledger().faults.clear();
        self.shared.healed.notify_waiters();
    }

    pub fn calls(&self, endpoint: Endpoint) -> usize {
        self.shared.ledger().faults.calls(endpoint)
    }

    /// Breaches of the protocol, including those that the real GitLab only counts.
    pub fn complaints(&self) -> Vec<String> {
        self.shared.ledger().complaints.clone()
    }
}

impl Shared {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.ledger)
    }

    fn wake_runners(&self) {
        self.queue_version.send_modify(|version| *version += 1);
    }
}

impl Ledger {
    fn job(&mut self, id: u64) -> Option<&mut Record> {
        self.jobs.get_mut(usize::try_from(id).ok()?.checked_sub(1)?)
    }

    fn is_live_token(&self, token: &str) -> bool {
        self.jobs.iter().any(|job| job.token == token && job.status.is_live())
    }

    fn complain(&mut self, complaint: String) -> Response {
        let response = refusal(StatusCode::BAD_REQUEST, &complaint);
        self.complaints.push(complaint);
        response
    }
}

fn routes(shared: &Arc<Shared>) -> Router {
    let faults = |endpoint| middleware::from_fn_with_state((shared.clone(), endpoint), meet_fault);
    let artifacts = post(artifacts::upload).layer(faults(Endpoint::Upload));
    let runners = Router::new()
        .route("/api/v4/runners", post(runners::register).delete(runners::delete))
        .route("/api/v4/runners/verify", post(runners::verify))
        .route("/api/v4/runners/managers", delete(runners::delete_manager))
        .route("/api/v4/runners/reset_authentication_token", post(runners::reset))
        .route("/api/v4/runners/{id}/reset_authentication_token", post(runners::reset_as_user))
        .route_layer(faults(Endpoint::Runners));
    runners
        .route("/api/v4/jobs/request", post(queue::request).layer(faults(Endpoint::Request)))
        .route("/api/v4/jobs/{id}", put(updates::state).layer(faults(Endpoint::Update)))
        .route("/api/v4/jobs/{id}/trace", patch(updates::trace).layer(faults(Endpoint::Trace)))
        .route(
            "/api/v4/jobs/{id}/artifacts",
            artifacts.merge(get(artifacts::download).layer(faults(Endpoint::Download))),
        )
        .route("/object-storage/{id}/{signature}", get(artifacts::stored))
        .route("/{*repository}", get(git::serve).post(git::serve).layer(faults(Endpoint::Git)))
        .with_state(shared.clone())
}

async fn meet_fault(
    State((shared, endpoint)): State<(Arc<Shared>, Endpoint)>,
    request: Request,
    next: Next,
) -> Response {
    let fault = shared.ledger().faults.meet(endpoint);
    match fault {
        None => next.run(request).await,
        Some(GitLabFault::Status(code)) => {
            // Read first: a client that is still sending would see a broken pipe instead.
            let _ = axum::body::to_bytes(request.into_body(), usize::MAX).await;
            refusal(StatusCode::from_u16(code).unwrap_or(StatusCode::BAD_GATEWAY), "a planted fault")
        }
        Some(GitLabFault::HangUp) => hang_up(),
        Some(GitLabFault::HoldAnswer) => {
            let healed = shared.healed.notified();
            let answer = next.run(request).await;
            healed.await;
            answer
        }
        Some(GitLabFault::LoseAnswer) => {
            next.run(request).await;
            hang_up()
        }
    }
}

fn refusal(status: StatusCode, message: &str) -> Response {
    (status, Json(json!({ "message": format!("{} {message}", status.as_u16()) }))).into_response()
}

fn header<'a>(headers: &'a axum::http::HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
