//! Turns signals into commands.

use std::{io, sync::Arc};

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{reload::Reloader, systemd};
use crate::{http::ConfigFile, manager::Command};

pub struct Signals {
    hangup: Signal,
    quit: Signal,
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// From here on a signal waits to be obeyed, instead of ending the process.
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            quit: signal(SignalKind::quit())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn obey(mut self, reloader: Arc<Reloader>) {
        loop {
            let command = tokio::select! {
                _ = self.hangup.recv() => {
                    let _ = reloader.reload("SIGHUP").await;
                    continue;
                }
                _ = self.quit.recv() => Command::Quit,
                _ = self.terminate.recv() => Command::Terminate,
                _ = self.interrupt.recv() => Command::Terminate,
            };
            // After QUIT it may run for hours yet, and STOPPING would start systemd's timeout.
            if matches!(command, Command::Terminate) {
                systemd::notify(&[NotifyState::Stopping]);
            }
            reloader.control.tell(command).await;
        }
    }
}
