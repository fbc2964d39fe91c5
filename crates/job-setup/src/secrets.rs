//! `secrets:` from Google Secret Manager, read with the job's own ID token and no right of the manager's.

use std::{collections::HashSet, env, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::{Client, RequestBuilder, StatusCode};
use serde_json::{Value, json};
use spotrunner_job::{
    Assignment, Failure, Job, Redactor, Refusal, TlsPem, Variable, is_quotable,
    payload::{GoogleSecret, plain_text},
    quoted,
};
use url::Url;

const REQUEST_DEADLINE: Duration = Duration::from_secs(30);
/// This many bytes in a row from a token count as showing it.
const TOKEN_FRAGMENT: usize = 12;

pub struct Endpoints {
    sts: String,
    secret_manager: String,
}

impl Endpoints {
    pub fn of_google() -> Self {
        let endpoint = |name: &str| {
            env::var(format!("CLOUDSDK_API_ENDPOINT_OVERRIDES_{}", name.to_uppercase()))
                .unwrap_or(format!("https://{name}.googleapis.com/"))
        };
        Self { sts: endpoint("sts"), secret_manager: endpoint("secretmanager") }
    }
}

struct Problem {
    status: Option<StatusCode>,
    text: String,
}

/// What Google was sent, which its error may repeat in any shape.
struct Sent<'a> {
    settings_hold_a_secret: bool,
    token: &'a str,
}

pub async fn resolve(job: &Job, endpoints: &Endpoints, assignment: &mut Assignment) -> Result<(), Refusal> {
    let Assignment { secrets: variables, warnings, .. } = assignment;
    let client = TlsPem::default().http_client().and_then(|it| Ok(it.timeout(REQUEST_DEADLINE).build()?));
    let client = client.map_err(|error| Refusal::system(format!("no HTTP client for secrets: {error:#}")))?;
    let (mut budget, redactor) = (job.budget.clone(), job.redactor());
    for (name, request) in &job.payload.secrets {
        let key = quoted(name);
        let Some(secret) = &request.gcp_secret_manager else {
            warnings.push(format!("The secret {key} names no provider that this runner knows, so it is not set"));
            continue;
        };
        let mut retries = job.retry_pauses("SECRETS_RETRIEVAL_ATTEMPTS");
        let result = loop {
            match (fetch(&client, endpoints, job, &redactor, secret).await, retries.next()) {
                (Err(_), Some(pause)) => tokio::time::sleep(pause).await,
                (result, _) => break result,
            }
        };
        match result {
            Ok(value) => {
                budget.spend(value.len()).map_err(|over| over.at(format_args!("the secret {key}")))?;
                let file = request.file.unwrap_or(true);
                variables.push(Variable { masked: true, public: false, file, ..Variable::literal(name, value) });
            }
            Err(Problem { status: Some(StatusCode::NOT_FOUND), .. })
                if !job.flag("FF_SECRET_RESOLVING_FAILS_IF_MISSING") =>
            {
                warnings.push(format!("The secret {key} does not exist, so it is not set"));
            }
            Err(Problem { status, text }) => {
                let refused = status.is_some_and(|it| it.is_client_error() && it != StatusCode::TOO_MANY_REQUESTS);
                let reason = if refused { Failure::Configuration } else { Failure::ExternalDependency };
                return Err(Refusal { reason, message: format!("the secret {key} cannot be read: {text}") });
            }
        }
    }
    Ok(())
}

async fn fetch(
    client: &Client,
    endpoints: &Endpoints,
    job: &Job,
    redactor: &Redactor,
    secret: &GoogleSecret,
) -> Result<String, Problem> {
    let settings = secret.settings().map(|text| job.variables.expand(&text));
    let settings_hold_a_secret = settings.iter().any(|text| redactor.finds_in(text));
    let ([project, pool, provider, name, version], jwt) = (settings, job.variables.expand(secret.server.jwt.expose()));
    if jwt.is_empty() {
        let text = "the job has no ID token for it. Add `id_tokens:`, and name one under `token:`.".into();
        return Err(Problem { status: Some(StatusCode::UNAUTHORIZED), text });
    }
    let exchange = json!({
        "audience": format!(
            "//iam.googleapis.com/projects/{project}/locations/global/workloadIdentityPools/{pool}/providers/{provider}"
        ),
        "grantType": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requestedTokenType": "urn:ietf:params:oauth:token-type:access_token",
        "scope": "https://www.googleapis.com/auth/cloud-platform",
        "subjectToken": jwt,
        "subjectTokenType": "urn:ietf:params:oauth:token-type:id_token",
    });
    let fix = "Check GCP_PROJECT_NUMBER, the pool and provider ids, and the ID token's audience.";
    let request = client.post(address(&endpoints.sts, &["token"])?).json(&exchange);
    let granted = call(request, "Google's token service", fix, Sent { settings_hold_a_secret, token: &jwt }).await?;
    let token = granted["access_token"].as_str().unwrap_or_default();

    let (project, name) = match name.split('/').collect::<Vec<_>>()[..] {
        ["projects", project, "secrets", name] => (project, name),
        _ => (project.as_str(), name.as_str()),
    };
    let version = format!("{}:access", if version.is_empty() { "latest" } else { &version });
    let url = address(&endpoints.secret_manager, &["projects", project, "secrets", name, "versions", &version])?;
    let fix = "Check its name and version, and that the job's identity has roles/secretmanager.secretAccessor on it.";
    let answer =
        call(client.get(url).bearer_auth(token), "Secret Manager", fix, Sent { settings_hold_a_secret, token }).await?;

    let bytes = answer["payload"]["data"].as_str().and_then(|data| BASE64_STANDARD.decode(data).ok());
    let checksum = plain_text(&answer["payload"]["dataCrc32c"]);
    let bytes = bytes.filter(|bytes| checksum.is_empty() || checksum == crc32c::crc32c(bytes).to_string());
    let bytes = bytes.ok_or(Problem { status: None, text: "its value arrived damaged. Run the job again.".into() })?;
    String::from_utf8(bytes).map_err(|_| Problem {
        status: Some(StatusCode::UNPROCESSABLE_ENTITY),
        text: "its value is not UTF-8 text. Store it in Base64.".into(),
    })
}

fn address(endpoint: &str, segments: &[&str]) -> Result<Url, Problem> {
    let unusable = || Problem { status: None, text: format!("the endpoint {endpoint:?} is not a URL") };
    let mut url = Url::parse(endpoint).map_err(|_| unusable())?;
    url.path_segments_mut().map_err(|()| unusable())?.pop_if_empty().push("v1").extend(segments);
    Ok(url)
}

async fn call(request: RequestBuilder, service: &str, fix: &str, sent: Sent<'_>) -> Result<Value, Problem> {
    let response = request.send().await.map_err(|error| Problem {
        status: None,
        text: format!("{service} cannot be reached: {:#}", anyhow::Error::from(error.without_url())),
    })?;
    let status = response.status();
    let body: Value = response.json().await.unwrap_or_default();
    if status.is_success() {
        return Ok(body);
    }
    let said = body["error"]["message"].as_str().or(body["error_description"].as_str()).unwrap_or_default();
    let said = if sent.may_show_in(said) { "(its words are left out, since they may hold a secret)." } else { said };
    Err(Problem { status: Some(status), text: format!("{service} answered {status}: {said} {fix}") })
}

impl Sent<'_> {
    fn may_show_in(&self, said: &str) -> bool {
        if self.settings_hold_a_secret || !is_quotable(said) {
            return true;
        }
        let length = self.token.len().clamp(1, TOKEN_FRAGMENT);
        let fragments: HashSet<_> = said.as_bytes().windows(length).collect();
        self.token.as_bytes().windows(length).any(|fragment| fragments.contains(fragment))
    }
}
