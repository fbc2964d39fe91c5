//! Takes jobs from GitLab, within every limit and in turn between the runners.

use std::sync::Arc;

use spotrunner_config::Runner;
use spotrunner_gitlab::{ApiError, JobRequest, Offer};
use spotrunner_job::Ticket;
use spotrunner_job_setup as job_setup;
use spotrunner_store::{JobKey, Receipt};
use tokio::time::Instant;
use tracing::info;

use crate::{
    Manager, Services,
    containment::contain,
    event::{Event, Polled},
    job::{Origin, TakenJob, clear_away},
    lanes::Lane,
};

impl Manager {
    /// Opens the requests that are due, and says when the next one is.
    pub(crate) fn ask_for_jobs(&mut self) -> Option<Instant> {
        loop {
            let now = Instant::now();
            let hopeful = self.open_requests(false);
            if self.jobs.values().filter(|job| job.is_counted()).count() as u32 + hopeful >= self.settings.concurrent {
                return None;
            }
            let willing = self.lanes.values().filter(|lane| self.has_room(lane));
            let turns = willing
                .filter_map(|lane| Some((lane.poller.next_ask(&lane.runner)?.max(now), lane.poller.last_asked, lane)));
            let (due, _, lane) = turns.min_by_key(|(due, last_asked, _)| (*due, *last_asked))?;
            if due > now {
                return Some(due);
            }
            self.ask(lane.runner.clone());
        }
    }

    fn has_room(&self, lane: &Lane) -> bool {
        let jobs = || self.jobs.values().filter(|job| job.lane == lane.runner.id && job.is_counted());
        let unplanned = jobs().filter(|job| job.is_unplanned()).count() as u32;
        !lane.is_retired
            && self.overrides.drain_of(&lane.runner.id).is_none()
            && lane.runner.limit.is_none_or(|limit| jobs().count() as u32 + lane.poller.open() < limit)
            && (lane.runner.pool.is_none() || unplanned + lane.poller.open() < lane.room)
    }

    fn ask(&mut self, runner: Arc<Runner>) {
        // The request's number becomes its job's key, so it must exceed those of all stored jobs.
        self.last_key += 1;
        let (key, services, events) = (self.last_key, self.services.clone(), self.events.clone());
        let Some(lane) = self.lanes.get_mut(&runner.id) else { return };
        lane.poller.asked(key);
        let request = JobRequest {
            token: runner.token.clone(),
            short_token: runner.short_token.clone(),
            system_id: services.identity.system_id.clone(),
            executor: runner.executor(),
            features: job_setup::features(&runner.job),
            last_update: lane.poller.last_update.clone(),
        };
        self.tasks.spawn(async move {
            let answer = poll(&services, &runner, &request, key).await;
            events.send(Event::Polled { request: key, answer }).await;
        });
    }

    pub(crate) fn polled(&mut self, request: JobKey, answer: Polled) {
        // A lane stays for as long as it has a request open, though its id may change.
        let Some(lane) = self.lanes.values_mut().find(|lane| lane.poller.has_open(request)) else { return };
        lane.poller.answered(request, &answer, &lane.runner, self.settings.check_interval);
        let id = lane.runner.id.clone();
        if let Polled::Job(job) = answer {
            self.admit(id, *job, None);
        }
    }
}

async fn poll(services: &Services, runner: &Runner, request: &JobRequest, key: JobKey) -> Polled {
    let (stock, labels @ [token, name, system_id]) = (&services.metrics.stock, services.labels_of(runner));
    stock.feeds.with_label_values(&labels).inc();
    let (payload, refusal) = match services.gitlab.request_job(&runner.server, request).await {
        Ok(Offer::Job(payload)) => (payload, None),
        Ok(Offer::Part(head, refusal)) => (head, Some(refusal)),
        Ok(Offer::Nothing { last_update, long_polling }) => return Polled::Nothing { last_update, long_polling },
        Err(error) => {
            match error {
                ApiError::TokenRejected => stock.health_check_failures.with_label_values(&labels).inc(),
                _ => stock.processing_failures.with_label_values(&[token, name, system_id, "other"]).inc(),
            }
            return Polled::Failed(error);
        }
    };
    let receipt = Receipt {
        runner: runner.id.clone(),
        token_fingerprint: runner.token_fingerprint(),
        executor: Some(runner.executor().into()),
        server: runner.server.clone(),
        taken_at: services.now(),
        output_limit_bytes: runner.job.output_limit_bytes,
        rerun: runner.rerun,
        max_wait: runner.max_wait,
        checksum: Some(crc32fast::hash(payload.expose().as_bytes())),
        refusal,
    };
    // Before anything else: until this is done, a crash strands the job.
    let is_stored = services.written(services.store.put_payload(key, &receipt, &payload)).is_some();
    let reading = async move { Some((Ticket::read(payload.expose().as_bytes())?, (!is_stored).then_some(payload))) };
    let Ok(Some((ticket, unstored))) = contain(services.reader.read(key, reading)).await else {
        clear_away(services, key, None).await;
        return Polled::Failed(ApiError::unavailable(
            "the answer holds no job's id and token. Check `url`, and any proxy in between",
        ));
    };
    stock.jobs_total.with_label_values(&labels).inc();
    if let Some(queued) = ticket.queued_for {
        let durations = stock.queue_duration.with_label_values(&[token, name, system_id, &ticket.project_jobs_running]);
        durations.observe(queued.as_secs_f64());
    }
    info!(
        runner = runner.short_token,
        pool = runner.id,
        job = ticket.id,
        project = ticket.project_id,
        "Checking for jobs... received"
    );
    Polled::Job(Box::new(TakenJob::new(key, receipt, ticket, Origin::GitLab { unstored })))
}
