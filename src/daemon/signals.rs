//! Turns signals into commands.

use std::{io, sync::Arc};

use nix::sys::signal::{SigSet, Signal as Number};
use sd_notify::NotifyState;
use spotrunner_http::ConfigFile;
use spotrunner_manager::Command;
use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{Signal, SignalKind, signal},
};

use super::{reload::Reloader, systemd};

pub struct Signals {
    hangup: Signal,
    quit: Signal,
    terminate: Signal,
    interrupt: Signal,
    /// Only to register with, before there is a second thread. Any runtime that runs delivers the signals.
    _registrar: Runtime,
}

impl Signals {
    /// From here on a signal waits to be obeyed, instead of ending the process. There must be no other thread.
    pub fn catch() -> io::Result<Self> {
        // A handler is installed a moment before it has anyone to tell, and would drop what came in between.
        let held = SigSet::from_iter([Number::SIGHUP, Number::SIGQUIT, Number::SIGTERM, Number::SIGINT]);
        held.thread_block()?;
        let registrar = Builder::new_current_thread().enable_io().build()?;
        let kinds = [SignalKind::hangup(), SignalKind::quit(), SignalKind::terminate(), SignalKind::interrupt()];
        let [hangup, quit, terminate, interrupt] = kinds.map(|kind| {
            let _context = registrar.enter();
            signal(kind)
        });
        held.thread_unblock()?;
        Ok(Self { hangup: hangup?, quit: quit?, terminate: terminate?, interrupt: interrupt?, _registrar: registrar })
    }

    pub async fn obey(&mut self, reloader: &Arc<Reloader>) -> std::convert::Infallible {
        let Self { hangup, quit, terminate, interrupt, .. } = self;
        // Apart, so that a reload which waits on the disk keeps no stop waiting.
        let reloads = async {
            while hangup.recv().await.is_some() {
                let reloader = reloader.clone();
                let _ = tokio::spawn(async move { reloader.reload("SIGHUP").await }).await;
            }
        };
        let stops = async {
            loop {
                let command = tokio::select! {
                    Some(()) = quit.recv() => Command::Quit,
                    Some(()) = terminate.recv() => Command::Terminate,
                    Some(()) = interrupt.recv() => Command::Terminate,
                };
                // After QUIT it may run for hours yet, and STOPPING would start systemd's timeout.
                if matches!(command, Command::Terminate) {
                    systemd::notify(&[NotifyState::Stopping]);
                }
                reloader.control.tell(command).await;
            }
        };
        tokio::join!(reloads, stops).1
    }
}
