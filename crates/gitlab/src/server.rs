//! Where a GitLab is and how to trust it.

use std::{fs, path::PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use spotrunner_job::TlsPem;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Server {
    /// Without a trailing `/` or `/ci`.
    pub url: String,
    pub ca_file: Option<PathBuf>,
    pub certificate_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

impl Server {
    /// Without any user and password.
    pub fn public_url(&self) -> String {
        match self.url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1))) {
            Some((scheme, address)) => format!("{scheme}://{address}"),
            None => self.url.clone(),
        }
    }

    pub fn is_at(&self, url: &str) -> bool {
        let url = url.trim_end_matches('/');
        url == self.url || url.strip_suffix("/ci") == Some(&self.url)
    }

    pub fn read_tls(&self) -> anyhow::Result<TlsPem> {
        let read = |key: &str, path: &Option<PathBuf>| {
            let text = |path: &PathBuf| {
                fs::read_to_string(path).with_context(|| format!("cannot read {key} {}", path.display()))
            };
            path.as_ref().map(text).transpose()
        };
        Ok(TlsPem {
            ca: read("tls-ca-file", &self.ca_file)?,
            certificate: read("tls-cert-file", &self.certificate_file)?,
            key: read("tls-key-file", &self.key_file)?.map(Into::into),
        })
    }
}
