//! Accepts connections, and bounds their number, their life and each caller's rate.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    net::IpAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    http::{HeaderValue, header::CONNECTION},
    serve::Listener,
};
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use spotrunner_pacing::RateLimit;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

const MOST_CONNECTIONS: usize = 128;
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);
const LARGEST_HEAD: usize = 32 * 1024;
/// Also how long an idle connection is kept.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// After this a connection gets as long again to finish its answer, which bounds a client that does not read.
const LIFE: Duration = Duration::from_secs(30);
/// One address may make 100 requests a second, after 1,000 at once.
const REQUEST_COST: Duration = Duration::from_millis(10);
const CREDIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Socket,
    Address(IpAddr),
}

/// Marks a request that exceeds its caller's rate.
#[derive(Clone, Copy)]
pub struct TooFast;

impl From<std::net::SocketAddr> for Peer {
    fn from(address: std::net::SocketAddr) -> Self {
        Self::Address(address.ip().to_canonical())
    }
}

impl From<tokio::net::unix::SocketAddr> for Peer {
    fn from(_: tokio::net::unix::SocketAddr) -> Self {
        Self::Socket
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket => formatter.write_str(crate::socket::NAME),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

pub async fn serve<L: Listener<Addr: Into<Peer>>>(mut listener: L, routes: Router) {
    let (mut open, rates) = (VecDeque::<(Peer, AbortOnDropHandle<()>)>::new(), Arc::new(Rates::default()));
    loop {
        let (stream, address) = listener.accept().await;
        open.retain(|(_, connection)| !connection.is_finished());
        if open.len() >= MOST_CONNECTIONS {
            open.remove(oldest_of_the_greediest(open.iter().map(|(peer, _)| *peer)));
        }
        let peer = address.into();
        let connection = tokio::spawn(converse(stream, peer, routes.clone(), rates.clone()));
        open.push_back((peer, AbortOnDropHandle::new(connection)));
        sleep(ACCEPT_PAUSE).await;
    }
}

/// Refusing the newcomer instead would let one client shut out the probes.
fn oldest_of_the_greediest(mut peers: impl Iterator<Item = Peer> + Clone) -> usize {
    let mut counts = BTreeMap::<Peer, usize>::new();
    peers.clone().for_each(|peer| *counts.entry(peer).or_default() += 1);
    let most = counts.values().max();
    peers.position(|peer| counts.get(&peer) == most).unwrap_or_default()
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, routes: Router, rates: Arc<Rates>) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: hyper::Request<_>| {
        let is_too_fast = !rates.admit(peer);
        request.extensions_mut().insert(peer);
        if is_too_fast {
            request.extensions_mut().insert(TooFast);
        }
        let answer = routes.call(request);
        async move {
            let mut answer = answer.await?;
            // From here on the caller is held to the pace at which connections are accepted.
            answer.headers_mut().extend(is_too_fast.then_some((CONNECTION, HeaderValue::from_static("close"))));
            Ok::<_, std::convert::Infallible>(answer)
        }
    });
    let mut options = http1::Builder::new();
    options.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(LARGEST_HEAD);
    let mut connection = std::pin::pin!(options.serve_connection(TokioIo::new(stream), service));
    if timeout(LIFE, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(LIFE, connection).await;
    }
}

/// Of each recent caller.
#[derive(Default)]
struct Rates(Mutex<BTreeMap<Peer, RateLimit>>);

impl Rates {
    fn admit(&self, peer: Peer) -> bool {
        let (mut callers, now) = (self.0.lock().expect("nothing panics under this lock"), Instant::now());
        callers.retain(|_, rate| !rate.is_rested());
        let rate = callers.entry(peer).or_insert_with(|| RateLimit::new(REQUEST_COST, CREDIT));
        let is_within_rate = rate.opens_at() < now;
        if is_within_rate {
            rate.spend();
        }
        is_within_rate
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

    use super::*;

    fn peer(last: u8) -> Peer {
        Peer::Address([10, 0, 0, last].into())
    }

    #[tokio::test(start_paused = true)]
    async fn one_address_is_held_to_its_rate_without_harm_to_another() {
        let rates = Rates::default();
        let admitted = |peer| (0..5000).filter(|_| rates.admit(peer)).count();
        assert_eq!([admitted(peer(1)), admitted(peer(2))], [1000, 1000]);
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(admitted(peer(1)), 100);
    }

    #[test]
    fn the_caller_with_most_connections_loses_its_oldest() {
        assert_eq!(oldest_of_the_greediest([1, 2, 3, 2, 3, 3].map(peer).into_iter()), 2);
    }

    /// How long the server bears with a client that sends `request` and reads nothing.
    async fn patience_with(request: &str) -> (Duration, DuplexStream) {
        let routes = Router::new().route("/", axum::routing::any(async |body: String| body + &"x".repeat(1 << 20)));
        let routes = routes.layer(axum::middleware::from_fn(crate::error_response::as_problems));
        let ((mut client, server), began) = (tokio::io::duplex(4096), Instant::now());
        client.write_all(request.as_bytes()).await.unwrap();
        converse(server, peer(1), routes, Arc::default()).await;
        (began.elapsed(), client)
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_is_dropped() {
        assert_eq!(patience_with("").await.0, HEAD_TIMEOUT);
        assert_eq!(patience_with("GET / HTTP/1.1\r\nHost").await.0, HEAD_TIMEOUT);
        assert_eq!(patience_with("GET / HTTP/1.1\r\n\r\n").await.0, 2 * LIFE);
        let (patience, mut client) = patience_with("PUT / HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf").await;
        let mut answer = String::new();
        client.read_to_string(&mut answer).await.unwrap();
        assert!(patience <= LIFE && answer.starts_with("HTTP/1.1 408"), "{patience:?} {answer}");
    }
}
