//! A job's story: find it a host, and follow it there until it has an outcome.

use std::{future::pending, sync::Arc};

use spotrunner_config::Runner;
use spotrunner_job::{Failure, Outcome, Refusal, Tone};
use spotrunner_link::Link;
use spotrunner_sizing::Usage;
use spotrunner_store::{JobHost, JobMachine, JobRecord};
use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep_until},
};
use tracing::{info, warn};

use super::{
    attempt::{Ending, Host},
    journal::{Journal, Over},
    tally::builder_name,
};
use crate::{
    event::{AttemptNews, Event, Events, HostRequest, JobNews, Lease, Offered, Wait},
    taken_job::TakenJob,
};

const MOST_WAITING_NOTES: u32 = 10;

pub struct Supervisor<'a> {
    pub journal: Journal<'a>,
    pub job: &'a TakenJob,
    events: &'a Events,
    /// The job's timeout, on the clock that does not jump.
    pub deadline: Instant,
    /// Those that are worth pulling ahead for later jobs, should this one get as far as its script.
    pub images: Vec<String>,
    /// Those that a builder can pull before it is given the job.
    open_images: Vec<String>,
    /// The loop has been asked to have another builder ready.
    pub has_standby: bool,
    /// Of the attempt that has just finished.
    pub usage: Option<Box<Usage>>,
    /// Its agent has kept the failed job's container.
    pub is_held: bool,
    /// As the last attempt's host came with it. That of a resumed job may not know its template's machine type.
    pub last_runner: Option<Arc<Runner>>,
}

impl<'a> Supervisor<'a> {
    pub fn new(journal: Journal<'a>, events: &'a Events, job: &'a TakenJob, open_images: Vec<String>) -> Self {
        let deadline = Instant::now() + journal.services.until(job.deadline()).min(job.ticket.timeout);
        Self {
            journal,
            job,
            events,
            deadline,
            images: Vec::new(),
            open_images,
            has_standby: false,
            usage: None,
            is_held: false,
            last_runner: None,
        }
    }

    pub async fn run(&mut self, needs_saving: bool, refusal: Option<Refusal>) {
        let outcome = self.conclude(needs_saving, refusal).await.unwrap_or(Outcome::failed(Failure::Canceled));
        self.tally_outcome(&outcome);
        self.journal.uploader.finish(outcome, !self.journal.record.is_log_mended);
        Box::pin(self.release_local_agent()).await;
        self.tell(JobNews::Vacated).await;
    }

    async fn conclude(&mut self, needs_saving: bool, refusal: Option<Refusal>) -> Result<Outcome, Over> {
        self.journal.mend_log().await?;
        if needs_saving {
            self.journal.commit(|_| {}).await?;
        }
        // The refusal is the first write, since any other would make a job whose record was lost look new.
        match refusal.filter(|_| self.journal.record.outcome.is_none()) {
            Some(Refusal { reason, message }) => self.fail(reason, &message).await?,
            None if self.journal.log.is_empty() => self.journal.announce(Tone::Plain, "", |_| {}).await?,
            None => {}
        }
        self.blame_earlier_builder().await;
        loop {
            if let Some(outcome) = &self.journal.record.outcome {
                return Ok(outcome.clone());
            }
            // Boxed, so that a running job holds no memory for the steps before and after.
            if !Box::pin(self.choose_size()).await? {
                continue;
            }
            let Some(host) = Box::pin(self.find_host()).await? else { continue };
            let ending = self.follow(&host).await;
            let progress = self.job.progress.send_replace(Default::default());
            self.tally_attempt(&progress, ending.as_ref().ok()).await;
            let Ok(ending) = ending else {
                self.note_attempt(spotrunner_status::word(Failure::Canceled), progress);
                return self.journal.commit(|_| {}).await.and(Err(Over));
            };
            self.note_attempt(ending.word(), progress);
            self.note_run(&ending, &host);
            match ending {
                Ending::Finished(outcome) => {
                    self.pass_on_hold(&host).await;
                    self.journal.commit(|record| record.outcome = Some(outcome)).await?;
                    self.tell(JobNews::LeftItsFolders).await;
                }
                Ending::Setback(outcome, cause) => self.meet_setback(outcome, &cause).await?,
                Ending::Outgrown => self.outgrow().await?,
                Ending::Failed(reason, message) => self.fail(reason, &message).await?,
                Ending::Lost(end) => self.lose_host(&end).await?,
            }
        }
    }

    /// `None` if the wait ended otherwise, with the record changed to say how, or must begin again.
    async fn find_host(&mut self) -> Result<Option<Host>, Over> {
        if let Some(JobHost::Local { .. }) = self.journal.record.host {
            return Ok(Some(Host {
                link: self.local_link(),
                handle: Arc::default(),
                runner: self.journal.runner.cloned(),
                slot: None,
                is_new: false,
            }));
        }
        let (reply, offered) = oneshot::channel();
        // The loop drops the request only as the process ends, which is no answer.
        let mut offered =
            std::pin::pin!(async { if let Ok(offered) = offered.await { offered } else { pending().await } });
        let (why_waiting, mut why) = watch::channel(None);
        let (record, uploader) = (&self.journal.record, self.journal.uploader);
        let is_resuming = record.host.is_some();
        let avoids = record.setback.as_ref().map(|setback| setback.builder.clone());
        let request = HostRequest {
            attempt: record.attempt,
            is_resuming,
            is_rerun: record.reruns > 0,
            left_behind: builder_name(record.left_behind.as_ref()).map(Into::into),
            avoids,
            outgrown: record.outgrown.clone(),
            size: record.size.clone(),
            lacks_runner: self.last_runner.is_none() && self.journal.runner.is_none(),
            images: self.open_images.clone(),
            reply,
            why_waiting,
            was_barred: false.into(),
        };
        self.has_standby = false;
        self.tell(JobNews::NeedsHost(request)).await;
        let (max_wait, mut notes) = (self.job.receipt.max_wait, 0);
        let (mut wait, mut patience) = (Wait::Builder(None), Instant::now() + max_wait);
        let (reason, message) = loop {
            tokio::select! {
                biased;
                () = uploader.over.cancelled() => return Err(Over),
                () = uploader.canceling.cancelled(), if !is_resuming => break (Failure::Canceled, "canceled".into()),
                () = sleep_until(self.deadline), if !is_resuming => break (Failure::Timeout, self.timeout_message()),
                offered = &mut offered => return self.accept(offered).await,
                () = sleep_until(patience), if wait.is_bounded() => {
                    let seconds = max_wait.as_secs_f64();
                    let cause = format!("no builder became available within max_wait ({seconds} s)");
                    self.tally_unplaced(&cause).await;
                    break (Failure::System, format!("{cause}\n{wait}"));
                }
                Some(()) = async { why.changed().await.ok() } => {
                    if !wait.is_bounded() {
                        patience = Instant::now() + max_wait;
                    }
                    wait = why.borrow_and_update().clone().unwrap_or(wait);
                    notes += 1;
                    // A restart is no reason to say it again.
                    let text = wait.to_string();
                    if notes <= MOST_WAITING_NOTES && !self.journal.record.cursor.note.trim_end().ends_with(&text) {
                        self.journal.announce(Tone::Plain, &text, |_| {}).await?;
                    }
                }
            }
        };
        self.fail(reason, &message).await.map(|()| None)
    }

    async fn accept(&mut self, offered: Offered) -> Result<Option<Host>, Over> {
        let wait = self.journal.services.since(self.job.receipt.taken_at);
        let waited = wait.as_secs_f64();
        let mut machine = None;
        let (host, place, description) = match offered {
            Offered::Vm(_, lease) if self.journal.record.host.is_some() => return Ok(Some(Host::of(&lease, false))),
            Offered::Vm(slot, lease) => {
                // After a restart, the builder's record is what leads the job back to it.
                tokio::select! {
                    biased;
                    () = lease.handle.stored_with(lease.uses) => {}
                    _ = lease.handle.ended() => {}
                    () = self.journal.uploader.over.cancelled() => return Err(Over),
                }
                let (host, description) = (Host::of(&lease, true), describe(&lease));
                let Lease { name, project, placement, slots, .. } = *lease;
                let (size, spot) = (placement.size().into(), placement.spot);
                machine = Some(JobMachine {
                    size,
                    machine_type: placement.machine_type,
                    spot,
                    slots,
                    zone: placement.zone.clone(),
                });
                (host, JobHost::Vm { name, zone: placement.zone, project: Some(project), slot }, description)
            }
            Offered::Local(slot, runner) => {
                let description = format!("the manager's own host ({} executor)", runner.executor());
                let link = self.local_link();
                (
                    Host { link, handle: Arc::default(), runner: Some(runner), slot: None, is_new: true },
                    JobHost::Local { slot },
                    description,
                )
            }
            Offered::RunnerIsBack(runner) => {
                self.last_runner = Some(runner);
                return Ok(None);
            }
            Offered::BuilderIsGone => return self.miss_builder().await.map(|()| None),
            Offered::RunnerIsGone => {
                return self.fail(Failure::System, super::dispatch::RUNNER_IS_GONE).await.map(|()| None);
            }
        };
        if self.journal.record.attempt == 0 {
            self.journal
                .services
                .metrics
                .job_wait
                .with_label_values(&[self.job.receipt.runner.as_str()])
                .observe(waited);
            self.tell(JobNews::Attempt(AttemptNews::Placed(wait))).await;
        }
        info!(builder = builder_name(Some(&place)), host = description, "Job placed");
        let queued = self
            .job
            .ticket
            .queued_for
            .map(|span| format!("{} s in GitLab's queue and ", span.as_secs()))
            .unwrap_or_default();
        let text = format!("Using {description}, after waiting {queued}{waited:.1} s here");
        let text = text + &machine.as_ref().and_then(|it| self.why_another_size(&it.size, &host)).unwrap_or_default();
        let change = |record: &mut JobRecord| {
            record.host = Some(place);
            record.entry.iter_mut().for_each(|entry| entry.machine = machine.take());
        };
        self.journal.announce(Tone::Plain, &text, change).await?;
        Ok(Some(host))
    }

    pub(super) async fn blame_earlier_builder(&self) {
        let record = &self.journal.record;
        if let Some(setback) = record.setback.as_ref().filter(|_| record.script_granted) {
            self.tell(JobNews::Blames(setback.clone())).await;
        }
    }

    pub(super) async fn fail(&mut self, reason: Failure, message: &str) -> Result<(), Over> {
        self.end(Outcome::failed(reason), message).await
    }

    pub(super) async fn end(&mut self, failure: Outcome, message: &str) -> Result<(), Over> {
        let is_system = matches!(failure, Outcome::Failed { reason: Failure::System, .. });
        let label = if is_system { " (system failure)" } else { "" };
        warn!(builder = builder_name(self.journal.record.host.as_ref()), cause = message, "Failing the job");
        let text = format!("Job failed{label}: {message}");
        self.journal.announce(Tone::Error, &text, |record| record.outcome = Some(failure)).await
    }

    pub fn timeout_message(&self) -> String {
        format!("execution took longer than {} s", self.job.ticket.timeout.as_secs())
    }

    pub(super) fn local_link(&self) -> Arc<dyn Link> {
        super::local_link(self.journal.services, self.job.key, self.journal.record.attempt)
    }

    async fn release_local_agent(&self) {
        if let Some(JobHost::Local { .. }) = self.journal.record.host {
            super::end_local_agent(self.local_link(), super::LOCAL_RELEASE_TIMEOUT).await;
        }
    }

    pub(super) async fn tell(&self, news: JobNews) {
        self.events.send(Event::Job { key: self.job.key, news }).await;
    }
}

fn describe(Lease { name, placement, is_warm, neighbours, .. }: &Lease) -> String {
    let company = match neighbours {
        0 => String::new(),
        1 => ", beside 1 other job".into(),
        _ => format!(", beside {neighbours} other jobs"),
    };
    format!("builder {name} ({placement}, {}{company})", if *is_warm { "warm" } else { "fresh" })
}
