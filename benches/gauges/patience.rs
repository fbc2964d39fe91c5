//! Waits that end with an error on Ctrl-C, so that a run still removes what it made.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::ensure;
use nix::sys::signal::{SigHandler, Signal, signal};

const PAUSE: Duration = Duration::from_millis(50);

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn catch_interruptions() -> nix::Result<()> {
    extern "C" fn note(_: libc::c_int) {
        IS_INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for interruption in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(interruption, SigHandler::Handler(note)) }?;
    }
    Ok(())
}

pub fn until(what: &str, patience: Duration, mut is_so: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let deadline = Instant::now() + patience;
    loop {
        ensure!(!IS_INTERRUPTED.load(Ordering::Relaxed), "interrupted");
        if is_so()? {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "gave up after {} s of waiting for {what}", patience.as_secs());
        sleep(PAUSE);
    }
}

pub fn hold(span: Duration) -> anyhow::Result<()> {
    let began = Instant::now();
    until("time to pass", span + PAUSE, || Ok(began.elapsed() >= span))
}
