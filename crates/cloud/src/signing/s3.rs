//! Presigned URLs for S3 and the servers that imitate it.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use reqwest::Method;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use spotrunner_job::{Secret, TlsPem};
use tokio::{sync::Mutex, time::Instant};
use tracing::warn;
use url::Url;

use super::Headers;
use crate::{S3, S3Server};

const DEFAULT_REGION: &str = "us-east-1";
const QUESTION_TIMEOUT: Duration = Duration::from_secs(5);
/// A server that only the builders can reach must not slow every job down.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(600);

/// What each bucket's server said, or when it failed to.
#[derive(Default)]
pub struct Regions(Mutex<BTreeMap<Url, Result<String, Instant>>>);

pub struct S3Signer<'a> {
    settings: &'a S3,
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
}

impl Regions {
    pub async fn signer_for<'a>(&self, name: &str, settings: &'a S3) -> anyhow::Result<S3Signer<'a>> {
        let first_guess = S3Signer::new(name, settings, settings.region.as_deref().unwrap_or(DEFAULT_REGION))?;
        if settings.region.is_some() {
            return Ok(first_guess);
        }
        let (mut known, address) = (self.0.lock().await, first_guess.bucket.base_url());
        if known.get(address).is_none_or(|said| said.as_ref().is_err_and(|at| at.elapsed() > ASK_AGAIN_AFTER)) {
            let said = first_guess.ask_region().await.map_err(|error| {
                let error = format!("{error:#}");
                warn!(bucket = name, error, "Assuming the region {DEFAULT_REGION}; set BucketLocation to be sure");
                Instant::now()
            });
            known.insert(address.clone(), said);
        }
        S3Signer::new(name, settings, known[address].as_deref().unwrap_or(DEFAULT_REGION))
    }
}

impl<'a> S3Signer<'a> {
    fn new(name: &str, settings: &'a S3, region: &str) -> anyhow::Result<Self> {
        let endpoint = match &settings.server {
            S3Server::At(url) => url.clone(),
            S3Server::Amazon { dual_stack, accelerate } => {
                let stack = if *dual_stack { ".dualstack" } else { "" };
                let host = if *accelerate { format!("s3-accelerate{stack}") } else { format!("s3{stack}.{region}") };
                format!("https://{host}.amazonaws.com{}", if region.starts_with("cn-") { ".cn" } else { "" }).parse()?
            }
        };
        let host = endpoint.host_str().unwrap_or_default();
        let owners = [".amazonaws.com", ".amazonaws.com.cn", "storage.googleapis.com", ".aliyuncs.com"];
        // A certificate for `*.host` does not cover a bucket with a dot in its name.
        let has_host_of_its_own =
            owners.iter().any(|owner| host.ends_with(owner)) && !(endpoint.scheme() == "https" && name.contains('.'));
        let style = match settings.path_style.unwrap_or(!has_host_of_its_own) {
            true => UrlStyle::Path,
            false => UrlStyle::VirtualHost,
        };
        let bucket = rusty_s3::Bucket::new(endpoint, style, name.to_owned(), region.to_owned())
            .context("BucketName and ServerAddress make no host name; set PathStyle = true")?;
        let (key, secret) = (&settings.access_key, settings.secret_key.expose());
        let credentials = match &settings.session_token {
            Some(token) => Credentials::new_with_token(key, secret, token.expose()),
            None => Credentials::new(key, secret),
        };
        Ok(Self { settings, bucket, credentials })
    }

    pub fn put_headers(&self, cache_key: &str) -> Headers {
        // Signer and server may disagree on a run of spaces.
        let key = ("x-amz-meta-cachekey", cache_key.replace(' ', "%20"));
        self.settings.encryption.iter().cloned().chain([key]).map(|(name, value)| (name.into(), value)).collect()
    }

    pub fn url(&self, method: &Method, object: &str, headers: &Headers, validity: Duration) -> Secret {
        let url = match *method {
            Method::PUT => {
                let mut action = self.bucket.put_object(Some(&self.credentials), object);
                headers.iter().for_each(|(name, value)| action.headers_mut().insert(name, value));
                action.sign(validity)
            }
            Method::DELETE => self.bucket.delete_object(Some(&self.credentials), object).sign(validity),
            _ => self.bucket.get_object(Some(&self.credentials), object).sign(validity),
        };
        url.into()
    }

    async fn ask_region(&self) -> anyhow::Result<String> {
        let mut action = self.bucket.get_object(Some(&self.credentials), "");
        action.query_mut().insert("location", "");
        let client = TlsPem::default().http_client()?.timeout(QUESTION_TIMEOUT).build()?;
        let answer = async { client.get(action.sign(Duration::from_secs(600))).send().await?.text().await };
        // The error would show the signed URL.
        region_in(&answer.await.map_err(reqwest::Error::without_url)?).context("the server does not tell the region")
    }
}

/// Amazon names the right region in its refusal of the wrong one.
fn region_in(answer: &str) -> Option<String> {
    let content = |tag| {
        let (attributes, rest) = answer.split_once(&format!("<{tag}"))?.1.split_once('>')?;
        Some(if attributes.ends_with('/') { "" } else { rest.split_once('<')?.0.trim() })
    };
    match content("LocationConstraint").or_else(|| content("Region").filter(|region| !region.is_empty()))? {
        "" => Some(DEFAULT_REGION.into()),
        "EU" => Some("eu-west-1".into()),
        region => {
            region.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)).then(|| region.into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_addressed_as_its_server_expects() {
        let address = |name: &str, server, path_style| {
            let settings = S3 {
                server,
                region: None,
                path_style,
                access_key: "key".into(),
                secret_key: "secret".into(),
                session_token: None,
                encryption: Vec::new(),
            };
            S3Signer::new(name, &settings, "eu-north-1").unwrap().bucket.base_url().to_string()
        };
        let amazon = |dual_stack, accelerate| S3Server::Amazon { dual_stack, accelerate };
        let at = |url: &str| S3Server::At(url.parse().unwrap());
        assert_eq!(address("ci", amazon(true, false), None), "https://ci.s3.dualstack.eu-north-1.amazonaws.com/");
        assert_eq!(address("a.b", amazon(false, false), None), "https://s3.eu-north-1.amazonaws.com/a.b/");
        assert_eq!(address("ci", amazon(false, true), None), "https://ci.s3-accelerate.amazonaws.com/");
        assert_eq!(address("ci", at("https://storage.googleapis.com"), None), "https://ci.storage.googleapis.com/");
        assert_eq!(address("ci", at("http://cache.test:9000"), None), "http://cache.test:9000/ci/");
        assert_eq!(address("ci", at("https://cache.test"), Some(false)), "https://ci.cache.test/");
    }

    #[test]
    fn the_region_is_read_from_an_answer_or_a_refusal() {
        for (answer, region) in [
            (r#"<LocationConstraint xmlns="x">eu-north-1</LocationConstraint>"#, Some("eu-north-1")),
            (r#"<LocationConstraint xmlns="x"/>"#, Some("us-east-1")),
            ("<LocationConstraint>EU</LocationConstraint>", Some("eu-west-1")),
            ("<Error><Region>ap-south-1</Region></Error>", Some("ap-south-1")),
            ("<Error><Code>AccessDenied</Code></Error>", None),
            ("<LocationConstraint>x.evil.test/</LocationConstraint>", None),
        ] {
            assert_eq!(region_in(answer).as_deref(), region, "{answer}");
        }
    }
}
