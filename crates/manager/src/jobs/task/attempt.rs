//! Follows one attempt on its host: stores the log, gives the grants, and reconnects as often as needed.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use spotrunner_config::Runner;
use spotrunner_gitlab::UploaderHandle;
use spotrunner_job::{Failure, Outcome, Refusal};
use spotrunner_link::{Connection, Link, LinkError, printable};
use spotrunner_protocol::{Cancel, Frame, FromAgent, Grant, RunId, ToAgent};
use spotrunner_status::word;
use spotrunner_store::{BuilderEnd, EndKind, JobHost};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{journal::Over, supervisor::Supervisor};
use crate::{
    builder_handle::{BuilderHandle, going_down},
    event::{AttemptNews, JobNews, Lease},
};

/// The agent enforces the timeout. This is how long past it the manager waits to hear so.
const OVERTIME: Duration = Duration::from_secs(120);
/// Room past `output_limit` for the agent's notice and last line.
const LOG_SLACK: u64 = 16 * 1024;
/// How long a lost builder's last words may take to arrive.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// Past this, the connection is let go, and the log waits on the builder.
const DISK_PATIENCE: Duration = Duration::from_secs(3);
/// How long a shared builder that answers on its old SSH session may refuse a new job another.
const SESSION_PATIENCE: Duration = Duration::from_secs(120);
const NOTICE: &str = "was given notice of its preemption";

pub struct Host {
    pub link: Arc<dyn Link>,
    pub handle: Arc<BuilderHandle>,
    pub runner: Option<Arc<Runner>>,
    /// The job's own, on a builder that has several.
    pub slot: Option<u32>,
    /// The agent cannot have heard of the job yet.
    pub is_new: bool,
}

impl Host {
    pub fn of(Lease { link, handle, runner, slot, .. }: &Lease, is_new: bool) -> Self {
        Self { link: link.clone(), handle: handle.clone(), runner: runner.clone(), slot: *slot, is_new }
    }
}

pub enum Ending {
    Finished(Outcome),
    /// A failure that may be the builder's, and its cause.
    Setback(Outcome, String),
    /// It failed for want of memory, on a size that `auto` chose.
    Outgrown,
    Failed(Failure, String),
    Lost(BuilderEnd),
}

impl Ending {
    /// As the history has it.
    pub fn word(&self) -> String {
        match self {
            Self::Finished(Outcome::Success) => "success".into(),
            Self::Finished(Outcome::Failed { reason, .. }) | Self::Failed(reason, _) => word(reason),
            Self::Setback(..) => "not_started".into(),
            Self::Outgrown => "out_of_memory".into(),
            Self::Lost(end) => word(end.kind),
        }
    }
}

enum Break {
    Ended(Result<Ending, Over>),
    Link(LinkError),
    NeverStarted,
    UnknownJob,
}

enum Heard {
    Cancel,
    Notice,
    Confirmation(Grant),
    Frame(Frame<FromAgent>),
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
    handle: &'a BuilderHandle,
    uploader: &'a UploaderHandle,
    overdue: Instant,
    timeout_message: String,
}

impl Interruptions<'_> {
    async fn guard<T>(&self, work: impl Future<Output = T>) -> Result<T, Break> {
        tokio::select! {
            biased;
            () = self.uploader.over.cancelled() => Err(Over.into()),
            end = self.handle.ended() => Err(Break::Ended(Ok(Ending::Lost(end)))),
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
            handle: &host.handle,
            uploader: self.journal.uploader,
            overdue,
            timeout_message: self.timeout_message(),
        };
        let is_local = matches!(self.journal.record.host, Some(JobHost::Local { .. }));
        let (mut backoff, mut must_start) = (services.backoff(250, 5), host.is_new);
        // A stop may have cut the start of a local agent short.
        let mut may_lack_agent = is_local && !host.is_new && self.is_untouched();
        let mut shut_out_since = None;
        loop {
            let stop = self.visit(host, &outside, std::mem::take(&mut must_start), is_local, &mut shut_out_since).await;
            let could_move = host.slot.is_some() && self.is_untouched();
            let is_shut_out = could_move && host.handle.is_answering.load(Ordering::Relaxed);
            shut_out_since = is_shut_out.then(|| shut_out_since.unwrap_or_else(Instant::now));
            match stop {
                Ok(ending) => return Ok(ending),
                Err(Break::Ended(ending)) => return ending,
                Err(Break::NeverStarted) => must_start = true,
                Err(Break::Link(LinkError::NoAgent)) if std::mem::take(&mut may_lack_agent) && self.is_untouched() => {
                    must_start = true;
                }
                // It is right not to, if GitLab had ended the job and the store could not be told.
                Err(Break::UnknownJob) => {
                    if outside.guard(outside.uploader.confirmed()).await.is_ok() {
                        let error = LinkError::Violation("it does not know the job".into());
                        host.handle.end(EndKind::Broken, format!("was dropped: {error}"), services.now());
                    }
                }
                // What becomes of a VM that cannot be reached is for its own task to say.
                Err(Break::Link(error))
                    if is_local && !matches!(error, LinkError::Unreachable(_))
                        || matches!(error, LinkError::Violation(_)) =>
                {
                    host.handle.end(EndKind::Broken, format!("was dropped: {error}"), services.now());
                }
                Err(Break::Link(error)) if shut_out_since.is_some_and(|since| since.elapsed() > SESSION_PATIENCE) => {
                    let cause = format!("gave the job no SSH session ({error})");
                    return Ok(Ending::Lost(BuilderEnd::new(EndKind::Broken, cause, services.now())));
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
        shut_out_since: &mut Option<Instant>,
    ) -> Result<Ending, Break> {
        let mut connection = match must_start {
            true => Box::pin(self.start(host, outside, is_local)).await?,
            false => outside.guard(Box::pin(Connection::open(&*host.link))).await??,
        };
        *shut_out_since = None;
        let stop = self.converse(&mut connection, host, outside, must_start).await;
        if let Err(Break::Ended(Ok(Ending::Lost(_)))) = stop
            && self.hears_of_success(&mut connection).await
        {
            return Ok(Ending::Finished(Outcome::Success));
        }
        stop
    }

    async fn start(&mut self, host: &Host, outside: &Interruptions<'_>, is_local: bool) -> Result<Connection, Break> {
        // After a restart, GitLab may have ended the job, and this builder have been released from it.
        outside.guard(outside.uploader.confirmed()).await?;
        let refused = |Refusal { reason, message }| Break::Ended(Ok(Ending::Failed(reason, message)));
        outside.guard(self.check_earlier_script()).await?.map_err(refused)?;
        let services = self.journal.services;
        let _room = outside.guard(services.reader.room_for(services.store.payload_bytes(self.job.key))).await?;
        let assignment = Box::new(outside.guard(self.assignment(host)).await?.map_err(refused)?);
        if is_local {
            outside.guard(host.link.install(&Default::default())).await??;
        }
        let (mut connection, run) = (outside.guard(Connection::open(&*host.link)).await??, self.run_id());
        let encoding = async move { connection.encode_start(run, assignment).map(|start| (connection, start)) };
        let (mut connection, start) = outside.guard(services.reader.read(self.job.key, encoding)).await??;
        outside.guard(connection.write(start)).await??;
        Ok(connection)
    }

    async fn converse(
        &mut self,
        connection: &mut Connection,
        host: &Host,
        outside: &Interruptions<'_>,
        has_sent_start: bool,
    ) -> Result<Ending, Break> {
        let (run, uploader, services) = (self.run_id(), self.journal.uploader, self.journal.services);
        outside.guard(connection.send(ToAgent::Attach { run, offset: self.journal.agent_offset() })).await??;
        let (mut has_sent_cancel, mut has_heard_notice, mut asked) = (false, false, None);
        let mut is_watched = true;
        loop {
            if uploader.is_watched() != is_watched {
                is_watched = !is_watched;
                outside.guard(connection.send(ToAgent::Watched { is_watched })).await??;
            }
            if has_heard_notice {
                self.keep_standby().await;
            }
            let heard = async {
                let confirmed = async {
                    let grant = asked?;
                    uploader.confirmed().await;
                    Some(grant)
                };
                tokio::select! {
                    biased;
                    () = uploader.canceling.cancelled(), if !has_sent_cancel => Ok(Heard::Cancel),
                    () = host.handle.has_notice.cancelled(), if !has_heard_notice => Ok(Heard::Notice),
                    Some(grant) = confirmed => Ok(Heard::Confirmation(grant)),
                    frame = connection.next() => frame.map(Heard::Frame),
                }
            };
            let reply = match outside.guard(heard).await?? {
                Heard::Cancel => {
                    has_sent_cancel = true;
                    ToAgent::Cancel { run, how: Cancel::Graceful }
                }
                Heard::Notice if self.can_move_unstarted() => {
                    return Ok(Ending::Lost(BuilderEnd::new(EndKind::Preempted, NOTICE, services.now())));
                }
                Heard::Notice => {
                    has_heard_notice = true;
                    continue;
                }
                Heard::Frame(Frame::Message(FromAgent::Preempting)) => {
                    host.handle.has_notice.cancel();
                    continue;
                }
                Heard::Confirmation(grant) => {
                    asked = None;
                    match self.grant(grant).await? {
                        true => ToAgent::Grant { run, grant },
                        false => continue,
                    }
                }
                Heard::Frame(Frame::Message(FromAgent::Ask { run: asker, grant })) if asker == run => {
                    asked = Some(grant);
                    continue;
                }
                Heard::Frame(Frame::Message(FromAgent::NoSuchRun { .. })) if !has_sent_start && self.is_untouched() => {
                    return Err(Break::NeverStarted);
                }
                Heard::Frame(Frame::Message(FromAgent::NoSuchRun { .. })) => return Err(Break::UnknownJob),
                Heard::Frame(Frame::Message(FromAgent::GoingDown { preempted, .. })) => {
                    host.handle.end_with(going_down(preempted, services.now()));
                    continue;
                }
                // A script that has started may yet finish, here or in another slot; the builder is retired after it.
                Heard::Frame(Frame::Message(FromAgent::Sick { .. })) if self.journal.record.script_granted => continue,
                Heard::Frame(Frame::Message(FromAgent::Sick { cause })) => {
                    let cause = format!("became unhealthy ({})", printable(&cause));
                    let end = BuilderEnd::new(EndKind::Broken, cause, services.now());
                    return Ok(Ending::Lost(if host.slot.is_some() { end } else { host.handle.end_with(end).clone() }));
                }
                Heard::Frame(frame) => match timeout(DISK_PATIENCE, self.take(frame)).await {
                    Ok(Ok(None)) => continue,
                    Ok(Ok(Some(ending))) => return Ok(ending),
                    Ok(Err(stop)) => return Err(stop),
                    Err(_) => return Err(LinkError::Unreachable("the log cannot be stored".into()).into()),
                },
            };
            outside.guard(connection.send(reply)).await??;
        }
    }

    /// Stores a piece of log, or returns the attempt's end.
    async fn take(&mut self, frame: Frame<FromAgent>) -> Result<Option<Ending>, Break> {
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
            Frame::Message(FromAgent::Finished { run, outcome, setback, is_outgrown, is_held, usage })
                if run == self.run_id() =>
            {
                let (has_failed, is_auto) =
                    (outcome != Outcome::Success, self.journal.record.size.as_ref().is_some_and(|size| size.is_auto));
                (self.usage, self.is_held) = (usage, is_held && has_failed);
                Ok(Some(match setback.filter(|_| has_failed) {
                    _ if is_outgrown && has_failed && is_auto => Ending::Outgrown,
                    Some(cause) => Ending::Setback(outcome, cause),
                    None => Ending::Finished(outcome),
                }))
            }
            Frame::Message(FromAgent::Progress { progress }) => {
                self.job.progress.send_replace(progress.bounded());
                Ok(None)
            }
            Frame::Message(_) => Err(violation("it spoke out of turn, or of another job")),
        }
    }

    /// Granted means started: the record says so before the agent can know.
    async fn grant(&mut self, grant: Grant) -> Result<bool, Over> {
        let record = &self.journal.record;
        match grant {
            Grant::Script if self.journal.uploader.canceling.is_cancelled() => return Ok(false),
            Grant::Script if record.script_granted => {}
            Grant::Script => {
                self.journal.commit(|record| record.script_granted = true).await?;
                self.blame_earlier_builder().await;
                let images = std::mem::take(&mut self.images);
                self.tell(JobNews::Attempt(AttemptNews::Started(self.builder(), images))).await;
            }
            Grant::Uploads if record.uploads_granted => {}
            Grant::Uploads => self.journal.commit(|record| record.uploads_granted = true).await?,
        }
        Ok(true)
    }

    /// The log's last lines, and even the result, may be right behind the news of the builder's end.
    async fn hears_of_success(&mut self, connection: &mut Connection) -> bool {
        let deadline = Instant::now() + LAST_WORDS;
        while let Ok(Ok(frame)) = timeout_at(deadline, connection.next()).await {
            if matches!(
                frame,
                Frame::Message(
                    FromAgent::GoingDown { .. }
                        | FromAgent::Preempting
                        | FromAgent::Sick { .. }
                        | FromAgent::Ask { .. }
                )
            ) {
                continue;
            }
            match self.take(frame).await {
                Ok(None) => {}
                // A failure at this point may be the shutdown's doing.
                ending => return matches!(ending, Ok(Some(Ending::Finished(Outcome::Success)))),
            }
        }
        false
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
