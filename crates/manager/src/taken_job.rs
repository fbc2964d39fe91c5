//! What the loop and a job's task share about that job.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use spotrunner_gitlab::{LogDelivery, Server};
use spotrunner_job::{Secret, Ticket};
use spotrunner_protocol::Progress;
use spotrunner_store::{JobKey, Receipt};
use tokio::sync::watch;

pub struct TakenJob {
    pub key: JobKey,
    pub receipt: Receipt<Server>,
    pub ticket: Ticket,
    pub origin: Origin,
    /// The agent's last word on this attempt.
    pub progress: watch::Sender<Progress>,
    pub log_delivery: Arc<LogDelivery>,
}

pub enum Origin {
    /// GitLab gave it to this process. The payload is here if the disk would not take it.
    GitLab {
        unstored: Option<Secret>,
    },
    Stored,
    /// Stored, and earlier processes have died of reading it.
    Poison,
}

impl TakenJob {
    pub fn new(key: JobKey, receipt: Receipt<Server>, ticket: Ticket, origin: Origin) -> Self {
        Self { key, receipt, ticket, origin, progress: watch::Sender::default(), log_delivery: Arc::default() }
    }

    pub fn deadline(&self) -> DateTime<Utc> {
        self.receipt.taken_at + self.ticket.timeout
    }
}
