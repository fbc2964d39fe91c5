//! Read-only questions to Google's APIs, for `doctor` and `prices`. Unlike the manager's calls, they keep the cause of a refusal.

use std::{
    collections::BTreeMap,
    env, fmt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use google_cloud_auth::credentials::{self, CacheableResource, Credentials};
use serde_json::Value;
use spotrunner_job::TlsPem;
use tokio::{
    sync::{OnceCell, Semaphore},
    time::{sleep, timeout},
};

use crate::gce::credentials::{load, read_key};

const CALL_TIMEOUT: Duration = Duration::from_secs(20);
const CALLS_AT_ONCE: usize = 16;
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Compute,
    ResourceManager,
    Iam,
    OrgPolicy,
    Quotas,
    Billing,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum InquiryError {
    #[error("there are no usable Google credentials ({0})")]
    NoCredentials(String),
    /// No role helps against this one.
    #[error("the access scopes of the manager's credentials do not cover {0}")]
    Scope(Api),
    /// `project` is the one that the call was counted against, which may be the caller's own.
    #[error("{api} is not enabled")]
    Disabled { api: Api, project: Option<String> },
    #[error("{1}")]
    Denied(Api, String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Unanswered(String),
    #[error("{} is set and {} is not, so Google itself was not asked", Api::Compute.variable(), .0.variable())]
    NoEndpoint(Api),
}

pub type Answer = Result<Value, InquiryError>;

/// Asks each question once, however many checks want its answer.
pub struct Inquiry {
    http: reqwest::Client,
    pub key_file: Option<PathBuf>,
    credentials: Result<Credentials, InquiryError>,
    answers: Mutex<BTreeMap<String, Arc<OnceCell<Answer>>>>,
    turns: Semaphore,
}

/// Whose credentials the calls carry.
#[derive(Default)]
pub struct Caller {
    /// `None` for a person's.
    pub account: Option<String>,
    /// Set if they are those of the VM that this runs on.
    pub vm: Option<OwnVm>,
}

pub struct OwnVm {
    pub name: String,
    pub zone: String,
    pub project: String,
    /// Without the URL in front, as in `cloud-platform`.
    pub scopes: Vec<String>,
}

impl Api {
    fn name(self) -> &'static str {
        match self {
            Self::Compute => "compute",
            Self::ResourceManager => "cloudresourcemanager",
            Self::Iam => "iam",
            Self::OrgPolicy => "orgpolicy",
            Self::Quotas => "cloudquotas",
            Self::Billing => "cloudbilling",
        }
    }

    pub fn variable(self) -> String {
        format!("CLOUDSDK_API_ENDPOINT_OVERRIDES_{}", self.name().to_uppercase())
    }

    /// Credentials that are meant for another Compute Engine are not shown to Google.
    fn base(self) -> Result<String, InquiryError> {
        let origin = match variable(&self.variable()) {
            Some(url) => url.trim_end_matches('/').trim_end_matches("/compute/v1").into(),
            None if variable(&Self::Compute.variable()).is_some() => return Err(InquiryError::NoEndpoint(self)),
            None => format!("https://{self}"),
        };
        Ok(match self {
            Self::Compute => origin + "/compute/v1",
            Self::OrgPolicy => origin + "/v2",
            _ => origin + "/v1",
        })
    }
}

impl fmt::Display for Api {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.googleapis.com", self.name())
    }
}

impl Inquiry {
    /// Must be called within a runtime. Without a file, it has the manager's default credentials.
    pub fn new(key_file: Option<&Path>) -> anyhow::Result<Self> {
        Ok(Self {
            http: TlsPem::default().http_client()?.timeout(CALL_TIMEOUT).build()?,
            key_file: key_file.map(PathBuf::from),
            credentials: load(key_file).map_err(InquiryError::NoCredentials),
            answers: Mutex::default(),
            turns: Semaphore::new(CALLS_AT_ONCE),
        })
    }

    pub async fn get(&self, api: Api, path: &str) -> Answer {
        self.ask(api, path, None).await
    }

    /// For an answer that is too large to keep.
    pub async fn get_afresh(&self, api: Api, path: &str) -> Answer {
        self.persist(api, &format!("{}/{path}", api.base()?), &None).await
    }

    /// Those of `permissions` that the caller lacks on the resource.
    pub async fn lacking(&self, api: Api, resource: &str, permissions: &[&str]) -> Result<Vec<String>, InquiryError> {
        let path = format!("{resource}{}testIamPermissions", if api == Api::Compute { '/' } else { ':' });
        let answer = self.ask(api, &path, Some(serde_json::json!({ "permissions": permissions }))).await?;
        let is_held = |name: &str| answer["permissions"].as_array().into_iter().flatten().any(|held| held == name);
        Ok(permissions.iter().filter(|name| !is_held(name)).map(|name| name.to_string()).collect())
    }

    pub async fn caller(&self) -> Result<Caller, InquiryError> {
        self.authorization().await?;
        if let Some(path) = &self.key_file {
            let key = read_key(path).map_err(InquiryError::NoCredentials)?;
            return Ok(Caller { account: key["client_email"].as_str().map(String::from), vm: None });
        }
        let account = async { credentials::Builder::default().build_signer().ok()?.client_email().await.ok() };
        let (account, vm) = tokio::join!(timeout(CALL_TIMEOUT, account), self.own_vm());
        Ok(Caller { account: account.ok().flatten(), vm })
    }

    async fn own_vm(&self) -> Option<OwnVm> {
        let gcloud_login = env::home_dir().map(|home| home.join(".config/gcloud/application_default_credentials.json"));
        if env::var_os("GOOGLE_APPLICATION_CREDENTIALS").is_some() || gcloud_login.is_some_and(|path| path.exists()) {
            return None;
        }
        let host = variable("GCE_METADATA_HOST").unwrap_or("metadata.google.internal".into());
        let direct = TlsPem::default().http_client().ok()?.no_proxy().timeout(CALL_TIMEOUT).build().ok()?;
        let read = async |path| {
            let request = direct.get(format!("http://{host}/computeMetadata/v1/{path}"));
            request.header("Metadata-Flavor", "Google").send().await?.error_for_status()?.text().await
        };
        let scopes = read("instance/service-accounts/default/scopes");
        let (name, zone, project, scopes) =
            tokio::try_join!(read("instance/name"), read("instance/zone"), read("project/project-id"), scopes).ok()?;
        let last_segment = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        Some(OwnVm { name, zone: last_segment(&zone), project, scopes: scopes.lines().map(last_segment).collect() })
    }

    async fn authorization(&self) -> Result<reqwest::header::HeaderMap, InquiryError> {
        let credentials = self.credentials.as_ref().map_err(Clone::clone)?;
        match timeout(CALL_TIMEOUT, credentials.headers(Default::default())).await {
            Ok(Ok(CacheableResource::New { data, .. })) => Ok(data),
            Ok(Err(error)) => Err(InquiryError::NoCredentials(crate::gce::why_no_token(&error))),
            _ => Err(InquiryError::NoCredentials("no access token came in time".into())),
        }
    }

    async fn ask(&self, api: Api, path: &str, body: Option<Value>) -> Answer {
        let url = format!("{}/{path}", api.base()?);
        let answer = {
            let mut answers = self.answers.lock().expect("nothing panics under this lock");
            answers.entry(format!("{url} {body:?}")).or_default().clone()
        };
        answer.get_or_init(|| self.persist(api, &url, &body)).await.clone()
    }

    async fn persist(&self, api: Api, url: &str, body: &Option<Value>) -> Answer {
        let _turn = self.turns.acquire().await;
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            match (self.ask_once(api, url, body).await, pauses.next()) {
                (Err(InquiryError::Unanswered(_)), Some(pause)) => sleep(pause).await,
                (answer, _) => return answer,
            }
        }
    }

    async fn ask_once(&self, api: Api, url: &str, body: &Option<Value>) -> Answer {
        let request = body.as_ref().map_or_else(|| self.http.get(url), |body| self.http.post(url).json(body));
        let unanswered = |error: reqwest::Error| {
            InquiryError::Unanswered(format!("no answer from {api}: {}", anyhow::Error::from(error).root_cause()))
        };
        let response = request.headers(self.authorization().await?).send().await.map_err(unanswered)?;
        match response.status() {
            status if status.is_success() => response.json().await.map_err(unanswered),
            status => Err(refusal(api, status.as_u16(), &response.json::<Value>().await.unwrap_or_default()["error"])),
        }
    }
}

/// Google gives the reason in an old form, a new one, or both.
fn refusal(api: Api, status: u16, error: &Value) -> InquiryError {
    let entries = || ["errors", "details"].into_iter().filter_map(|form| error[form].as_array()).flatten();
    let has = |reasons: [&str; 2]| entries().any(|entry| reasons.iter().any(|reason| entry["reason"] == *reason));
    let Some(message) = error["message"].as_str().map(|text| text.trim_end_matches('.').to_owned()) else {
        return InquiryError::Unanswered(format!(
            "what answers for {api} gave the status {status}, and not in Google's form"
        ));
    };
    match status {
        401 => InquiryError::NoCredentials(message),
        403 if has(["ACCESS_TOKEN_SCOPE_INSUFFICIENT", "insufficientPermissions"]) => InquiryError::Scope(api),
        403 if has(["SERVICE_DISABLED", "accessNotConfigured"]) => {
            let project = entries().find_map(|entry| entry["metadata"]["consumer"].as_str()?.strip_prefix("projects/"));
            InquiryError::Disabled { api, project: project.map(String::from) }
        }
        403 if !has(["RATE_LIMIT_EXCEEDED", "rateLimitExceeded"]) => InquiryError::Denied(api, message),
        // Compute Engine calls an unknown zone or region an invalid value.
        400 | 404 => InquiryError::NotFound(message),
        _ => InquiryError::Unanswered(format!("{api} answered {status}: {message}")),
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|text| !text.is_empty())
}
