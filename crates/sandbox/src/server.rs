//! An HTTP server on a free port, with a thread and a runtime of its own.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpListener},
    sync::{Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
};

use axum::{Router, body::Body, extract::DefaultBodyLimit, response::Response, serve::ListenerExt};
use tokio::{runtime, sync::oneshot};

/// Bodies are held in memory.
const LARGEST_BODY: usize = 256 * 1024 * 1024;

pub struct Server {
    address: SocketAddr,
    runtime: runtime::Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn start(ip: IpAddr, router: Router) -> io::Result<Self> {
        let listener = listen(ip)?;
        let address = listener.local_addr()?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        runtime.spawn(serve(listener, router));
        let thread = thread::spawn(move || drop(runtime.block_on(stopped)));
        Ok(Self { address, runtime: handle, running: Some((stop, thread)) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Tasks spawned here end with the server.
    pub fn runtime(&self) -> &runtime::Handle {
        &self.runtime
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

pub(crate) fn listen(ip: IpAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((ip, 0))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

pub(crate) async fn serve(listener: TcpListener, router: Router) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| drop(stream.set_nodelay(true)));
    axum::serve(listener, router.layer(DefaultBodyLimit::max(LARGEST_BODY))).await
}

/// Closes the connection in place of an answer.
pub(crate) fn hang_up() -> Response {
    let broken = futures::stream::once(async { Err::<Vec<u8>, _>(io::Error::from(io::ErrorKind::ConnectionReset)) });
    Response::new(Body::from_stream(broken))
}

/// A failed test may poison a lock, and its report still needs what is behind it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
