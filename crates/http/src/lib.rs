//! The HTTP port and the admin socket: metrics and probes for all, the API and the page for token holders.

mod access;
mod api;
mod connections;
mod error_response;
mod ledger;
mod page;
mod past;
mod port;
mod probes;
pub mod socket;
mod token;

use std::{io, os::unix::net::UnixListener, sync::Arc, thread};

use async_trait::async_trait;
use axum::{Router, extract::DefaultBodyLimit, middleware};
pub use ledger::Ledger;
pub use page::STYLE as PAGE_STYLE;
pub use port::Port;
use spotrunner_manager::{Control, Health};
use spotrunner_metrics::Metrics;
use spotrunner_status::Configuration;
pub use token::{AdminToken, Tokens};

const LARGEST_BODY: usize = 16 * 1024;

/// All that the routes read and change.
pub struct Backend {
    pub control: Arc<Control>,
    pub health: Arc<Health>,
    pub metrics: Metrics,
    pub ledger: Ledger,
    pub tokens: Arc<Tokens>,
    pub config_file: Arc<dyn ConfigFile>,
}

#[async_trait]
pub trait ConfigFile: Send + Sync {
    /// Gives the config now in force, or the file's mistakes. `by` names the caller in the event.
    async fn reload(&self, by: &str) -> Result<Configuration, Vec<String>>;
}

/// Serves on one thread of its own, so that no load here takes a worker from the jobs.
pub fn serve(backend: Backend, socket: UnixListener, port: Option<Port>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (routes, context) = (routes(Arc::new(backend)), runtime.enter());
    socket.set_nonblocking(true)?;
    runtime.spawn(connections::serve(tokio::net::UnixListener::from_std(socket)?, routes.clone()));
    if let Some(port) = port {
        runtime.spawn(port.serve(routes));
    }
    drop(context);
    thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(std::future::pending::<()>())).map(drop)
}

fn routes(backend: Arc<Backend>) -> Router {
    let api = api::routes().layer(middleware::from_fn_with_state(backend.clone(), access::require_token));
    Router::new()
        .nest(api::PREFIX, api)
        .merge(page::routes())
        .route("/metrics", axum::routing::get(probes::metrics))
        .layer(middleware::from_fn(access::pace))
        .merge(probes::routes())
        .layer(DefaultBodyLimit::max(LARGEST_BODY))
        .layer(middleware::from_fn(error_response::as_problems))
        .with_state(backend)
}
