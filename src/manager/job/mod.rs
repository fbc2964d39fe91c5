//! One job's life, as one task: the supervisor sees it run, while the uploader tells GitLab.

mod attempt;
mod dispatch;
mod journal;
mod supervisor;
mod tally;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures::FutureExt;
use journal::Journal;
use supervisor::Supervisor;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{Instrument, error, info_span};

use super::{
    Services,
    event::{Event, Events, JobNews},
};
use crate::{
    briefing,
    config::Runner,
    gitlab::{Feed, JobAddress, Server, Uploader},
    job::{Secret, Ticket},
    protocol::Progress,
    store::{JobEntry, JobKey, JobRecord, Receipt, StoreError, Table},
};

/// Even a job past its timeout is owed a final state, until GitLab has surely dropped it.
const DISK_PATIENCE: Duration = Duration::from_secs(24 * 3600);

pub struct TakenJob {
    pub key: JobKey,
    pub receipt: Receipt<Server>,
    pub ticket: Ticket,
    /// The disk would not take it.
    pub unstored_payload: Option<Secret>,
    /// The agent's last word on this attempt.
    pub progress: watch::Sender<Progress>,
}

impl TakenJob {
    pub fn new(key: JobKey, receipt: Receipt<Server>, ticket: Ticket, unstored_payload: Option<Secret>) -> Self {
        Self { key, receipt, ticket, unstored_payload, progress: watch::Sender::default() }
    }

    pub fn deadline(&self) -> DateTime<Utc> {
        self.receipt.taken_at + self.ticket.timeout
    }
}

pub async fn supervise(services: Arc<Services>, events: Events, job: Arc<TakenJob>, runner: Option<Arc<Runner>>) {
    let span = info_span!("job", job = job.ticket.id, pool = job.receipt.runner);
    let life = async {
        // After a panic the job is taken up again from the store, only to be failed.
        for has_panicked in [false, true] {
            let run = see_through(&services, &events, &job, runner.as_ref(), has_panicked);
            if AssertUnwindSafe(run).catch_unwind().await.is_ok() {
                break;
            }
        }
        let remove = || services.written(services.store.remove_job(job.key, Some(services.now()))).is_some();
        let mut is_removed = remove();
        events.send(Event::Job { key: job.key, news: JobNews::Reported }).await;
        // Its secrets must not stay behind. Should the process end first, the next start does this.
        while !is_removed {
            sleep(Duration::from_secs(5)).await;
            is_removed = remove();
        }
    };
    life.instrument(span).await;
}

async fn see_through(
    services: &Services,
    events: &Events,
    job: &TakenJob,
    runner: Option<&Arc<Runner>>,
    has_panicked: bool,
) {
    let open = || -> Result<_, StoreError> {
        if let Some(payload) = &job.unstored_payload {
            services.store.put_payload(job.key, &job.receipt, payload)?;
        }
        let mut record: JobRecord = services.store.get(Table::Jobs, &job.key.to_string())?.unwrap_or_default();
        if record.outcome.is_none() {
            record.entry.get_or_insert_with(|| JobEntry::taken(&job.receipt, &job.ticket));
        }
        let mut refusal = None;
        if let Some(runner) = runner.filter(|_| record.host.is_none() && record.outcome.is_none() && !has_panicked) {
            let (_, payload) = services.store.payload::<Server>(job.key)?;
            record.style.get_or_insert_with(|| briefing::log_style(payload.expose(), &runner.job));
            refusal = briefing::screen(payload.expose(), &runner.job).err();
        }
        Ok((record, refusal, services.store.job_log(job.key)?))
    };
    let opened = async {
        loop {
            match services.written(open()) {
                Some(opened) => return opened,
                None => sleep(Duration::from_secs(1)).await,
            }
        }
    };
    let Ok((record, refusal, log)) = timeout(DISK_PATIENCE, opened).await else {
        return error!("Giving up on a job that the disk would not take");
    };
    let feed = Feed::default();
    let uploader = Uploader {
        gitlab: services.gitlab.clone(),
        job: JobAddress {
            server: job.receipt.server.clone(),
            id: job.ticket.id,
            token: job.ticket.token.clone(),
            debug_trace: record.style.unwrap_or_default().debug_trace,
            caller: [
                runner.map(|runner| runner.short_token.clone()).unwrap_or_default(),
                services.identity.system_id.clone(),
            ],
        },
        known_failure_reasons: &job.ticket.failure_reasons,
        log: &log,
        feed: &feed,
    };
    let journal = Journal { services, key: job.key, record, log: &log, feed: &feed };
    let refusal = refusal.or(has_panicked.then(|| briefing::Refusal {
        reason: crate::job::Failure::System,
        message: "spotrunner met a bug; its own log has the details".into(),
    }));
    futures::join!(Supervisor::new(journal, events, job, runner).run(refusal), uploader.run(services.random()));
}
