//! The signals that would otherwise end the process before its VM is deleted.

use futures::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Interruptions(Vec<Signal>);

impl Interruptions {
    pub fn catch() -> std::io::Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
        kinds.into_iter().map(signal).collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    pub async fn unless<T>(&mut self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            () = self.next() => anyhow::bail!("interrupted"),
            done = work => Ok(done),
        }
    }
}
