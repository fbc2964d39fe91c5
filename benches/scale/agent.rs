//! The agent's side of one connection, with the real agent's messages and their timing.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{SinkExt, StreamExt};
use spotrunner_job::Outcome;
use spotrunner_protocol::*;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, timeout_at},
};
use tokio_util::codec::Framed;

use crate::{
    builders::Tally,
    script::{LINE_BYTES, Script},
};

const LINES_A_FRAME: u64 = LARGEST_LOG_FRAME as u64 / LINE_BYTES;

struct Attachment<'a> {
    run: RunId,
    script: &'a Script,
    offset: u64,
    /// Of the next piece of log.
    due: Instant,
    pause: Duration,
}

/// The script of job N is at N - 1. Returns when the connection ends.
pub async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    scripts: Arc<[Script]>,
    tally: &Tally,
) -> Option<()> {
    let mut frames = Framed::new(stream, Wire::for_agent());
    let roots = tally.roots.get().copied();
    let mut outbox = vec![Frame::Message(FromAgent::Hello { protocol: VERSION, shares: true, roots })];
    let (mut attached, mut heartbeat) = (None::<Attachment>, Instant::now());
    loop {
        for frame in outbox.drain(..) {
            frames.send(frame).await.ok()?;
            heartbeat = Instant::now() + HEARTBEAT;
        }
        let log_due = attached.as_ref().filter(|it| it.script.has_begun()).map(|it| it.due);
        if log_due.is_some_and(|due| due <= Instant::now()) {
            let (log, ending) = attached.as_mut()?.news();
            attached.take_if(|_| ending.is_some());
            outbox.extend(log.into_iter().chain(ending.map(Frame::Message)));
            continue;
        }
        if heartbeat <= Instant::now() {
            outbox.push(Frame::Message(FromAgent::Heartbeat));
        } else if let Ok(frame) = timeout_at(heartbeat.min(log_due.unwrap_or(heartbeat)), frames.next()).await {
            let Frame::Message(message) = frame?.ok()? else { return None };
            outbox.extend(obey(message, &scripts, tally, &mut attached).map(Frame::Message));
        }
    }
}

fn obey<'a>(
    message: ToAgent,
    scripts: &'a [Script],
    tally: &Tally,
    attached: &mut Option<Attachment<'a>>,
) -> Option<FromAgent> {
    match message {
        ToAgent::Prepare { preparation } => {
            tally.is_shared.store(preparation.setup.slots > 1, Relaxed);
            tally.prepared.fetch_add(1, Relaxed);
            Some(FromAgent::Ready)
        }
        ToAgent::Release { run: Some(run) } if tally.is_shared.load(Relaxed) => {
            Some(FromAgent::Released { run, unfit: None })
        }
        ToAgent::Release { .. } => Some(FromAgent::Ready),
        ToAgent::Attach { run, offset } => {
            let script = &scripts[run.job as usize - 1];
            *attached = Some(Attachment { run, script, offset, due: Instant::now(), pause: LOG_PAUSE });
            (!script.has_begun()).then_some(FromAgent::Ask { run, grant: Grant::Script })
        }
        ToAgent::Watched { is_watched } => {
            attached.as_mut()?.pause = if is_watched { LOG_PAUSE } else { UNWATCHED_LOG_PAUSE };
            None
        }
        ToAgent::Grant { .. } => {
            attached.as_ref()?.script.begin();
            Some(FromAgent::Progress { progress: Progress { stage: JobStage::StepScript, ..Progress::default() } })
        }
        _ => None,
    }
}

impl Attachment<'_> {
    /// The next piece of log, and the result if that piece is the last.
    fn news(&mut self) -> (Option<Frame<FromAgent>>, Option<FromAgent>) {
        let is_flooding = self.script.flood(LINES_A_FRAME);
        let (first, printed) = (self.offset / LINE_BYTES, self.script.lines());
        let end = printed.clamp(first, first + LINES_A_FRAME);
        let log = (end > first).then(|| Frame::Log { offset: self.offset, bytes: self.script.text(first..end).into() });
        self.offset = end * LINE_BYTES;
        if end >= printed && !is_flooding {
            self.due = Instant::now() + self.pause;
        }
        let is_over = self.script.all_lines().is_some_and(|all| end >= all);
        (
            log,
            is_over.then_some(FromAgent::Finished {
                run: self.run,
                outcome: Outcome::Success,
                setback: None,
                is_outgrown: false,
                is_held: false,
                usage: None,
            }),
        )
    }
}
