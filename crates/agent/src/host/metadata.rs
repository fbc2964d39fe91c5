//! Compute Engine's metadata server, as this machine's own environment names it.

use std::{env, time::Duration};

use reqwest::{Client, Method, RequestBuilder, header::ETAG};

const DEADLINE: Duration = Duration::from_secs(3);
const LONG_POLL_SECONDS: u64 = 60;

#[derive(Clone)]
pub struct Metadata {
    client: Client,
    host: String,
}

impl Metadata {
    pub fn new() -> Self {
        let client = Client::builder().no_proxy().tls_certs_only([]).build().expect("these settings are valid");
        Self { client, host: env::var("GCE_METADATA_HOST").unwrap_or("metadata.google.internal".into()) }
    }

    pub async fn get(&self, path: &str) -> reqwest::Result<String> {
        Ok(self.request(Method::GET, path).send().await?.error_for_status()?.text().await?.trim().into())
    }

    pub async fn put(&self, path: &str, value: &'static str) -> reqwest::Result<()> {
        self.request(Method::PUT, path).body(value).send().await?.error_for_status().map(drop)
    }

    /// The value and its tag: at once without `last_tag`, else when it has changed or a minute has passed.
    pub async fn next(&self, path: &str, last_tag: Option<&str>) -> reqwest::Result<(String, Option<String>)> {
        let mut request = self.request(Method::GET, path);
        if let Some(tag) = last_tag {
            let query =
                [("wait_for_change", "true"), ("last_etag", tag), ("timeout_sec", &LONG_POLL_SECONDS.to_string())];
            request = request.query(&query).timeout(Duration::from_secs(LONG_POLL_SECONDS) + DEADLINE);
        }
        let response = request.send().await?.error_for_status()?;
        let tag = response.headers().get(ETAG).and_then(|tag| tag.to_str().ok()).map(String::from);
        Ok((response.text().await?.trim().into(), tag))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://{}/computeMetadata/v1/{path}", self.host);
        self.client.request(method, url).header("Metadata-Flavor", "Google").timeout(DEADLINE)
    }
}
