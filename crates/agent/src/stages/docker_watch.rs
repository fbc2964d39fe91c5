//! Ends a job whose Docker has died or hangs, since each of its stages would wait for ever.

use std::sync::Arc;

use spotrunner_protocol::Cancel;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::Orders;
use crate::{executor::Context, host::until_docker_fails, log::LogWriter};

pub struct DockerWatch {
    /// Canceled once Docker is given up.
    pub lost: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl DockerWatch {
    pub fn start(context: Arc<Context>, orders: Arc<Orders>) -> Self {
        let lost = CancellationToken::new();
        let verdict = lost.clone();
        let watch = async move {
            let Some(settings) = &context.job.settings.docker else { return };
            let until_it_fails = |patience| {
                // A Docker that still carries the job's output is only slow.
                let mut length = context.log.length();
                until_docker_fails(settings, patience, move || {
                    let has_grown = length.has_changed().unwrap_or(false);
                    length.mark_unchanged();
                    has_grown
                })
            };
            // A canceled job has little to lose.
            let after_a_cancel = async {
                orders.canceled(Cancel::Graceful).await;
                until_it_fails(context.docker_patience / 4).await
            };
            let cause = tokio::select! {
                cause = until_it_fails(context.docker_patience) => cause,
                cause = after_a_cancel => cause,
            };
            context.log.error(format_args!("{cause}. Its own log, `journalctl -u docker`, may say why."));
            orders.give_up(&cause);
            verdict.cancel();
        };
        Self { lost, task: AbortOnDropHandle::new(tokio::spawn(watch)) }
    }

    /// Nothing may follow the log's last line.
    pub fn end(&self) {
        self.task.abort();
    }
}
