//! Tells systemd that the manager is ready, alive, and what it is doing.

use std::{env, sync::Arc, time::Duration};

use sd_notify::NotifyState;
use spotrunner_manager::Control;
use tokio::time::sleep;

const INTERVAL: Duration = Duration::from_secs(3);

/// Each message follows an answer from the manager's loop, so a stuck loop starves the watchdog.
pub async fn report(control: Arc<Control>) {
    if env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    let interval = sd_notify::watchdog_enabled().map_or(INTERVAL, |deadline| INTERVAL.min(deadline / 3));
    let mut ready = Some(NotifyState::Ready);
    loop {
        if let Ok(snapshot) = control.snapshot().await {
            let line = format!("{}. {}", snapshot.status.verdict(), snapshot.status.workload());
            let states = [NotifyState::Status(&line), NotifyState::Watchdog].into_iter().chain(ready.take());
            notify(&states.collect::<Vec<_>>());
        }
        sleep(interval).await;
    }
}

pub fn notify(states: &[NotifyState<'_>]) {
    // If systemd cannot be told, its own timeouts say so.
    let _ = sd_notify::notify(states);
}
