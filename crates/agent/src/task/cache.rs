//! Caches, between the project's folder, a local archive and the bucket.

use std::{
    env,
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, anyhow, bail};
use bytesize::ByteSize;
use reqwest::{
    Client, RequestBuilder, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_TYPE, ETAG, LAST_MODIFIED},
};
use serde::{Deserialize, Serialize};
use spotrunner_job::{CacheUrls, TlsPem};
use spotrunner_protocol::{BucketFault, CacheUse};
use tempfile::NamedTempFile;

use super::{
    Console, Place, Selection,
    archive::{self, Format, Level},
    cache_ahead::Fetched,
    download,
    retry::{Kind, Miss, persist},
    selection::Files,
    transfer::{self, header},
};
use crate::{fault::explain, log::LogWriter};

const PARTIAL_PREFIX: &str = ".partial-";

#[derive(Clone, Serialize, Deserialize)]
pub struct CacheObject {
    pub label: String,
    /// The local archive, which is the only copy if there is no bucket.
    pub file: PathBuf,
    pub urls: Option<CacheUrls>,
}

/// The first key that has an archive wins. A key may have one under each of its names; the newer wins.
#[derive(Clone, Serialize, Deserialize)]
pub struct Restore {
    pub keys: Vec<Vec<CacheObject>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Save {
    pub object: CacheObject,
    pub selection: Selection,
    pub most_bytes: Option<u64>,
}

#[derive(Default)]
pub(super) struct Bucket {
    /// Made only if it is needed.
    client: Option<Client>,
    used: CacheUse,
    /// Of the last request.
    fault: Option<BucketFault>,
}

/// An archive that exists, with the bucket's answer if it is there.
pub(super) struct Offer<'a> {
    time: Option<SystemTime>,
    object: &'a CacheObject,
    response: Option<Response>,
}

/// Ends with 1 if a cache exists and could not be restored, which is worth another attempt.
pub(super) async fn restore_all(place: &Place, caches: &[Restore], patience: Duration) -> u8 {
    let (mut bucket, mut patience, mut code) = (Bucket::default(), Patience(Some(patience)), 0);
    let mut ahead = Fetched::take_from(&place.temp);
    for cache in caches {
        let mut result = CacheUse { misses: 1, ..CacheUse::default() };
        for names in &cache.keys {
            let Some(first) = names.first() else { continue };
            Console.notice(format_args!("Checking cache for {}...", first.label));
            let found = match ahead.take(names) {
                Some(found) => Ok(found),
                None => {
                    let found = patience.persist(async |_| bucket.fetch_newest(names).await).await;
                    found.inspect_err(|_| bucket.take_the_blame())
                }
            };
            match found.and_then(|found| unpack(place, found, &mut bucket.used)) {
                Ok(true) => {
                    Console.notice("Successfully extracted cache");
                    result = CacheUse { hits: 1, ..CacheUse::default() };
                    break;
                }
                Ok(false) => Console.line("There is no such cache yet"),
                Err(error) => {
                    Console.warning(format_args!("Failed to extract cache: {}", explain(&error)));
                    (code, result) = (1, CacheUse { errors: 1, ..CacheUse::default() });
                }
            }
        }
        bucket.used.add(result);
    }
    bucket.report();
    code
}

/// `found` comes with the bytes that were downloaded for it.
fn unpack(place: &Place, found: Option<(&CacheObject, u64)>, used: &mut CacheUse) -> anyhow::Result<bool> {
    let Some((object, bytes)) = found else { return Ok(false) };
    used.bytes_downloaded += bytes;
    let size = ByteSize(fs::metadata(&object.file)?.len()).display().si();
    match (&object.urls, bytes) {
        (None, _) => Console.line(format_args!("Using this machine's copy ({size}); the runner has no bucket")),
        (_, 0) => Console.line(format_args!("This builder's copy is up to date ({size})")),
        _ => Console.line(format_args!("Downloaded {size} from the bucket")),
    }
    // A bad archive left in place would pass for up to date, and never be replaced.
    archive::unpack(&object.file, &place.project).inspect_err(|_| drop(fs::remove_file(&object.file)))?;
    Ok(true)
}

pub(super) async fn save_all(place: &Place, caches: &[Save], patience: Duration) {
    let (mut bucket, mut patience) = (Bucket::default(), Patience(Some(patience)));
    for cache in caches {
        Console.notice(format_args!("Creating cache {}...", cache.object.label));
        if let Err(error) = save(&mut bucket, &mut patience, place, cache).await {
            Console.warning(format_args!("Failed to create cache: {}", explain(&error)));
            bucket.used.add(CacheUse { save_errors: 1, ..CacheUse::default() });
        }
    }
    bucket.report();
}

async fn save(bucket: &mut Bucket, patience: &mut Patience, place: &Place, cache: &Save) -> anyhow::Result<()> {
    let (object, files) = (&cache.object, cache.selection.find(&place.project)?);
    if files.is_empty() {
        Console.line("No files to cache");
        return Ok(());
    }
    if is_unchanged(&files, &object.file) && patience.0.is_some() && bucket.holds(object).await {
        Console.line("The cache is up to date");
        return Ok(());
    }
    let format = match env::var("CACHE_COMPRESSION_FORMAT").unwrap_or_default().to_lowercase().as_str() {
        "tarzstd" => Format::TarZstd,
        "zipzstd" => Format::ZipZstd,
        _ => Format::Zip,
    };
    let level = Level::named(&env::var("CACHE_COMPRESSION_LEVEL").unwrap_or_default());
    let partial = partial_beside(&object.file)?;
    archive::pack(&place.project, &files, format, level, partial.as_file())?;
    let size = settle(partial, &object.file)?.metadata()?.len();
    let shown = ByteSize(size).display().si();
    if let Some(urls) = &object.urls {
        if let Some(most) = cache.most_bytes.filter(|most| size > *most) {
            bail!("it has {size} bytes, and MaxUploadedArchiveSize is {most}");
        }
        let uploaded = patience.persist(async |_| bucket.upload(urls, &object.file).await).await;
        uploaded.inspect_err(|_| bucket.take_the_blame())?;
        Console.line(format_args!("Uploaded {shown} to the bucket"));
    } else {
        Console.line(format_args!("Kept {shown} on this machine; the runner has no bucket"));
    }
    bucket.used.add(CacheUse { saves: 1, ..CacheUse::default() });
    Console.notice("Created cache");
    Ok(())
}

fn is_unchanged(files: &Files, archive: &Path) -> bool {
    let Some(archived) = modified(archive) else { return false };
    files.values().all(|file| file.modified().is_ok_and(|time| time <= archived))
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}

/// Holds the bucket's tag for the content of the local archive.
fn tag_file(archive: &Path) -> PathBuf {
    archive.with_extension("etag")
}

fn partial_beside(archive: &Path) -> anyhow::Result<NamedTempFile> {
    let folder = archive.parent().context("the cache has no folder")?;
    fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))?;
    // A job that was stopped in mid-write left its own.
    for entry in
        fs::read_dir(folder)?.flatten().filter(|it| it.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX))
    {
        if modified(&entry.path()).and_then(|time| time.elapsed().ok()).is_some_and(|age| age.as_secs() > 3600) {
            fs::remove_file(entry.path()).ok();
        }
    }
    Ok(tempfile::Builder::new()
        .prefix(PARTIAL_PREFIX)
        .permissions(Permissions::from_mode(0o600))
        .tempfile_in(folder)?)
}

fn settle(partial: NamedTempFile, archive: &Path) -> anyhow::Result<File> {
    fs::remove_file(tag_file(archive)).ok();
    Ok(partial.persist(archive)?)
}

fn last_modified(response: &Response) -> Option<SystemTime> {
    httpdate::parse_http_date(&header(response, LAST_MODIFIED)?).ok()
}

fn request_timeout() -> Duration {
    let minutes = env::var("CACHE_REQUEST_TIMEOUT").ok().and_then(|it| it.parse::<u32>().ok()).filter(|it| *it > 0);
    Duration::from_secs(60) * minutes.unwrap_or(10)
}

impl Bucket {
    /// Standard error carries the figures to the agent.
    fn report(&self) {
        eprintln!("{}", serde_json::json!(self.used));
    }

    fn client(&mut self) -> Result<&Client, Miss> {
        let client = self.client.take().map_or_else(|| transfer::client(&TlsPem::default()), Ok);
        Ok(self.client.insert(client.map_err(|error| Kind::Other.of(error))?))
    }

    /// For a transfer that has been given up.
    fn take_the_blame(&mut self) {
        self.used.fault = self.used.fault.or(self.fault).or(Some(BucketFault::Other));
    }

    /// `None` if there is no such object.
    async fn send(&mut self, request: impl FnOnce(&Client) -> RequestBuilder) -> Result<Option<Response>, Miss> {
        self.fault = Some(BucketFault::Unreachable);
        let response = transfer::send(request(self.client()?).timeout(request_timeout())).await?;
        let status = response.status();
        if transfer::is_page(&response) && !transfer::says_later(status) {
            return Err(Kind::Outage.of(anyhow!("a proxy or firewall answered in the bucket's place with {status}")));
        }
        if status.is_success() {
            self.fault = None;
            return Ok(Some(response));
        }
        let said = transfer::opening(response).await;
        let (kind, fault) = match status {
            StatusCode::NOT_FOUND if said.contains("<Code>NoSuchBucket</Code>") => return Err(self.is_missing()),
            StatusCode::NOT_FOUND => {
                self.fault = None;
                return Ok(None);
            }
            StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED => (Kind::Other, BucketFault::Denied),
            _ if transfer::says_later(status) => (Kind::Outage, BucketFault::Unreachable),
            _ => (Kind::Other, BucketFault::Other),
        };
        self.fault = Some(fault);
        Err(kind.of(anyhow!("the bucket answered {}", transfer::describe(status, &said))))
    }

    fn is_missing(&mut self) -> Miss {
        self.fault = Some(BucketFault::Missing);
        Kind::Refusal.of(anyhow!("the bucket does not exist. Correct the runner's BucketName"))
    }

    async fn holds(&mut self, object: &CacheObject) -> bool {
        let Some(urls) = &object.urls else { return true };
        matches!(self.send(|client| client.get(urls.get.expose())).await, Ok(Some(_)))
    }

    async fn fetch_newest<'a>(&mut self, names: &'a [CacheObject]) -> Result<Option<(&'a CacheObject, u64)>, Miss> {
        let Some(offer) = self.find_newest(names).await? else { return Ok(None) };
        self.fetch(offer).await.map(Some)
    }

    pub async fn find_newest<'a>(&mut self, names: &'a [CacheObject]) -> Result<Option<Offer<'a>>, Miss> {
        let mut found = Vec::new();
        for (rank, object) in names.iter().enumerate().rev() {
            found.extend(match &object.urls {
                None => modified(&object.file).map(|time| Offer { time: Some(time), object, response: None }),
                Some(urls) => {
                    let response = match self.send(|client| client.get(urls.get.expose())).await {
                        // The other name is seldom there, and a miss is a 403 to an account that may not list.
                        Err(_) if rank > 0 => None,
                        response => response?,
                    };
                    response.map(|response| Offer { time: last_modified(&response), object, response: Some(response) })
                }
            });
        }
        Ok(found.into_iter().max_by_key(|offer| offer.time))
    }

    /// Brings the local archive up to date, and says how many bytes that took.
    pub async fn fetch<'a>(
        &mut self,
        Offer { time, object, response }: Offer<'a>,
    ) -> Result<(&'a CacheObject, u64), Miss> {
        let Some(response) = response else { return Ok((object, 0)) };
        let tag = header(&response, ETAG);
        if object.file.exists() && tag.is_some() && tag == fs::read_to_string(tag_file(&object.file)).ok() {
            return Ok((object, 0));
        }
        let partial = partial_beside(&object.file)?;
        let (client, url) = (self.client()?, response.url().clone());
        let again = || client.get(url.clone()).timeout(request_timeout());
        download::receive(response, Some(again), partial.as_file(), "Downloading cache").await?;
        let bytes = partial.as_file().metadata()?.len();
        settle(partial, &object.file)?.set_modified(time.unwrap_or(SystemTime::UNIX_EPOCH))?;
        fs::write(tag_file(&object.file), tag.unwrap_or_default())?;
        Ok((object, bytes))
    }

    /// The bucket keeps the old object unless all of the announced length arrives.
    async fn upload(&mut self, urls: &CacheUrls, archive: &Path) -> Result<(), Miss> {
        let no_address = || Kind::Refusal.of(anyhow!("the runner's manager gave no address to upload to"));
        let url = urls.put.as_ref().ok_or_else(no_address)?;
        let (body, length) = transfer::body_of(archive, "Uploading cache", ()).await?;
        let request = |client: &Client| {
            let mut request = client.put(url.expose()).header(CONTENT_LENGTH, length).body(body);
            if !urls.put_headers.keys().any(|name| name.eq_ignore_ascii_case(CONTENT_TYPE.as_str())) {
                request = request.header(CONTENT_TYPE, "application/octet-stream");
            }
            urls.put_headers.iter().fold(request, |request, (name, value)| request.header(name, value.as_bytes()))
        };
        let response = self.send(request).await?.ok_or_else(|| self.is_missing())?;
        self.used.bytes_uploaded += length;
        Ok(fs::write(tag_file(archive), header(&response, ETAG).unwrap_or_default())?)
    }
}

/// How long the bucket is waited for. `None` once it has stayed away: a job pays for that once in a stage.
struct Patience(Option<Duration>);

impl Patience {
    async fn persist<T>(&mut self, attempt: impl AsyncFnMut(u32) -> Result<T, Miss>) -> anyhow::Result<T> {
        let patience = self.0.context("the bucket could not be reached a moment ago")?;
        persist(patience, attempt).await.map_err(|miss| {
            self.0.take_if(|_| miss.kind == Kind::Outage);
            miss.error
        })
    }
}
