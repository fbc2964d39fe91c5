//! Where a runner keeps its caches.

use std::{fmt, path::PathBuf};

use spotrunner_job::Secret;

/// `[runners.cache]` with a `Type` that is supported.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub name: String,
    /// `Path`, without slashes at its ends; may be empty.
    pub path: String,
    pub shared: bool,
    pub service: Service,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Service {
    Gcs(SigningKey),
    S3(S3),
}

#[derive(Clone, Debug, PartialEq)]
pub enum SigningKey {
    File(PathBuf),
    Inline {
        email: String,
        private_key: Secret,
    },
    /// The manager's own credentials.
    Default,
}

#[derive(Clone, Debug, PartialEq)]
pub struct S3 {
    pub server: S3Server,
    /// `None` asks the server.
    pub region: Option<String>,
    /// `None` goes by the server's name.
    pub path_style: Option<bool>,
    pub access_key: String,
    pub secret_key: Secret,
    pub session_token: Option<Secret>,
    /// Headers that each upload carries.
    pub encryption: Vec<(&'static str, String)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum S3Server {
    Amazon { dual_stack: bool, accelerate: bool },
    At(url::Url),
}

impl Bucket {
    /// The name of an object under `Path`.
    pub fn object(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}/{name}", self.path) }
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, path, .. } = self;
        match &self.service {
            Service::Gcs(_) => write!(formatter, "gs://{name}/{path}"),
            Service::S3(S3 { server: S3Server::At(url), .. }) => write!(formatter, "s3://{name}/{path} at {url}"),
            Service::S3(_) => write!(formatter, "s3://{name}/{path} at Amazon"),
        }
    }
}
