//! When one runner asks GitLab for a job.

use std::{collections::BTreeMap, time::Duration};

use spotrunner_config::Runner;
use spotrunner_gitlab::ApiError;
use spotrunner_job::Queue;
use spotrunner_pacing::RateLimit;
use spotrunner_store::JobKey;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::event::Polled;

/// With the credit, this keeps a runner below GitLab's default limit of 2,000 requests a minute.
const SPACING: Duration = Duration::from_millis(35);
/// A quiet spell earns this much, which lets a pipeline's jobs be taken back to back.
const CREDIT: Duration = Duration::from_secs(5);
/// A request open for this long at a server that long-polls is being held, and a held request brings no job.
const HELD_AFTER: Duration = Duration::from_secs(2);
const REJECTED_PAUSE: Duration = Duration::from_secs(60);

struct Request {
    asked: Instant,
    may_be_held: bool,
    /// It carries an earlier token or address, so its failure says nothing of the present one.
    is_outdated: bool,
}

pub struct Poller {
    open: BTreeMap<JobKey, Request>,
    pub last_asked: Instant,
    next_ask: Instant,
    rate: RateLimit,
    pub last_update: Option<String>,
    long_polling: bool,
    /// The last answer was a job, so more may be queued.
    is_busy: bool,
    /// The last answer was a quick wake-up that said nothing new. Two in a row must not make a spin.
    was_woken: bool,
    pub problem: Option<String>,
    pub queue: Option<Queue>,
}

impl Poller {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            open: BTreeMap::new(),
            last_asked: now,
            next_ask: now,
            rate: RateLimit::new(SPACING, CREDIT),
            last_update: None,
            long_polling: false,
            is_busy: false,
            was_woken: false,
            problem: None,
            queue: None,
        }
    }

    /// For a new token or address.
    pub fn start_over(&mut self) {
        *self = Self { open: std::mem::take(&mut self.open), ..Self::new() };
        self.open.values_mut().for_each(|request| request.is_outdated = true);
    }

    pub fn open(&self) -> u32 {
        self.open.len() as u32
    }

    pub fn has_open(&self, request: JobKey) -> bool {
        self.open.contains_key(&request)
    }

    /// The open requests that may yet bring a job.
    pub fn hopeful(&self) -> u32 {
        self.open.values().filter(|request| !request.may_be_held || request.asked.elapsed() < HELD_AFTER).count() as u32
    }

    /// `None` while it has as many requests open as are of use.
    pub fn next_ask(&self, runner: &Runner) -> Option<Instant> {
        (self.open() < self.most_open(runner)).then_some(self.next_ask)
    }

    pub fn most_open(&self, runner: &Runner) -> u32 {
        if self.is_busy { runner.request_concurrency } else { 1 }
    }

    pub fn asked(&mut self, request: JobKey) {
        self.last_asked = Instant::now();
        self.rate.spend();
        self.next_ask = self.rate.opens_at().max(self.last_asked);
        // After a job `last_update` is stale, and GitLab looks at its queue however long that takes.
        let may_be_held = self.long_polling && !self.is_busy;
        self.open.insert(request, Request { asked: self.last_asked, may_be_held, is_outdated: false });
    }

    pub fn answered(&mut self, request: JobKey, answer: &Polled, runner: &Runner, interval: Duration) {
        let Some(Request { asked, is_outdated, .. }) = self.open.remove(&request) else { return };
        if is_outdated && matches!(answer, Polled::Failed(_)) {
            return;
        }
        self.is_busy = matches!(answer, Polled::Job(_));
        if let Polled::Job(job) = answer {
            self.queue = job.ticket.queue;
        }
        let was_woken = std::mem::take(&mut self.was_woken);
        let next = match answer {
            Polled::Job(_) if runner.strict_check_interval => asked + interval,
            Polled::Job(_) => asked,
            Polled::Nothing { last_update, long_polling } => {
                self.long_polling = *long_polling;
                let is_news = last_update.is_some() && *last_update != self.last_update;
                self.last_update = last_update.clone().or(self.last_update.take());
                let is_wake_up = last_update.is_none() && !was_woken;
                self.was_woken = last_update.is_none() && asked.elapsed() < HELD_AFTER;
                if *long_polling && (is_news || is_wake_up) { asked } else { asked + interval }
            }
            Polled::Failed(ApiError::TokenRejected) => Instant::now() + REJECTED_PAUSE,
            Polled::Failed(error) => Instant::now() + interval.max(error.retry_after()),
        };
        self.next_ask = self.next_ask.max(next);
        self.report(answer, runner);
    }

    fn report(&mut self, answer: &Polled, runner: &Runner) {
        let problem = if let Polled::Failed(error) = answer { Some(error.to_string()) } else { None };
        match &problem {
            _ if problem == self.problem => {}
            Some(error) => {
                warn!(runner = runner.short_token, pool = runner.id.as_str(), error, "Checking for jobs... failed")
            }
            None => info!(runner = runner.short_token, pool = runner.id.as_str(), "GitLab answers again"),
        }
        self.problem = problem;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pipeline_is_taken_at_once_and_an_endless_queue_within_gitlabs_limit() {
        let (mut poller, began, mut times) = (Poller::new(), Instant::now(), Vec::new());
        while began.elapsed() < Duration::from_secs(60) {
            poller.asked(JobKey(0));
            times.push(began.elapsed());
            tokio::time::advance(poller.next_ask - Instant::now()).await;
        }
        assert_eq!(times[100], Duration::ZERO);
        assert!((1700..=1860).contains(&times.len()), "{}", times.len());
    }
}
