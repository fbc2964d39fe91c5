//! Signed URLs for cache objects, under gitlab-runner's object names.

use std::{collections::BTreeMap, env, fs, sync::OnceLock, time::Duration};

use anyhow::{Context, anyhow};
use google_cloud_auth::{
    credentials::{self, service_account},
    signer::Signer,
};
use google_cloud_storage::builder::storage::SignedUrlBuilder;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use reqwest::Method;
use serde_json::json;

use super::{Bucket, SigningKey};
use crate::{job::Secret, protocol::CacheUrls};

const LONGEST_VALIDITY: Duration = Duration::from_secs(7 * 86_400);

/// Whose caches these are.
pub struct CacheOwner<'a> {
    pub bucket: &'a Bucket,
    pub short_token: &'a str,
    pub project_id: u64,
}

#[derive(Default)]
pub struct CacheSigner {
    /// Kept because it holds a token. Key files are read anew for each job, so they can be rotated.
    default: OnceLock<Signer>,
}

impl CacheSigner {
    /// `keys` says of each cache key whether it may be saved.
    pub async fn sign(
        &self,
        owner: &CacheOwner<'_>,
        keys: BTreeMap<String, bool>,
        validity: Duration,
    ) -> anyhow::Result<BTreeMap<String, CacheUrls>> {
        let signer = self.signer(&owner.bucket.signing_key)?;
        let mut urls = BTreeMap::new();
        for (key, may_save) in keys {
            let url = |method: Method| {
                let builder = SignedUrlBuilder::for_object(
                    format!("projects/_/buckets/{}", owner.bucket.name),
                    owner.object(&key),
                );
                let builder = builder.with_method(method).with_expiration(validity.min(LONGEST_VALIDITY));
                match env::var("STORAGE_EMULATOR_HOST").ok().filter(|host| !host.is_empty()) {
                    Some(host) if host.contains("://") => builder.with_endpoint(host),
                    Some(host) => builder.with_endpoint(format!("http://{host}")),
                    None => builder,
                }
            };
            let mut signed = CacheUrls { get: url(Method::GET).sign_with(&signer).await?.into(), ..Default::default() };
            if may_save {
                let (name, value) = ("x-goog-meta-cachekey", utf8_percent_encode(&key, CONTROLS).to_string());
                signed.put = Some(Secret::from(url(Method::PUT).with_header(name, &value).sign_with(&signer).await?));
                signed.put_headers.insert(name.into(), value);
            }
            urls.insert(key, signed);
        }
        Ok(urls)
    }

    fn signer(&self, key: &SigningKey) -> anyhow::Result<Signer> {
        let account = match key {
            SigningKey::File(path) => {
                let text = fs::read(path).with_context(|| format!("cannot read CredentialsFile {}", path.display()))?;
                serde_json::from_slice(&text)
                    .map_err(|_| anyhow!("CredentialsFile {} is not a JSON key", path.display()))?
            }
            SigningKey::Inline { email, private_key } => {
                json!({ "client_email": email, "private_key": private_key, "private_key_id": "", "project_id": "" })
            }
            SigningKey::Default => {
                if self.default.get().is_none() {
                    let _ = self.default.set(credentials::Builder::default().build_signer()?);
                }
                return self.default.get().cloned().context("no default credentials");
            }
        };
        service_account::Builder::new(account)
            .build_signer()
            .map_err(|_| anyhow!("the cache's key is not a service account's"))
    }
}

impl CacheOwner<'_> {
    fn object(&self, key: &str) -> String {
        let runner = if self.bucket.shared { String::new() } else { format!("runner/{}/", self.short_token) };
        let separator = if self.bucket.path.is_empty() { "" } else { "/" };
        format!("{}{separator}{runner}project/{}/{key}", self.bucket.path, self.project_id)
    }
}
