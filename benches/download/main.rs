//! A large object from a server that is slow on each connection: as one stream, and as the agent fetches it.

mod agent;
#[path = "../samples/mod.rs"]
mod samples;

use std::{
    convert::Infallible,
    fs::File,
    net::Ipv4Addr,
    ops::Range,
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use anyhow::ensure;
use axum::{
    Router,
    body::Body,
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, RANGE},
    },
    response::{IntoResponse, Response},
    routing::get,
};
use bytes::Bytes;
use futures::stream;
use spotrunner_sandbox::Server;
use tokio::time::{MissedTickBehavior, interval};

const OBJECT_BYTES: usize = 1_000_000_000;
/// One chunk in each interval makes 50 MB/s.
const CHUNK_BYTES: usize = 1_000_000;
const CHUNK_INTERVAL: Duration = Duration::from_millis(20);
/// The object repeats after this prime, so that a part in the wrong place does not match.
const PERIOD: usize = 1_000_003;

#[derive(Clone)]
struct Object {
    two_periods: Bytes,
}

impl Object {
    fn chunks(self, range: Range<usize>) -> impl Iterator<Item = Bytes> {
        let chunk = move |at| self.two_periods.slice(at % PERIOD..).slice(..CHUNK_BYTES.min(range.end - at));
        (range.start..range.end).step_by(CHUNK_BYTES).map(chunk)
    }

    fn is_in(&self, file: &File) -> anyhow::Result<bool> {
        let mut read = vec![0; CHUNK_BYTES];
        let is_there = |(number, chunk): (usize, Bytes)| {
            file.read_exact_at(&mut read, (number * CHUNK_BYTES) as u64).is_ok() && read == chunk
        };
        Ok(file.metadata()?.len() == OBJECT_BYTES as u64
            && self.clone().chunks(0..OBJECT_BYTES).enumerate().all(is_there))
    }
}

fn main() -> anyhow::Result<()> {
    if !std::env::args().any(|argument| argument == "--bench") {
        println!("download: skipped without --bench");
        return Ok(());
    }
    let object = Object { two_periods: samples::noise(PERIOD).repeat(2).into() };
    let routes = Router::new().route("/", get(answer)).with_state(object.clone());
    let server = Server::start(Ipv4Addr::LOCALHOST.into(), routes)?;
    let time = |name: &str, in_parts| {
        let (file, began) = (tempfile::tempfile()?, Instant::now());
        agent::fetch(&server.url(), in_parts, &file)?;
        let seconds = began.elapsed().as_secs_f64();
        ensure!(object.is_in(&file)?, "the file differs from the object");
        println!("1 GB as {name}: {seconds:.1} s, {:.0} MB/s", OBJECT_BYTES as f64 / 1e6 / seconds);
        Ok(seconds)
    };
    let (whole, in_parts) = (time("one stream", false)?, time("parallel ranges", true)?);
    println!("Parallel ranges are {:.1} times as fast.", whole / in_parts);
    Ok(())
}

async fn answer(State(object): State<Object>, headers: HeaderMap) -> Response {
    let asked = headers.get(RANGE).and_then(|range| {
        let (first, last) = range.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().ok()?..last.parse::<usize>().ok()? + 1)
    });
    let status = if asked.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let span = asked.as_ref().map(|it| [(CONTENT_RANGE, format!("bytes {}-{}/{OBJECT_BYTES}", it.start, it.end - 1))]);
    let range = asked.unwrap_or(0..OBJECT_BYTES);
    let headers = [(ETAG, "\"1\"".into()), (CONTENT_LENGTH, range.len().to_string())];
    let mut pace = interval(CHUNK_INTERVAL);
    // A reader that fell behind gets no burst to catch up with.
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let body = stream::unfold((object.chunks(range), pace), async |(mut chunks, mut pace)| {
        pace.tick().await;
        Some((Ok::<_, Infallible>(chunks.next()?), (chunks, pace)))
    });
    (status, span, headers, Body::from_stream(body)).into_response()
}
