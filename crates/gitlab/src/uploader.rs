//! Carries one job's log and final state from the store to GitLab, and brings back a cancel.
//!
//! It keeps nothing durable: after a restart GitLab's 416 says where to go on. The log and the keep-alives travel
//! side by side, so that trouble with one never holds back the other.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use spotrunner_job::Outcome;
use spotrunner_pacing::Backoff;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{error, info, warn};

use crate::{Answer, ApiError, GitLab, JobAddress, LogSummary, Update, UploaderHandle, Verdict};

const FIRST_INTERVAL: Duration = Duration::from_secs(3);
/// A quiet job learns of a cancel only from the answer to this.
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const LARGEST_PATCH: u64 = 1024 * 1024;
const SMALLEST_PATCH: u64 = 1024;
/// A proxy may also hang up on a large body, but most failures have nothing to do with size.
const SMALLEST_PATCH_ON_A_GUESS: u64 = 64 * 1024;
/// How long a result waits for a log that is turned down, while GitLab takes the job's other calls.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(30);
/// The same for a log that meets errors, which tend to pass.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(75);
/// Outlasts the longest pause between two patches.
const LAST_TRY: Duration = Duration::from_secs(5);
/// GitLab's rate limits last a minute, and it drops a job that stays silent for much longer.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// GitLab itself waits five minutes for a log's chunks to be stored.
const CHECKSUM_PATIENCE: Duration = Duration::from_secs(600);
/// GitLab has long since dropped a job that it has not heard of for this long.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// A job's log, which only grows.
pub trait LogSource: Sync {
    fn bytes(&self) -> u64;
    /// CRC-32.
    fn checksum(&self) -> u32;
    fn read(&self, offset: u64, most: u64) -> std::io::Result<Vec<u8>>;
}

pub struct Uploader<'a> {
    gitlab: Arc<dyn GitLab>,
    job: JobAddress,
    handle: &'a UploaderHandle,
    contact: watch::Sender<Contact>,
}

#[derive(Clone, Copy)]
struct Contact {
    last_heard: Instant,
    interval: Duration,
    log: Flow,
    is_patching: bool,
    last_patch_began: Instant,
    is_failing: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Flowing,
    /// All of GitLab may be out of reach, and then the result could not be sent either.
    Failing {
        patience: Duration,
    },
    /// GitLab takes keep-alives, and no log.
    Blocked {
        patience: Duration,
        since: Instant,
    },
}

/// GitLab has ended the job, or has been out of reach for too long.
struct Over;

impl<'a> Uploader<'a> {
    pub fn new(gitlab: Arc<dyn GitLab>, job: JobAddress, handle: &'a UploaderHandle) -> Self {
        let contact = Contact {
            last_heard: Instant::now(),
            interval: FIRST_INTERVAL,
            log: Flow::Flowing,
            is_patching: false,
            last_patch_began: Instant::now(),
            is_failing: false,
        };
        Self { gitlab, job, handle, contact: watch::Sender::new(contact) }
    }

    /// Returns when GitLab has the final state, or wants nothing more.
    pub async fn run(&self, log: &dyn LogSource, known_failure_reasons: &[String], mut random: fastrand::Rng) {
        // Short at its longest, so that what waited through an outage follows within seconds.
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4), random.fork());
        let sent = tokio::select! {
            biased;
            sent = self.send_log(log, &mut backoff) => sent.map(Some),
            () = self.keep_alive(random) => Err(Over),
            () = self.await_blocked_log() => {
                error!("GitLab takes the job's updates but not its log, so the result is sent without the log's end. Check what a proxy or firewall in between allows of PATCH /api/v4/jobs/:id/trace");
                self.handle.delivery.is_given_up();
                Ok(None)
            }
        };
        if let (Ok(sent), Some(ending)) = (sent, self.handle.ending.get()) {
            let is_same = ending.is_log_intact && sent == Some(log.bytes());
            let summary = is_same.then(|| LogSummary { checksum: log.checksum(), bytes: log.bytes() });
            self.send_result(&ending.outcome, known_failure_reasons, summary, backoff).await;
        }
        self.handle.over.cancel();
    }

    /// Returns when GitLab wants nothing more.
    pub async fn keep_alive(&self, random: fastrand::Rng) {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10), random);
        loop {
            let Contact { last_heard, log, .. } = self.contact();
            let is_in_doubt = self.handle.awaits_confirmation() || matches!(log, Flow::Failing { .. });
            if !is_in_doubt && last_heard.elapsed() < KEEP_ALIVE {
                let _ = timeout(
                    KEEP_ALIVE - last_heard.elapsed().min(KEEP_ALIVE),
                    self.handle.confirmation_wanted.notified(),
                )
                .await;
                continue;
            }
            let heeded = match self.ask_how_it_stands().await {
                Ok(answer) => self.heed(answer).map(|()| backoff.reset()),
                Err(error) => self.wait_out(&error, &mut backoff).await,
            };
            if heeded.is_err() {
                return;
            }
        }
    }

    /// Returns how many bytes GitLab has, once the job has ended and none is left to send.
    async fn send_log(&self, log: &dyn LogSource, backoff: &mut Backoff) -> Result<u64, Over> {
        let (mut sent, mut furthest, mut most, mut was_redirected) = (0, 0, LARGEST_PATCH, false);
        loop {
            // Read before the log's length, so that a final state never overtakes the last lines.
            let has_ended = self.handle.ended.is_cancelled();
            let size = log.bytes().saturating_sub(sent).min(most);
            if size == 0 && has_ended {
                return Ok(sent);
            }
            if size > 0 {
                let error = match self.patch(log, sent, size).await {
                    Ok(Answer { verdict: Verdict::ResumeAt(offset), .. }) => {
                        furthest = furthest.max(sent);
                        if offset > furthest {
                            // The log gets through, and only answers are lost.
                            self.trust_the_log();
                        }
                        sent = offset;
                        std::mem::replace(&mut was_redirected, true)
                            .then(|| ApiError::unavailable("GitLab keeps asking for another part of the log"))
                    }
                    Ok(answer) => {
                        self.trust_the_log();
                        self.heed(answer)?;
                        backoff.reset();
                        (sent, was_redirected) = (sent + size, false);
                        None
                    }
                    Err(ApiError::Refused { status: 413, .. }) if size > SMALLEST_PATCH => {
                        most = (size / 2).max(SMALLEST_PATCH);
                        continue;
                    }
                    Err(error) => Some(error),
                };
                if let Some(error) = error {
                    if matches!(self.contact().log, Flow::Blocked { .. }) && size > SMALLEST_PATCH_ON_A_GUESS {
                        most = (size / 2).max(SMALLEST_PATCH_ON_A_GUESS);
                    }
                    self.doubt_the_log(&error);
                    self.wait_out(&error, backoff).await?;
                    continue;
                }
                if has_ended || size == most || was_redirected {
                    continue;
                }
            } else if self.contact().log != Flow::Flowing {
                // GitLab had it all, and only the answer was lost.
                self.trust_the_log();
            }
            let _ = timeout(self.contact().interval.min(KEEP_ALIVE), self.handle.urgent.notified()).await;
        }
    }

    async fn patch(&self, log: &dyn LogSource, offset: u64, size: u64) -> Result<Answer, ApiError> {
        let unreadable = |error| ApiError::unavailable(format!("the job's log cannot be read: {error}"));
        self.contact.send_modify(|contact| contact.last_patch_began = Instant::now());
        let bytes = log.read(offset, size).map_err(unreadable)?;
        self.contact.send_modify(|contact| contact.is_patching = true);
        let answer = self.gitlab.patch_trace(&self.job, offset, bytes).await;
        self.contact.send_modify(|contact| contact.is_patching = false);
        answer
    }

    fn trust_the_log(&self) {
        self.contact.send_modify(|contact| contact.log = Flow::Flowing);
        self.handle.delivery.flows();
    }

    fn doubt_the_log(&self, error: &ApiError) {
        self.handle.delivery.fails(error.to_string());
        let is_outage = matches!(error, ApiError::Unavailable { .. });
        let patience = if is_outage { OUTAGE_PATIENCE } else { REFUSAL_PATIENCE };
        let flow = match self.contact().log {
            // The refusal may have ended just before GitLab was asked, and given way to errors.
            Flow::Blocked { patience: earlier, since } => Flow::Blocked { patience: patience.max(earlier), since },
            _ => {
                self.handle.confirmation_wanted.notify_one();
                Flow::Failing { patience }
            }
        };
        self.contact.send_modify(|contact| contact.log = flow);
    }

    /// Returns once the job has ended, and its log has been blocked for too long.
    async fn await_blocked_log(&self) {
        self.handle.ended.cancelled().await;
        let mut contact = self.contact.subscribe();
        loop {
            let blocked = contact.wait_for(|contact| matches!(contact.log, Flow::Blocked { .. })).await;
            let Ok(flow @ Flow::Blocked { patience, since }) = blocked.map(|contact| contact.log) else { continue };
            sleep_until(since + patience).await;
            // An outage may have begun or ended just now, so GitLab is asked once more, and the log has a last try.
            if self.contact().log == flow && self.ask_how_it_stands().await.is_ok() {
                sleep(LAST_TRY).await;
                let _ = contact.wait_for(|contact| !contact.is_patching).await;
                // A slow answer to an earlier patch may tell of a time when nothing got through.
                if self.contact().log == flow && self.contact().last_patch_began >= since {
                    return;
                }
            }
        }
    }

    async fn ask_how_it_stands(&self) -> Result<Answer, ApiError> {
        let answer = self.gitlab.update_job(&self.job, &Update::Running).await;
        self.contact.send_modify(|contact| {
            contact.log = match (contact.log, &answer) {
                (Flow::Failing { patience }, Ok(_)) => Flow::Blocked { patience, since: Instant::now() },
                (Flow::Blocked { patience, .. }, Err(_)) => Flow::Failing { patience },
                (flow, _) => flow,
            }
        });
        answer
    }

    async fn send_result(&self, outcome: &Outcome, known: &[String], log: Option<LogSummary>, mut backoff: Backoff) {
        let (failure_reason, exit_code) = match outcome {
            Outcome::Success => (None, None),
            Outcome::Failed { reason, exit_code } => {
                (Some(reason.gitlab_name(known)), exit_code.filter(|code| *code != 0))
            }
        };
        let (began, mut put_off_for) = (Instant::now(), Duration::ZERO);
        backoff.reset();
        while began.elapsed() < DELIVERY_PATIENCE {
            // Without a checksum GitLab has nothing to wait for.
            let (log, asked) = (log.filter(|_| put_off_for < CHECKSUM_PATIENCE), Instant::now());
            match self.gitlab.update_job(&self.job, &Update::Final { failure_reason, exit_code, log }).await {
                Ok(answer) if self.heed(answer).is_err() || answer.verdict == Verdict::Accepted => return,
                Ok(answer) => {
                    sleep(answer.interval.unwrap_or(Duration::from_secs(1))).await;
                    put_off_for += asked.elapsed();
                }
                Err(error) if self.wait_out(&error, &mut backoff).await.is_err() => return,
                Err(_) => {}
            }
        }
        error!("Giving up on reporting the job: GitLab has not accepted its result for a day");
    }

    fn heed(&self, Answer { verdict, canceling, interval }: Answer) -> Result<(), Over> {
        if verdict == Verdict::Over {
            return Err(Over);
        }
        self.contact.send_modify(|contact| {
            (contact.last_heard, contact.interval) = (Instant::now(), interval.unwrap_or(contact.interval));
            if contact.log == Flow::Flowing && std::mem::take(&mut contact.is_failing) {
                info!("GitLab takes the job's updates again");
            }
        });
        self.handle.is_unwatched.store(self.contact().interval >= KEEP_ALIVE, Ordering::Relaxed);
        if canceling {
            self.handle.canceling.cancel();
        }
        self.handle.confirm();
        Ok(())
    }

    async fn wait_out(&self, error: &ApiError, backoff: &mut Backoff) -> Result<(), Over> {
        let Contact { last_heard, is_failing, .. } = self.contact();
        if last_heard.elapsed() > DELIVERY_PATIENCE {
            error!(%error, "Giving up on reporting the job");
            return Err(Over);
        }
        if !is_failing {
            warn!(%error, "The job's log and result wait on disk");
            self.contact.send_modify(|contact| contact.is_failing = true);
        }
        sleep(backoff.pause().max(error.retry_after().min(LONGEST_RETRY_AFTER))).await;
        Ok(())
    }

    fn contact(&self) -> Contact {
        *self.contact.borrow()
    }
}
