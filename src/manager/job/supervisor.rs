//! A job's story: find it a host, follow it there, and decide what the loss of that host means.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{oneshot, watch},
    time::{Instant, sleep_until, timeout},
};
use tracing::{info, warn};

use super::{
    TakenJob,
    attempt::{Ending, Host},
    journal::{Journal, Over},
    tally::builder_name,
};
use crate::{
    briefing::Refusal,
    config::Runner,
    job::{Failure, Outcome, Tone},
    link::{Connection, Link},
    manager::event::{Event, Events, HostRequest, JobNews, Lease, Offered, Wait},
    protocol::ToAgent,
    store::{JobHost, Loss, LossKind},
};

const MOST_RERUNS: u32 = 2;
/// Bounds the builders that one job can use up, should it be what breaks them.
const MOST_ATTEMPTS: u32 = 8;
const MOST_WAITING_NOTES: u32 = 10;
const LOCAL_RELEASE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Supervisor<'a> {
    pub journal: Journal<'a>,
    pub job: &'a TakenJob,
    events: &'a Events,
    /// As configured when the job was taken or resumed. A host comes with the current one.
    pub runner: Option<&'a Arc<Runner>>,
    /// The job's timeout, on the clock that does not jump.
    pub deadline: Instant,
    /// Those that are worth pulling ahead for later jobs, should this one get as far as its script.
    pub images: Vec<String>,
}

impl<'a> Supervisor<'a> {
    pub fn new(journal: Journal<'a>, events: &'a Events, job: &'a TakenJob, runner: Option<&'a Arc<Runner>>) -> Self {
        let deadline = Instant::now() + journal.services.until(job.deadline()).min(job.ticket.timeout);
        Self { journal, job, events, runner, deadline, images: Vec::new() }
    }

    pub async fn run(mut self, refusal: Option<Refusal>) {
        let outcome = self.conclude(refusal).await.unwrap_or(Outcome::failed(Failure::Canceled));
        self.tally_outcome(&outcome);
        self.journal.feed.finish(outcome);
        Box::pin(self.release_local_agent()).await;
        self.tell(JobNews::Vacated).await;
    }

    async fn conclude(&mut self, refusal: Option<Refusal>) -> Result<Outcome, Over> {
        self.journal.complete_note().await?;
        if self.journal.log.len() == 0 {
            let on =
                self.runner.map(|runner| format!("\n  on {} {}", runner.name, runner.short_token)).unwrap_or_default();
            let greeting = format!("Running with spotrunner {}{on}", env!("CARGO_PKG_VERSION"));
            self.journal.announce(Tone::Plain, &greeting, |_| {}).await?;
        }
        if let Some(Refusal { reason, message }) = refusal.filter(|_| self.journal.record.outcome.is_none()) {
            self.fail(reason, &message).await?;
        }
        loop {
            if let Some(outcome) = &self.journal.record.outcome {
                return Ok(outcome.clone());
            }
            // Boxed, so that a running job holds no memory for the steps before and after.
            let Some(host) = Box::pin(self.find_host()).await? else { continue };
            let ending = self.follow(&host).await;
            self.tally_attempt();
            match ending? {
                Ending::Finished(outcome) => {
                    self.journal.commit(|record| record.outcome = Some(outcome)).await?;
                    self.tell(JobNews::LeftItsFolders).await;
                }
                Ending::Failed(reason, message) => self.fail(reason, &message).await?,
                Ending::Lost(loss) => self.lose_host(&loss).await?,
            }
        }
    }

    /// `None` if the wait ended otherwise, with the record changed to say how.
    async fn find_host(&mut self) -> Result<Option<Host>, Over> {
        if let Some(JobHost::Local { .. }) = self.journal.record.host {
            return Ok(Some(Host {
                link: self.local_link(),
                fate: Arc::default(),
                runner: self.runner.cloned(),
                is_new: false,
            }));
        }
        let (reply, mut offered) = oneshot::channel();
        let (why_waiting, mut why) = watch::channel(None);
        let (record, feed) = (&self.journal.record, self.journal.feed);
        let is_resuming = record.host.is_some();
        let request =
            HostRequest { attempt: record.attempt, is_resuming, is_rerun: record.reruns > 0, reply, why_waiting };
        self.tell(JobNews::NeedsHost(request)).await;
        let (max_wait, mut notes) = (self.job.receipt.max_wait, 0);
        let (mut wait, mut patience) = (Wait::Builder(None), Instant::now() + max_wait);
        let (reason, message) = loop {
            tokio::select! {
                biased;
                () = feed.over.cancelled() => return Err(Over),
                () = feed.canceling.cancelled(), if !is_resuming => break (Failure::Canceled, "canceled".into()),
                () = sleep_until(self.deadline), if !is_resuming => break (Failure::Timeout, self.timeout_message()),
                offered = &mut offered => return self.accept(offered.unwrap_or(Offered::RunnerIsGone)).await,
                () = sleep_until(patience), if wait != Wait::Turn => {
                    let seconds = max_wait.as_secs();
                    break (Failure::System, format!("no builder was to be had within max_wait ({seconds} s)\n{wait}"));
                }
                Some(()) = async { why.changed().await.ok() } => {
                    if wait == Wait::Turn {
                        patience = Instant::now() + max_wait;
                    }
                    wait = why.borrow_and_update().clone().unwrap_or(wait);
                    notes += 1;
                    if notes <= MOST_WAITING_NOTES {
                        self.journal.announce(Tone::Plain, &wait.to_string(), |_| {}).await?;
                    }
                }
            }
        };
        self.fail(reason, &message).await.map(|()| None)
    }

    async fn accept(&mut self, offered: Offered) -> Result<Option<Host>, Over> {
        let waited = self.journal.services.since(self.job.receipt.taken_at).as_secs_f64();
        let (host, place, description) = match offered {
            Offered::Vm(lease) if self.journal.record.host.is_some() => {
                return Ok(Some(Host { link: lease.link, fate: lease.fate, runner: lease.runner, is_new: false }));
            }
            Offered::Vm(Lease { name, placement, is_warm, link, fate, runner }) => {
                let description = format!("builder {name} ({placement}, {})", if is_warm { "warm" } else { "fresh" });
                (Host { link, fate, runner, is_new: true }, JobHost::Vm { name, zone: placement.zone }, description)
            }
            Offered::Local(slot, runner) => {
                let description = format!("the manager's own host ({} executor)", runner.executor());
                let link = self.local_link();
                (
                    Host { link, fate: Arc::default(), runner: Some(runner), is_new: true },
                    JobHost::Local { slot },
                    description,
                )
            }
            Offered::BuilderIsGone => {
                let loss =
                    Loss { kind: LossKind::Vanished, cause: "was found gone".into(), at: self.journal.services.now() };
                return self.lose_host(&loss).await.map(|()| None);
            }
            Offered::RunnerIsGone => {
                return self.fail(Failure::System, super::dispatch::RUNNER_IS_GONE).await.map(|()| None);
            }
        };
        if self.journal.record.attempt == 0 {
            self.journal.services.metrics.job_wait.with_label_values(&[&self.job.receipt.runner]).observe(waited);
        }
        info!(builder = builder_name(Some(&place)), host = description, "Job placed");
        let queued = self
            .job
            .ticket
            .queued_for
            .map(|span| format!("{} s in GitLab's queue and ", span.as_secs()))
            .unwrap_or_default();
        let text = format!("Using {description}, after waiting {queued}{waited:.1} s here");
        self.journal.announce(Tone::Plain, &text, |record| record.host = Some(place)).await?;
        Ok(Some(host))
    }

    async fn lose_host(&mut self, loss: &Loss) -> Result<(), Over> {
        self.journal.record.count_loss(loss.kind);
        let (record, at) = (&self.journal.record, loss.at.format("%Y-%m-%d %H:%M:%S UTC"));
        let what = match &record.host {
            Some(JobHost::Vm { name, zone }) => format!("builder {name} in {zone} {} at {at}", loss.cause),
            _ => format!("the local agent {} at {at}", loss.cause),
        };
        let is_rerun = record.script_granted;
        if let Some(obstacle) = self.obstacle_to_another_attempt() {
            return self.fail(Failure::System, &format!("{what}. {obstacle}")).await;
        }
        let (kind, next) = match is_rerun {
            true => ("rerun", "The job runs again from the start once that VM has stopped"),
            false => ("move", "The script has not started, so the job moves to another builder"),
        };
        warn!(builder = builder_name(record.host.as_ref()), cause = what, "{next}");
        self.journal.services.metrics.job_restarts.with_label_values(&[&self.job.receipt.runner, kind]).inc();
        self.local_link().discard();
        let change = |record: &mut crate::store::JobRecord| {
            (record.attempt, record.reruns) = (record.attempt + 1, record.reruns + u32::from(is_rerun));
            (record.host, record.script_granted) = (None, false);
        };
        self.journal.announce(Tone::Warning, &format!("{what}. {next}"), change).await
    }

    fn obstacle_to_another_attempt(&self) -> Option<&'static str> {
        let record = &self.journal.record;
        let wants_rerun = match self.job.ticket.rerun.as_deref().map(str::to_lowercase).as_deref() {
            Some("always") => true,
            None | Some("") => self.job.receipt.rerun,
            Some(_) => false,
        };
        if self.journal.feed.canceling.is_cancelled() {
            Some("The job was being canceled")
        } else if record.uploads_granted {
            Some("It may have uploaded artifacts, which GitLab would not replace, so it cannot run again")
        } else if record.attempt + 1 >= MOST_ATTEMPTS {
            Some("It has lost too many builders to be given another")
        } else if !record.script_granted {
            None
        } else if !matches!(record.host, Some(JobHost::Vm { .. })) {
            Some("Its script had started")
        } else if !wants_rerun {
            Some(
                "Its script had started. To have such a job run again, set the variable SPOTRUNNER_RERUN to \"always\", or add `retry: {max: 2, when: runner_system_failure}`",
            )
        } else {
            (record.reruns >= MOST_RERUNS).then_some("It has been run again twice already")
        }
    }

    async fn fail(&mut self, reason: Failure, message: &str) -> Result<(), Over> {
        let label = if reason == Failure::System { " (system failure)" } else { "" };
        warn!(builder = builder_name(self.journal.record.host.as_ref()), cause = message, "Failing the job");
        let text = format!("Job failed{label}: {message}");
        self.journal.announce(Tone::Error, &text, |record| record.outcome = Some(Outcome::failed(reason))).await
    }

    pub fn timeout_message(&self) -> String {
        format!("execution took longer than {} s", self.job.ticket.timeout.as_secs())
    }

    fn local_link(&self) -> Arc<dyn Link> {
        self.journal.services.hosts.local(&format!("{}-{}", self.job.key, self.journal.record.attempt))
    }

    async fn release_local_agent(&self) {
        if let Some(JobHost::Local { .. }) = self.journal.record.host {
            let link = self.local_link();
            let release = async {
                let mut connection = Connection::open(&*link).await?;
                connection.send(ToAgent::Release { run: None }).await?;
                connection.next().await
            };
            // An agent that has not answered ends when its folder goes.
            let _ = timeout(LOCAL_RELEASE_TIMEOUT, release).await;
            link.discard();
        }
    }

    pub(super) async fn tell(&self, news: JobNews) {
        self.events.send(Event::Job { key: self.job.key, news }).await;
    }
}
