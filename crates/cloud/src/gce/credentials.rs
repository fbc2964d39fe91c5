//! Credentials that outlive a refusal. The SDK's own stop asking for a token after the first.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use google_cloud_auth::credentials::{
    Builder, CacheableResource, Credentials, CredentialsProvider, external_account, impersonated, service_account,
    user_account,
};
use google_cloud_gax::error::CredentialsError;
use http::{Extensions, HeaderMap};
use serde_json::Value;

#[derive(Clone, Debug, Default)]
pub struct Renewable {
    key_file: Option<PathBuf>,
    kept: Arc<Mutex<Option<Credentials>>>,
}

/// Without a file, the manager's default ones. An error quotes nothing of the file.
pub fn load(key_file: Option<&Path>) -> Result<Credentials, String> {
    let Some(path) = key_file else { return Builder::default().build().map_err(|error| error.to_string()) };
    let key = read_key(path)?;
    let built = match key["type"].as_str() {
        Some("service_account") => service_account::Builder::new(key).build().ok(),
        Some("authorized_user") => user_account::Builder::new(key).build().ok(),
        Some("impersonated_service_account") => impersonated::Builder::new(key).build().ok(),
        Some("external_account") => external_account::Builder::new(key).build().ok(),
        _ => None,
    };
    built.ok_or_else(|| format!("{} is not a credentials file of Google's", path.display()))
}

pub fn read_key(path: &Path) -> Result<Value, String> {
    let bytes = fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(serde_json::from_slice(&bytes).unwrap_or_default())
}

impl Renewable {
    pub fn new(key_file: Option<PathBuf>) -> Self {
        Self { key_file, kept: Arc::default() }
    }

    pub fn forget(&self) {
        *self.kept.lock().expect("nothing panics under this lock") = None;
    }

    fn current(&self) -> Result<Credentials, CredentialsError> {
        let mut kept = self.kept.lock().expect("nothing panics under this lock");
        let build = || load(self.key_file.as_deref()).map_err(|cause| CredentialsError::from_msg(false, cause));
        let credentials = kept.take().map_or_else(build, Ok)?;
        Ok(kept.insert(credentials).clone())
    }
}

impl CredentialsProvider for Renewable {
    async fn headers(&self, extensions: Extensions) -> Result<CacheableResource<HeaderMap>, CredentialsError> {
        self.current()?.headers(extensions).await.inspect_err(|error| {
            if !error.is_transient() {
                self.forget();
            }
        })
    }

    async fn universe_domain(&self) -> Option<String> {
        self.current().ok()?.universe_domain().await
    }
}
