//! Artifacts, between the project's folder and GitLab.

use std::{env, path::Path, time::Duration};

use anyhow::{Context, anyhow, bail};
use reqwest::{
    Client, Response, StatusCode, Url,
    header::{LOCATION, RETRY_AFTER},
    multipart::{Form, Part},
};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    Console, Place, Selection,
    archive::{self, Format, Level},
    download,
    shell_expansion::expand_from_environment,
    transfer::{self, RETRY_PAUSE},
};
use crate::{agent::log::Voice, job::Secret, protocol::TlsPem};

const TRIES: u32 = 3;
/// For answers that say "later": trouble with object storage, a rate limit, a restart.
const PATIENT_TRIES: u32 = 6;
const MOST_REDIRECTS: usize = 5;

#[derive(Clone, Serialize, Deserialize)]
pub struct GitLab {
    pub url: String,
    pub tls: TlsPem,
    pub job: u64,
    pub token: Secret,
    pub direct_download: bool,
    pub upload_timeout: Duration,
    pub response_timeout: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Download {
    pub job: u64,
    pub name: String,
    pub token: Secret,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Upload {
    pub name: String,
    pub selection: Selection,
    pub kind: String,
    pub format: String,
    pub expire_in: String,
}

/// A failed try, and how many tries such a failure deserves in all.
struct Setback {
    error: anyhow::Error,
    tries: u32,
    pause: Option<Duration>,
}

impl<E: Into<anyhow::Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self { error: error.into(), tries: TRIES, pause: None }
    }
}

impl GitLab {
    pub(super) async fn download_all(&self, place: &Place, downloads: &[Download]) -> anyhow::Result<()> {
        let client = transfer::client(&self.tls)?;
        for download in downloads {
            Console.notice(format_args!("Downloading artifacts for {} ({})...", download.name, download.job));
            let fetch =
                async |attempt| self.download(&client, place, download, self.direct_download && attempt == 1).await;
            let unpacked = persist(fetch).await.and_then(|file| archive::unpack(file.path(), &place.project));
            unpacked.with_context(|| format!("the artifacts of {} cannot be had", download.name))?;
        }
        Ok(())
    }

    async fn download(
        &self,
        client: &Client,
        place: &Place,
        from: &Download,
        direct: bool,
    ) -> Result<NamedTempFile, Setback> {
        let mut request = client.get(endpoint(&self.url, from.job)?).header("JOB-TOKEN", from.token.expose());
        if direct {
            request = request.query(&[("direct_download", "true")]);
        }
        let answer = async |request| tokio::time::timeout(self.response_timeout, transfer::send(request)).await?;
        let mut response = answer(request).await?;
        let (home, mut redirected) = (response.url().origin(), false);
        for _ in 0..MOST_REDIRECTS {
            let Some(target) = location(&response) else { break };
            redirected = target.origin() != home;
            let request = client.get(target);
            response =
                answer(if redirected { request } else { request.header("JOB-TOKEN", from.token.expose()) }).await?;
        }
        let advice = match response.status() {
            StatusCode::OK => {
                let file = NamedTempFile::new_in(&place.temp)?;
                // GitLab itself would count and audit each part as a download.
                let url = response.url().clone();
                download::receive(response, redirected.then_some(|| client.get(url.clone())), file.as_file()).await?;
                return Ok(file);
            }
            _ if redirected => {
                return Err(anyhow!("object storage answered {}", transfer::complaint(response).await).into());
            }
            StatusCode::NOT_FOUND => Some("They may have expired: run that job again"),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Some("This job's token may not read them"),
            _ => None,
        };
        Err(setback(response, advice).await)
    }

    pub(super) async fn upload_all(&self, place: &Place, uploads: &[Upload]) -> anyhow::Result<()> {
        let client = transfer::client(&self.tls)?;
        for upload in uploads {
            Console.notice("Uploading artifacts...");
            let uploaded = self.pack_and_upload(&client, place, upload).await;
            uploaded.with_context(|| format!("the {} artifact was not uploaded", upload.kind))?;
        }
        Ok(())
    }

    async fn pack_and_upload(&self, client: &Client, place: &Place, upload: &Upload) -> anyhow::Result<()> {
        let files = upload.selection.find(&place.project)?;
        if files.is_empty() {
            Console.error("No files to upload");
            return Ok(());
        }
        let name = expand_from_environment(&upload.name);
        let name = Path::new(&name).file_name().map_or("artifacts".into(), |name| name.to_string_lossy());
        let (format, name) = match upload.format.as_str() {
            "zip" => (Format::Zip, format!("{name}.zip")),
            "zipzstd" => (Format::ZipZstd, format!("{name}.zip")),
            "gzip" => (Format::GzipMembers, format!("{name}.gz")),
            "raw" => (Format::Raw, name.into_owned()),
            other => bail!("spotrunner does not know the artifact format {other:?}"),
        };
        let level = Level::named(&env::var("ARTIFACT_COMPRESSION_LEVEL").unwrap_or_default());
        let archive = NamedTempFile::new_in(&place.temp)?;
        archive::pack(&place.project, &files, format, level, archive.as_file())?;
        let mut url = endpoint(&self.url, self.job)?;
        let query =
            [("artifact_type", &upload.kind), ("artifact_format", &upload.format), ("expire_in", &upload.expire_in)];
        url.query_pairs_mut().extend_pairs(query.iter().filter(|(_, value)| !value.is_empty()));
        persist(async |_| self.upload(client, &mut url, archive.path(), &name).await).await?;
        Console.line(format_args!(
            "Uploaded {name} as {:?}, {} bytes",
            upload.kind,
            archive.as_file().metadata()?.len()
        ));
        Ok(())
    }

    async fn upload(&self, client: &Client, url: &mut Url, archive: &Path, name: &str) -> Result<(), Setback> {
        let sent = CancellationToken::new();
        let (body, length) = transfer::body_of(archive, sent.clone().drop_guard()).await?;
        let form = Form::new().part("file", Part::stream_with_length(body, length).file_name(name.to_owned()));
        let request = client.post(url.clone()).header("JOB-TOKEN", self.token.expose()).multipart(form);
        let response = tokio::select! {
            response = transfer::send(request.timeout(self.upload_timeout)) => response?,
            () = async { sent.cancelled().await; sleep(self.response_timeout).await } => {
                return Err(anyhow!("GitLab did not answer within `response_header_timeout`").into());
            }
        };
        let advice = match response.status() {
            status if status.is_success() => return Ok(()),
            StatusCode::TEMPORARY_REDIRECT => {
                // A Geo secondary names the primary, whose API has the same path.
                let mut target = location(&response).context("GitLab redirected the upload to nowhere")?;
                target.set_path(url.path());
                target.set_query(url.query());
                *url = target;
                None
            }
            StatusCode::PAYLOAD_TOO_LARGE => Some("Upload less, or have the project's maximum artifacts size raised"),
            StatusCode::FORBIDDEN => Some("The job is no longer running"),
            _ => None,
        };
        Err(setback(response, advice).await)
    }
}

fn endpoint(base: &str, job: u64) -> anyhow::Result<Url> {
    let base = base.trim_end_matches('/');
    Ok(Url::parse(&format!("{}/api/v4/jobs/{job}/artifacts", base.strip_suffix("/ci").unwrap_or(base)))?)
}

fn location(response: &Response) -> Option<Url> {
    let target = response.headers().get(LOCATION).filter(|_| response.status().is_redirection())?;
    response.url().join(target.to_str().ok()?).ok()
}

/// An answer that comes with `advice` is final.
async fn setback(response: Response, advice: Option<&str>) -> Setback {
    let later = response.status().is_server_error() || response.status() == StatusCode::TOO_MANY_REQUESTS;
    let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
    let said = transfer::complaint(response).await;
    match advice {
        Some(advice) => Setback { error: anyhow!("GitLab answered {said}. {advice}"), tries: 1, pause: None },
        None => Setback {
            error: anyhow!("GitLab answered {said}"),
            tries: if later { PATIENT_TRIES } else { TRIES },
            pause: asked.map(|seconds| Duration::from_secs(seconds.min(120))),
        },
    }
}

async fn persist<T>(mut attempt: impl AsyncFnMut(u32) -> Result<T, Setback>) -> anyhow::Result<T> {
    let mut number = 1;
    loop {
        match attempt(number).await {
            Ok(value) => return Ok(value),
            Err(setback) if number >= setback.tries => return Err(setback.error),
            Err(setback) => {
                Console.warning(format_args!("{:#}. Trying again.", setback.error));
                sleep(setback.pause.unwrap_or(RETRY_PAUSE * number)).await;
            }
        }
        number += 1;
    }
}
