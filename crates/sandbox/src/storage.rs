//! Cloud Storage's XML API, for V4 signed URLs only. Every bucket exists, unless its name begins with `no-such`.

use std::{
    collections::BTreeMap,
    io,
    net::IpAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::SystemTime,
};

use axum::{
    Router,
    extract::State,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use chrono::{NaiveDateTime, Utc};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sha2::{Digest, Sha256};

use crate::{Account, Server, faults::Faults, server::lock};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const LONGEST_VALIDITY_SECONDS: i64 = 7 * 86_400;

pub struct Storage {
    server: Server,
    shared: Arc<Shared>,
}

struct Shared {
    account: Arc<Account>,
    /// By `bucket/object`.
    objects: Mutex<BTreeMap<String, Object>>,
    answers: Mutex<Vec<(Method, StatusCode)>>,
    faults: Mutex<Faults<(), StatusCode>>,
    longest_validity: AtomicU64,
}

#[derive(Clone)]
struct Object {
    bytes: Bytes,
    written: SystemTime,
}

impl Storage {
    pub fn start(ip: IpAddr, account: Arc<Account>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            account,
            objects: Mutex::default(),
            answers: Mutex::default(),
            faults: Mutex::default(),
            longest_validity: AtomicU64::new(0),
        });
        Ok(Self { server: Server::start(ip, Router::new().fallback(answer).with_state(shared.clone()))?, shared })
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    /// By `bucket/object`.
    pub fn objects(&self) -> BTreeMap<String, Bytes> {
        lock(&self.shared.objects).iter().map(|(name, object)| (name.clone(), object.bytes.clone())).collect()
    }

    pub fn put(&self, name: &str, bytes: impl Into<Bytes>) {
        lock(&self.shared.objects).insert(name.into(), Object { bytes: bytes.into(), written: SystemTime::now() });
    }

    /// Each request's method and status so far, such as `GET 404`.
    pub fn answers(&self) -> Vec<String> {
        lock(&self.shared.answers).iter().map(|(method, status)| format!("{method} {}", status.as_u16())).collect()
    }

    /// In seconds, of the URLs that have been used.
    pub fn longest_validity(&self) -> u64 {
        self.shared.longest_validity.load(Ordering::Relaxed)
    }

    pub fn fail(&self, status: StatusCode, times: usize) {
        lock(&self.shared.faults).line_up((), status, times);
    }
}

async fn answer(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let name = percent_decode_str(uri.path().trim_start_matches('/')).decode_utf8_lossy().into_owned();
    let response = if let Some(status) = lock(&shared.faults).meet(()) {
        refusal(status, "InternalError")
    } else if is_signed(&shared.account, &method, &uri, &headers) != Some(true) {
        refusal(StatusCode::FORBIDDEN, "SignatureDoesNotMatch")
    } else if name.starts_with("no-such") {
        refusal(StatusCode::NOT_FOUND, "NoSuchBucket")
    } else {
        act(&shared, &method, name, &headers, body)
    };
    let validity = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
        .find_map(|(key, value)| value.parse().ok().filter(|_| key == "X-Goog-Expires"));
    shared.longest_validity.fetch_max(validity.unwrap_or(0), Ordering::Relaxed);
    lock(&shared.answers).push((method, response.status()));
    response
}

fn act(shared: &Shared, method: &Method, name: String, headers: &HeaderMap, body: Bytes) -> Response {
    let mut objects = lock(&shared.objects);
    let needs: &[&str] = match (method, objects.contains_key(&name)) {
        (&Method::PUT, false) => &["create"],
        (&Method::PUT, true) => &["create", "delete"],
        (&Method::DELETE, _) => &["delete"],
        (_, true) => &["get"],
        // Only an account that may list is told that an object is missing.
        (_, false) => &["get", "list"],
    };
    if needs.iter().any(|verb| shared.account.rights.lacks(&format!("storage.objects.{verb}"))) {
        return refusal(StatusCode::FORBIDDEN, "AccessDenied");
    }
    let found = match *method {
        Method::PUT => {
            objects.insert(name, Object { bytes: body, written: SystemTime::now() });
            Some(StatusCode::OK.into_response())
        }
        Method::DELETE => objects.remove(&name).map(|_| StatusCode::NO_CONTENT.into_response()),
        _ => objects.get(&name).map(|object| download(object.clone(), headers)),
    };
    found.unwrap_or_else(|| refusal(StatusCode::NOT_FOUND, "NoSuchKey"))
}

fn download(Object { bytes, written }: Object, headers: &HeaderMap) -> Response {
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let (tag, date) = (format!("\"{:08x}\"", crc32fast::hash(&bytes)), httpdate::HttpDate::from(written));
    let is_unchanged = match header("if-none-match") {
        Some(known) => known == tag,
        None => header("if-modified-since").and_then(|since| since.parse().ok()).is_some_and(|since| date <= since),
    };
    if header("if-match").is_some_and(|wanted| wanted != tag) {
        return refusal(StatusCode::PRECONDITION_FAILED, "PreconditionFailed");
    }
    let about = [("etag", tag), ("last-modified", date.to_string())];
    let range = header("range").and_then(|range| range.strip_prefix("bytes=")?.split_once('-'));
    let range =
        range.and_then(|(first, last)| Some((first.parse::<usize>().ok()?, last.parse().unwrap_or(usize::MAX))));
    match range {
        _ if is_unchanged => (StatusCode::NOT_MODIFIED, about).into_response(),
        None => (about, bytes).into_response(),
        Some((first, last)) if first >= bytes.len() || last < first => {
            refusal(StatusCode::RANGE_NOT_SATISFIABLE, "InvalidRange")
        }
        Some((first, last)) => {
            let last = last.min(bytes.len() - 1);
            let range = [("content-range", format!("bytes {first}-{last}/{}", bytes.len()))];
            (StatusCode::PARTIAL_CONTENT, about, range, bytes.slice(first..=last)).into_response()
        }
    }
}

fn is_signed(account: &Account, method: &Method, uri: &Uri, headers: &HeaderMap) -> Option<bool> {
    let mut query: BTreeMap<_, _> = url::form_urlencoded::parse(uri.query()?.as_bytes()).into_owned().collect();
    let signature = hex::decode(query.remove("X-Goog-Signature").or_else(|| query.remove("x-goog-signature"))?).ok()?;
    let (date, signed_headers) = (query.get("X-Goog-Date")?, query.get("X-Goog-SignedHeaders")?);
    let scope = query.get("X-Goog-Credential")?.strip_prefix(Account::EMAIL)?.strip_prefix('/')?;
    let age = Utc::now() - NaiveDateTime::parse_from_str(date, "%Y%m%dT%H%M%SZ").ok()?.and_utc();
    let validity: i64 = query.get("X-Goog-Expires")?.parse().ok()?;
    let names: Vec<_> = signed_headers.split(';').collect();
    let must_be_signed = |name: &&str| name.starts_with("x-goog-") || *name == "host";
    let all_signed = headers.keys().map(|name| name.as_str()).filter(must_be_signed).all(|name| names.contains(&name));
    if !all_signed || validity > LONGEST_VALIDITY_SECONDS || age.num_seconds() > validity {
        return Some(false);
    }
    let mut header_lines = String::new();
    for name in names {
        let value = std::str::from_utf8(headers.get(name)?.as_bytes()).ok()?;
        // Google's signers leave the port out.
        let value = if name == "host" { value.rsplit_once(':').map_or(value, |(host, _)| host) } else { value };
        header_lines += &format!("{name}:{}\n", value.split_whitespace().collect::<Vec<_>>().join(" "));
    }
    let pairs: Vec<_> =
        query.iter().map(|(key, value)| format!("{key}={}", utf8_percent_encode(value, RESERVED))).collect();
    let request =
        format!("{method}\n{}\n{}\n{header_lines}\n{signed_headers}\nUNSIGNED-PAYLOAD", uri.path(), pairs.join("&"));
    let message = format!("GOOG4-RSA-SHA256\n{date}\n{scope}\n{}", hex::encode(Sha256::digest(request)));
    Some(account.signed(message.as_bytes(), &signature))
}

fn refusal(status: StatusCode, code: &str) -> Response {
    (status, [("content-type", "application/xml")], format!("<Error><Code>{code}</Code></Error>")).into_response()
}
