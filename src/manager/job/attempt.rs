//! Follows one attempt on its host: stores the log, gives the grants, and reconnects as often as needed.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until, timeout_at};

use super::{journal::Over, supervisor::Supervisor};
use crate::{
    config::Runner,
    gitlab::Feed,
    job::{Failure, Outcome},
    link::{Connection, Link, LinkError, printable},
    manager::{
        builder::{Fate, going_down},
        event::JobNews,
    },
    protocol::{Assignment, Cancel, Frame, FromAgent, Grant, RunId, ToAgent},
    store::{JobHost, Loss, LossKind},
};

/// The agent enforces the timeout. This is how long past it the manager waits to hear so.
const OVERTIME: Duration = Duration::from_secs(120);
/// Room past `output_limit` for the agent's notice and last line.
const LOG_SLACK: u64 = 16 * 1024;
/// How long a lost builder's last words may take to arrive.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub struct Host {
    pub link: Arc<dyn Link>,
    pub fate: Arc<Fate>,
    pub runner: Option<Arc<Runner>>,
    /// The agent cannot have heard of the job yet.
    pub is_new: bool,
}

pub enum Ending {
    Finished(Outcome),
    Failed(Failure, String),
    Lost(Loss),
}

enum Break {
    Ended(Result<Ending, Over>),
    Link(LinkError),
    NeverStarted,
}

impl From<LinkError> for Break {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

impl From<Over> for Break {
    fn from(over: Over) -> Self {
        Self::Ended(Err(over))
    }
}

/// Everything that ends an attempt from outside.
struct Interruptions<'a> {
    fate: &'a Fate,
    feed: &'a Feed,
    overdue: Instant,
    timeout_message: String,
}

impl Interruptions<'_> {
    async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, Break> {
        tokio::select! {
            biased;
            () = self.feed.over.cancelled() => Err(Over.into()),
            loss = self.fate.lost() => Err(Break::Ended(Ok(Ending::Lost(loss)))),
            () = sleep_until(self.overdue) => Err(Break::Ended(Ok(Ending::Failed(Failure::Timeout, self.timeout_message.clone())))),
            done = work => Ok(done),
        }
    }
}

impl Supervisor<'_> {
    pub(super) async fn follow(&mut self, host: &Host) -> Result<Ending, Over> {
        let services = self.journal.services;
        let overdue = self.deadline.max(Instant::now()) + OVERTIME;
        let outside = Interruptions {
            fate: &host.fate,
            feed: self.journal.feed,
            overdue,
            timeout_message: self.timeout_message(),
        };
        let is_local = matches!(self.journal.record.host, Some(JobHost::Local { .. }));
        let (mut backoff, mut must_start) = (services.backoff(250, 5), host.is_new);
        loop {
            let stop = self.visit(host, &outside, std::mem::take(&mut must_start), is_local).await;
            match stop {
                Ok(outcome) => return Ok(Ending::Finished(outcome)),
                Err(Break::Ended(ending)) => return ending,
                Err(Break::NeverStarted) => must_start = true,
                // What becomes of a VM that cannot be reached is for its own task to say.
                Err(Break::Link(error))
                    if is_local && !matches!(error, LinkError::Unreachable(_))
                        || matches!(error, LinkError::Violation(_)) =>
                {
                    host.fate.lose(LossKind::Broken, format!("was dropped: {error}"), services.now());
                }
                Err(Break::Link(_)) => drop(outside.guard(backoff.wait()).await),
            }
        }
    }

    /// One connection's worth.
    async fn visit(
        &mut self,
        host: &Host,
        outside: &Interruptions<'_>,
        must_start: bool,
        is_local: bool,
    ) -> Result<Outcome, Break> {
        let mut assignment = None;
        if must_start {
            let refused = |(reason, message)| Break::Ended(Ok(Ending::Failed(reason, message)));
            assignment = Some(Box::new(outside.guard(Box::pin(self.assignment(host))).await?.map_err(refused)?));
            if is_local {
                outside.guard(host.link.install()).await??;
            }
        }
        let mut connection = outside.guard(Box::pin(Connection::open(&*host.link))).await??;
        let stop = self.converse(&mut connection, host, outside, assignment).await;
        if let Err(Break::Ended(Ok(Ending::Lost(_)))) = stop
            && let Some(outcome) = self.hear_last_words(&mut connection).await
        {
            return Ok(outcome);
        }
        stop
    }

    async fn converse(
        &mut self,
        connection: &mut Connection,
        host: &Host,
        outside: &Interruptions<'_>,
        assignment: Option<Box<Assignment>>,
    ) -> Result<Outcome, Break> {
        let (run, feed, services) = (self.run_id(), self.journal.feed, self.journal.services);
        let has_sent_start = assignment.is_some();
        if let Some(assignment) = assignment {
            outside.guard(connection.send(ToAgent::Start { run, assignment })).await??;
        }
        outside.guard(connection.send(ToAgent::Attach { run, offset: self.journal.agent_offset() })).await??;
        let mut has_sent_cancel = false;
        loop {
            let heard = async {
                tokio::select! {
                    biased;
                    () = feed.canceling.cancelled(), if !has_sent_cancel => None,
                    frame = connection.next() => Some(frame),
                }
            };
            let reply = match outside.guard(heard).await?.transpose()? {
                None => {
                    has_sent_cancel = true;
                    ToAgent::Cancel { run, how: Cancel::Graceful }
                }
                Some(Frame::Message(FromAgent::Ask { run: asker, grant })) if asker == run => {
                    match self.grant(grant).await? {
                        true => ToAgent::Grant { run, grant },
                        false => continue,
                    }
                }
                Some(Frame::Message(FromAgent::NoSuchRun { .. })) if !has_sent_start && self.is_untouched() => {
                    return Err(Break::NeverStarted);
                }
                Some(Frame::Message(FromAgent::NoSuchRun { .. })) => return Err(violation("it does not know the job")),
                Some(Frame::Message(FromAgent::GoingDown { preempted, .. })) => {
                    host.fate.seal(going_down(preempted, services.now()));
                    continue;
                }
                // A script that has started may yet finish; the builder is retired after it.
                Some(Frame::Message(FromAgent::Sick { cause })) => {
                    if !self.journal.record.script_granted {
                        host.fate.lose(LossKind::Broken, format!("fell sick ({})", printable(&cause)), services.now());
                    }
                    continue;
                }
                Some(frame) => match self.take(frame).await? {
                    Some(outcome) => return Ok(outcome),
                    None => continue,
                },
            };
            outside.guard(connection.send(reply)).await??;
        }
    }

    /// Stores a piece of log, or returns the outcome.
    async fn take(&mut self, frame: Frame<FromAgent>) -> Result<Option<Outcome>, Break> {
        match frame {
            Frame::Log { offset, .. } if offset != self.journal.agent_offset() => {
                Err(violation("its log has a gap or a repeat"))
            }
            Frame::Log { bytes, .. } => {
                let most = self.job.receipt.output_limit_bytes.max(self.journal.record.cursor.note_end()) + LOG_SLACK;
                if self.journal.log.len() + bytes.len() as u64 > most {
                    return Err(violation("its log runs past output_limit"));
                }
                Ok(self.journal.append(&bytes).await.map(|()| None)?)
            }
            Frame::Message(FromAgent::Finished { outcome: Outcome::Success, .. })
                if !self.journal.record.script_granted =>
            {
                Err(violation("it claims success for a script that was never allowed to start"))
            }
            Frame::Message(FromAgent::Finished { run, outcome, .. }) if run == self.run_id() => Ok(Some(outcome)),
            Frame::Message(FromAgent::Progress { progress }) => {
                self.job.progress.send_replace(progress);
                Ok(None)
            }
            Frame::Message(_) => Err(violation("it spoke out of turn, or of another job")),
        }
    }

    /// Granted means started: the record says so before the agent can know.
    async fn grant(&mut self, grant: Grant) -> Result<bool, Over> {
        let record = &self.journal.record;
        match grant {
            Grant::Script if record.script_granted => {}
            Grant::Script if self.journal.feed.canceling.is_cancelled() => return Ok(false),
            Grant::Script => {
                self.journal.commit(|record| record.script_granted = true).await?;
                let images = std::mem::take(&mut self.images);
                if !images.is_empty() {
                    self.tell(JobNews::Pulled(images)).await;
                }
            }
            Grant::Uploads if record.uploads_granted => {}
            Grant::Uploads => self.journal.commit(|record| record.uploads_granted = true).await?,
        }
        Ok(true)
    }

    /// The log's last lines, and even the result, may be right behind the news of the builder's end.
    async fn hear_last_words(&mut self, connection: &mut Connection) -> Option<Outcome> {
        let deadline = Instant::now() + LAST_WORDS;
        loop {
            match timeout_at(deadline, connection.next()).await.ok()?.ok()? {
                Frame::Message(FromAgent::GoingDown { .. } | FromAgent::Sick { .. } | FromAgent::Ask { .. }) => {}
                frame => {
                    if let Some(outcome) = self.take(frame).await.ok()? {
                        // A failure at this point may be the shutdown's doing.
                        return (outcome == Outcome::Success).then_some(outcome);
                    }
                }
            }
        }
    }

    fn run_id(&self) -> RunId {
        RunId { job: self.job.ticket.id, attempt: self.journal.record.attempt }
    }

    fn is_untouched(&self) -> bool {
        self.journal.agent_offset() == 0 && !self.journal.record.script_granted && !self.journal.record.uploads_granted
    }
}

fn violation(what: &str) -> Break {
    LinkError::Violation(what.into()).into()
}
