//! One job's life, as one task: the supervisor sees it run, while the uploader tells GitLab.

mod attempt;
mod dispatch;
mod holding;
mod journal;
mod loss;
mod opening;
mod sizing;
mod supervisor;
mod tally;

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use futures::future::join_all;
use journal::{Journal, StoredLog};
use spotrunner_config::Runner;
use spotrunner_gitlab::{JobAddress, Uploader, UploaderHandle};
use spotrunner_link::{Connection, Link};
use spotrunner_protocol::ToAgent;
use spotrunner_store::{JobKey, Store, StoreError};
use supervisor::Supervisor;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, info_span};

use crate::{
    Services,
    containment::contain,
    event::{Event, Events, JobNews},
    taken_job::{Origin, TakenJob},
};

const LOCAL_RELEASE_TIMEOUT: Duration = Duration::from_secs(120);

pub async fn supervise(services: Arc<Services>, events: Events, job: Arc<TakenJob>, runner: Option<Arc<Runner>>) {
    let span = info_span!("job", job = job.ticket.id, pool = job.receipt.runner.as_str());
    let life = async {
        // After a panic the job is taken up again from the store, only to be failed.
        for has_panicked in [false, true] {
            if contain(see_through(&services, &events, &job, runner.as_ref(), has_panicked)).await.is_ok() {
                break;
            }
            Box::pin(end_local_agents(&services, job.key, LOCAL_RELEASE_TIMEOUT)).await;
        }
        // Tried first, so that a manager which exits after its last job leaves none behind.
        let ended_at = Some(services.now());
        let is_cleared = services.written(remove(&services, job.key, ended_at).await).is_some();
        events.send(Event::Job { key: job.key, news: JobNews::Reported }).await;
        if !is_cleared {
            clear_away(&services, job.key, ended_at).await;
        }
    };
    life.instrument(span).await;
}

/// A job's secrets must not stay behind. Should the process end first, the next start does this.
pub async fn clear_away(services: &Services, key: JobKey, ended_at: Option<DateTime<Utc>>) {
    while services.written(remove(services, key, ended_at).await).is_none() {
        sleep(Duration::from_secs(5)).await;
    }
}

async fn remove(services: &Services, key: JobKey, ended_at: Option<DateTime<Utc>>) -> Result<(), StoreError> {
    let record = move |store: &Store, files| store.remove_job_record(files, ended_at);
    services.writer.in_files_then_database(move |store| store.remove_job_files(key), record).await
}

/// For a job whose record cannot be relied on to name its agent.
pub async fn end_local_agents(services: &Services, key: JobKey, patience: Duration) {
    join_all((0..loss::MOST_ATTEMPTS).map(|attempt| end_local_agent(local_link(services, key, attempt), patience)))
        .await;
}

/// When this returns, the next job can have the folders.
async fn end_local_agent(link: Arc<dyn Link>, patience: Duration) {
    let release = async {
        let mut connection = Connection::open(&*link).await?;
        // Such an agent has one run in all its life.
        connection.send(ToAgent::Release { run: None }).await?;
        connection.next().await
    };
    // An agent that has not answered ends when its folder goes.
    let _ = timeout(patience, release).await;
    link.discard();
}

fn local_link(services: &Services, key: JobKey, attempt: u32) -> Arc<dyn Link> {
    services.hosts.local(&format!("{key}-{attempt}"))
}

async fn see_through(
    services: &Arc<Services>,
    events: &Events,
    job: &TakenJob,
    runner: Option<&Arc<Runner>>,
    has_panicked: bool,
) {
    let handle = UploaderHandle::reporting_to(job.log_delivery.clone());
    if let Origin::GitLab { .. } = job.origin {
        handle.confirm();
    }
    let uploader = |debug_trace| {
        let short_token = runner.map(|runner| runner.short_token.clone()).unwrap_or_default();
        let address = JobAddress {
            server: job.receipt.server.clone(),
            id: job.ticket.id,
            token: job.ticket.token.clone(),
            debug_trace,
            caller: [short_token, services.identity.system_id.clone()],
        };
        Uploader::new(services.gitlab.clone(), address, &handle)
    };
    // A job that the disk will not take is kept alive until it does, or GitLab ends the job.
    let opening = Box::pin(async {
        let uploader = uploader(false);
        tokio::select! {
            biased;
            opened = opening::open(services, job, runner, has_panicked) => Some(opened),
            () = uploader.keep_alive(services.random()) => None,
        }
    });
    let Some(opening::Opened { record, needs_saving, refusal, log, images }) = opening.await else {
        return Box::pin(end_local_agents(services, job.key, LOCAL_RELEASE_TIMEOUT)).await;
    };
    let uploader = uploader(record.style.unwrap_or_default().debug_trace);
    let journal = Journal { services, key: job.key, record, log: &log, uploader: &handle, runner, ended_run: None };
    let (mut supervisor, stored_log) = (Supervisor::new(journal, events, job, images), StoredLog(&log));
    futures::join!(
        supervisor.run(needs_saving, refusal),
        uploader.run(&stored_log, &job.ticket.failure_reasons, services.random())
    );
}
