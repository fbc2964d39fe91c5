//! Talks to a running manager, over its socket or its port.

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::Args;
pub use reqwest::Method;
use reqwest::{ClientBuilder, RequestBuilder, redirect};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use spotrunner_http::{AdminToken, socket};
use spotrunner_job::{Secret, TlsPem};
use spotrunner_link::printable;
use url::Url;

use crate::flags::StateDir;

const TIMEOUT: Duration = Duration::from_secs(20);
const TOKEN_VARIABLE: &str = "SPOTRUNNER_ADMIN_TOKEN";

#[derive(Args)]
pub struct Destination {
    #[command(flatten)]
    folder: StateDir,
    /// Another manager's listen_address, such as http://10.0.0.5:9252. `cost` takes several
    #[arg(long, env = "SPOTRUNNER_URL", hide_env_values = true)]
    url: Vec<String>,
    /// The file with its admin or read-only token, unless that is in $SPOTRUNNER_ADMIN_TOKEN. Give one, or one for each --url
    #[arg(long, value_name = "FILE")]
    token_file: Vec<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("no manager answers at {0}. If one runs elsewhere, give its --state-dir or --url")]
    NotRunning(String),
    #[error("{0} is open only to root and the manager's own user; try sudo")]
    Closed(String),
    #[error("{detail}")]
    Refused { status: u16, detail: String },
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

pub struct Client {
    http: reqwest::Client,
    base: Url,
    token: Option<Secret>,
    /// For messages.
    pub place: String,
    _socket: Option<socket::ShortPath>,
}

impl Destination {
    /// `None` if it is another host's manager.
    pub fn local_folder(&self) -> Option<PathBuf> {
        self.url.is_empty().then(|| self.folder.of_service())
    }

    /// One GET, for a command that has no runtime.
    pub fn ask<T: DeserializeOwned>(&self, route: &str, query: &impl Serialize) -> anyhow::Result<T> {
        self.client()?.ask(route, query)
    }

    pub fn client(&self) -> Result<Client, Failure> {
        let Ok([only]) = <[Client; 1]>::try_from(self.clients()?) else {
            return Err(anyhow!("only `cost` takes several --url; run this once for each manager").into());
        };
        Ok(only)
    }

    pub fn clients(&self) -> Result<Vec<Client>, Failure> {
        if self.url.is_empty() {
            return Ok(vec![Client::at(&self.folder.of_service())?]);
        }
        if ![0, 1, self.url.len()].contains(&self.token_file.len()) {
            return Err(
                anyhow!("give one --token-file for all the managers, or one for each --url in their order").into()
            );
        }
        let mut files = self.token_file.iter().cycle();
        self.url.iter().map(|url| Client::to(url, files.next())).collect()
    }
}

impl Client {
    fn to(url: &str, token_file: Option<&PathBuf>) -> Result<Self, Failure> {
        let url = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let base = Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.context("--url must be like http://10.0.0.5:9252")?;
        let token = match token_file {
            Some(path) => AdminToken::read(path)?,
            None => std::env::var(TOKEN_VARIABLE).map(|token| token.trim().into()).ok().with_context(|| {
                format!("--url needs a token of that manager; give --token-file or set {TOKEN_VARIABLE}")
            })?,
        };
        let place = base.origin().ascii_serialization();
        Ok(Client { http: build(|builder| builder)?, base, token: Some(token), place, _socket: None })
    }

    /// As [`Destination::ask`].
    pub fn ask<T: DeserializeOwned>(&self, route: &str, query: &impl Serialize) -> anyhow::Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { read(self.send(Method::GET, &[route], |it| it.query(query)).await?) })
    }

    /// The manager whose state is in `folder`.
    pub fn at(folder: &Path) -> Result<Self, Failure> {
        let place = folder.join(socket::NAME).display().to_string();
        let path = socket::ShortPath::within(folder).map_err(|error| unreached(&place, error.into()))?;
        let http = build(|builder| builder.unix_socket(path.get()))?;
        let base = Url::parse("http://localhost").expect("this is a URL");
        Ok(Self { http, base, token: None, place, _socket: Some(path) })
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &[&str]) -> Result<T, Failure> {
        Ok(read(self.send(Method::GET, route, |request| request).await?)?)
    }

    /// `route` is the path's segments after `/api/v1`. `complete` adds a query or a body.
    pub async fn send(
        &self,
        method: Method,
        route: &[&str],
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Value, Failure> {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(["api", "v1"]).extend(route);
        let request =
            self.token.iter().fold(self.http.request(method, url), |it, token| it.bearer_auth(token.expose()));
        let response = complete(request).send().await.map_err(|it| unreached(&self.place, it.without_url().into()))?;
        let status = response.status();
        let answer: Value = response.json().await.ok().with_context(|| {
            format!("{} answered {status}, but not as spotrunner's admin API does. Is it another program?", self.place)
        })?;
        if status.is_success() {
            return Ok(answer);
        }
        let lines = [&answer["detail"]].into_iter().chain(answer["mistakes"].as_array().into_iter().flatten());
        let detail = match status.as_u16() {
            401 => format!(
                "{} rejects this token. Its own are admin.token and read-only.token, unless its config names other files",
                self.place
            ),
            _ => lines.filter_map(Value::as_str).map(printable).collect::<Vec<_>>().join("\n  "),
        };
        Err(Failure::Refused { status: status.as_u16(), detail })
    }
}

pub fn read<T: DeserializeOwned>(answer: Value) -> anyhow::Result<T> {
    serde_json::from_value(answer).context("the manager's answer is of another release; use that release, or --json")
}

fn build(adjust: impl FnOnce(ClientBuilder) -> ClientBuilder) -> anyhow::Result<reqwest::Client> {
    Ok(adjust(TlsPem::default().http_client()?.timeout(TIMEOUT).redirect(redirect::Policy::none())).build()?)
}

fn unreached(place: &str, error: anyhow::Error) -> Failure {
    match error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind) {
        Some(io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => Failure::NotRunning(place.into()),
        Some(io::ErrorKind::PermissionDenied) => Failure::Closed(place.into()),
        _ => error.context(format!("cannot reach the manager at {place}")).into(),
    }
}
