//! The signals that would otherwise end the process before its VM is deleted.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Interruptions {
    interrupt: Signal,
    others: [Signal; 3],
    has_come: bool,
}

impl Interruptions {
    pub fn catch() -> std::io::Result<Self> {
        let others = [signal(SignalKind::terminate())?, signal(SignalKind::hangup())?, signal(SignalKind::quit())?];
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, others, has_come: false })
    }

    /// Returns at once if one has come before.
    pub async fn first(&mut self) {
        if !self.has_come {
            let signals = self.others.iter_mut().chain([&mut self.interrupt]);
            futures::future::select_all(signals.map(|signal| Box::pin(signal.recv()))).await;
            self.has_come = true;
        }
    }

    /// Only Ctrl-C insists: a closing terminal or a service manager may send its signals in pairs.
    pub async fn insistence(&mut self) {
        self.interrupt.recv().await;
    }

    pub async fn unless<T>(&mut self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            () = self.first() => anyhow::bail!("interrupted"),
            done = work => Ok(done),
        }
    }
}
