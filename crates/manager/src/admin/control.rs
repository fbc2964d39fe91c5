//! The handle through which the rest of the process looks at the manager's loop and changes it.
//!
//! However many callers there are, the loop serves one look and one change at a time, with pauses between.

use std::{sync::Arc, time::Duration};

use spotrunner_config::Settings;
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::{Instant, sleep_until, timeout},
};

use super::{AdminError, Change, Snapshot};

const FRESH_FOR: Duration = Duration::from_millis(200);
const PAUSE_BETWEEN_CHANGES: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(5);

pub enum Command {
    Reload(Box<Settings>),
    /// Take no more jobs, and exit when the running ones are reported.
    Quit,
    /// Exit now. The next start picks up the jobs.
    Terminate,
    Describe(oneshot::Sender<Snapshot>),
    Change {
        change: Change,
        by: String,
        reply: oneshot::Sender<Result<(), AdminError>>,
    },
}

pub struct Control {
    commands: mpsc::Sender<Command>,
    latest: Mutex<Option<(Instant, Arc<Snapshot>)>>,
    last_change: Mutex<Instant>,
}

impl Control {
    pub fn new(commands: mpsc::Sender<Command>) -> Self {
        Self { commands, latest: Mutex::default(), last_change: Mutex::new(Instant::now()) }
    }

    /// Also brings the gauges up to date.
    pub async fn snapshot(&self) -> Result<Arc<Snapshot>, AdminError> {
        let look = async {
            let mut latest = self.latest.lock().await;
            if latest.as_ref().is_none_or(|(taken, _)| taken.elapsed() > FRESH_FOR) {
                let snapshot = self.ask(Command::Describe).await?;
                *latest = Some((Instant::now(), Arc::new(snapshot)));
            }
            latest.as_ref().map(|(_, snapshot)| snapshot.clone())
        };
        timeout(PATIENCE, look).await.ok().flatten().ok_or(AdminError::Unanswered)
    }

    /// `by` names the caller in the event. The change is stored when this returns.
    pub async fn change(&self, change: Change, by: String) -> Result<(), AdminError> {
        let turn = async {
            let mut last_change = self.last_change.lock().await;
            sleep_until(*last_change + PAUSE_BETWEEN_CHANGES).await;
            let answer = self.ask(|reply| Command::Change { change, by, reply }).await;
            *last_change = Instant::now();
            self.forget_snapshot().await;
            answer
        };
        timeout(PATIENCE, turn).await.ok().flatten().ok_or(AdminError::Unanswered)?
    }

    /// Waits only for room in the loop's queue.
    pub async fn tell(&self, command: Command) {
        // The loop is gone only when the process is about to end.
        let _ = self.commands.send(command).await;
        self.forget_snapshot().await;
    }

    /// After a change that the next snapshot must show.
    pub async fn forget_snapshot(&self) {
        *self.latest.lock().await = None;
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(command(reply)).await.ok()?;
        answer.await.ok()
    }
}
