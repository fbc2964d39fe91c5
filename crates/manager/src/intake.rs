//! Takes jobs from GitLab, within every limit and in turn between the runners.

use std::sync::Arc;

use spotrunner_config::Runner;
use spotrunner_gitlab::{ApiError, JobRequest, Offer};
use spotrunner_job::Ticket;
use spotrunner_job_setup as job_setup;
use spotrunner_store::{JobKey, Receipt, Store};
use tokio::time::Instant;
use tracing::info;

use crate::{
    Services,
    containment::contain,
    event::{Event, Polled},
    jobs::{Jobs, clear_away},
    overrides::Overrides,
    runners::{RunnerState, Runners},
    taken_job::{Origin, TakenJob},
    tasks::Tasks,
};

/// One round of asking.
pub struct Intake<'a> {
    pub services: &'a Arc<Services>,
    pub runners: &'a mut Runners,
    pub jobs: &'a mut Jobs,
    pub overrides: &'a Overrides,
    pub tasks: &'a mut Tasks,
    pub concurrent: u32,
}

impl Intake<'_> {
    /// Opens the requests that are due, and says when the next one is.
    pub fn run(mut self) -> Option<Instant> {
        loop {
            let now = Instant::now();
            if self.jobs.census().all.counted + self.runners.hopeful_requests() >= self.concurrent {
                return None;
            }
            let willing = self.runners.iter().filter(|runner| self.has_room(runner));
            let turns = willing.filter_map(|runner| {
                Some((runner.poller.next_ask(&runner.config)?.max(now), runner.poller.last_asked, runner))
            });
            let (due, _, runner) = turns.min_by_key(|(due, last_asked, _)| (*due, *last_asked))?;
            if due > now {
                return Some(due);
            }
            self.ask(runner.config.clone());
        }
    }

    fn has_room(&self, runner: &RunnerState) -> bool {
        let jobs = self.jobs.census().of(&runner.config.id);
        !self.overrides.is_emptying(runner)
            && runner.config.limit.is_none_or(|limit| jobs.counted + runner.poller.open() < limit)
            && (runner.config.pool.is_none() || jobs.unplanned + runner.poller.open() < runner.room)
    }

    fn ask(&mut self, runner: Arc<Runner>) {
        // The request's number becomes its job's key.
        let (key, services) = (self.jobs.new_key(), self.services.clone());
        let Some(poller) = self.runners.get_mut(&runner.id).map(|state| &mut state.poller) else { return };
        poller.asked(key);
        let request = JobRequest {
            token: runner.token.clone(),
            short_token: runner.short_token.clone(),
            system_id: services.identity.system_id.clone(),
            executor: runner.executor(),
            features: job_setup::features(&runner.job),
            labels: runner.labels.clone(),
            gpus: runner.job.docker.as_ref().and_then(|docker| docker.resources.gpus.clone()),
            last_update: poller.last_update.clone(),
        };
        self.tasks.spawn(|events| async move {
            let answer = poll(&services, &runner, &request, key).await;
            events.send(Event::Polled { request: key, answer }).await;
        });
    }
}

async fn poll(services: &Services, runner: &Runner, request: &JobRequest, key: JobKey) -> Polled {
    let (gitlab_runner, labels @ [token, name, system_id]) =
        (&services.metrics.gitlab_runner, services.labels_of(runner));
    gitlab_runner.feeds.with_label_values(&labels).inc();
    let (payload, refusal) = match services.gitlab.request_job(&runner.server, request).await {
        Ok(Offer::Job(payload)) => (payload, None),
        Ok(Offer::Part(head, refusal)) => (head, Some(refusal)),
        Ok(Offer::Nothing { last_update, long_polling }) => return Polled::Nothing { last_update, long_polling },
        Err(error) => {
            match error {
                ApiError::TokenRejected => gitlab_runner.health_check_failures.with_label_values(&labels).inc(),
                _ => gitlab_runner.processing_failures.with_label_values(&[token, name, system_id, "other"]).inc(),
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
    let storing = move |store: &Store| (store.put_payload(key, &receipt, &payload), receipt, payload);
    let (stored, receipt, payload) = services.writer.in_files_at_once(storing).await;
    let is_stored = services.written(stored).is_some();
    let reading = async move { Some((Ticket::read(payload.expose().as_bytes())?, (!is_stored).then_some(payload))) };
    let Ok(Some((ticket, unstored))) = contain(services.reader.read(key, reading)).await else {
        clear_away(services, key, None).await;
        return Polled::Failed(ApiError::unavailable(
            "the answer holds no job's id and token. Check `url`, and any proxy in between",
        ));
    };
    gitlab_runner.jobs_total.with_label_values(&labels).inc();
    if let Some(queued) = ticket.queued_for {
        let durations =
            gitlab_runner.queue_duration.with_label_values(&[token, name, system_id, &ticket.project_jobs_running]);
        durations.observe(queued.as_secs_f64());
    }
    info!(
        runner = runner.short_token,
        pool = runner.id.as_str(),
        job = ticket.id,
        project = ticket.project_id,
        project_path = ticket.project_path,
        "Checking for jobs... received"
    );
    Polled::Job(Box::new(TakenJob::new(key, receipt, ticket, Origin::GitLab { unstored })))
}
