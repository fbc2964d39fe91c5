//! One manager's connection.

use std::{path::Path, sync::Arc, time::Duration};

use futures::{SinkExt, StreamExt};
use spotrunner_job::roots_checksum;
use spotrunner_protocol::{
    Frame, FromAgent, HEARTBEAT, HostStep, LARGEST_LOG_FRAME, LOG_PAUSE, RunId, ToAgent, UNWATCHED_LOG_PAUSE, VERSION,
    Wire, WireError,
};
use tokio::{
    net::{UnixStream, unix::OwnedWriteHalf},
    sync::{mpsc, watch},
    time::{sleep, timeout},
};
use tokio_util::{
    codec::{FramedRead, FramedWrite},
    task::AbortOnDropHandle,
};

use super::{Agent, Run};
use crate::host::Unfit;

/// A manager that reads nothing for this long is taken to be gone.
const WRITE_DEADLINE: Duration = Duration::from_secs(300);

/// Small, so that a notice never waits behind much log.
type Outbox = mpsc::Sender<Outgoing>;

enum Outgoing {
    Frame(Frame<FromAgent>),
    /// The connection ends once all before this has been sent.
    Exit,
}

pub async fn serve(agent: Arc<Agent>, stream: UnixStream) {
    agent.managers.send_modify(|count| *count += 1);
    let (reader, writer) = stream.into_split();
    let (outbox, queue) = mpsc::channel(2);
    let roots = Some(roots_checksum(&agent.manager_roots()));
    say(&outbox, FromAgent::Hello { protocol: VERSION, shares: true, roots }).await;
    let listen = async {
        let (mut frames, mut _following) = (FramedRead::new(reader, Wire::for_agent()), None);
        let watched = watch::Sender::new(true);
        while let Some(frame) = frames.next().await {
            match frame {
                Ok(Frame::Message(message)) => {
                    if let Some(following) = obey(&agent, message, &outbox, &watched).await {
                        _following = Some(following);
                    }
                }
                Ok(Frame::Log { .. }) => {}
                Err(WireError::Io(error)) => return eprintln!("reading from the manager: {error}"),
                // Told why, the manager does not send the same again until the job's time is up.
                Err(malformed) => {
                    let cause = format!("the agent cannot read what the manager sent: {malformed}");
                    eprintln!("{cause}");
                    say(&outbox, FromAgent::Sick { cause }).await;
                    outbox.send(Outgoing::Exit).await.ok();
                    return outbox.closed().await;
                }
            }
        }
    };
    let sick = announce(agent.sick.subscribe(), &outbox, |unfit| FromAgent::Sick { cause: unfit.cause });
    let going_down =
        announce(agent.notice.subscribe(), &outbox, |it| FromAgent::GoingDown { at: it.at, preempted: it.preempted });
    let preempting = announce(agent.notice.subscribe_to_long_notice(), &outbox, |_| FromAgent::Preempting);
    tokio::select! {
        biased;
        _ = async { tokio::join!(going_down, preempting, sick) } => {}
        _ = write(writer, queue, &agent.options.dir) => {}
        () = listen => {}
    }
    agent.managers.send_modify(|count| *count -= 1);
}

/// Returns the task that follows a run's log, if the message starts one.
async fn obey(
    agent: &Arc<Agent>,
    message: ToAgent,
    outbox: &Outbox,
    watched: &watch::Sender<bool>,
) -> Option<AbortOnDropHandle<()>> {
    match message {
        ToAgent::Start { run, mut assignment, has_held_roots } => {
            match has_held_roots {
                true => assignment.manager_roots.clone_from(&agent.manager_roots()),
                false => agent.manager_roots().clone_from(&assignment.manager_roots),
            }
            agent.start(run, *assignment);
        }
        ToAgent::Attach { run, offset } => match agent.held(run) {
            Some(run) => {
                let following = follow(agent.clone(), run, offset, outbox.clone(), watched.subscribe());
                return Some(AbortOnDropHandle::new(tokio::spawn(following)));
            }
            None => say(outbox, FromAgent::NoSuchRun { run }).await,
        },
        ToAgent::Watched { is_watched } => drop(watched.send_replace(is_watched)),
        ToAgent::Grant { run, grant } => agent.held(run)?.orders.grant(grant),
        ToAgent::Cancel { run, how } => agent.held(run)?.orders.cancel(how),
        // These outlive the connection: an installation must not stop half-way.
        ToAgent::Prepare { preparation } => {
            let (agent, outbox) = (agent.clone(), outbox.clone());
            tokio::spawn(async move { say(&outbox, verdict(agent.prepare(&preparation).await)).await });
        }
        ToAgent::Release { run } => drop(tokio::spawn(release(agent.clone(), run, outbox.clone()))),
        ToAgent::Warm { images } => agent.warm(images),
        ToAgent::Expect { images } => agent.warming.expect(images),
        ToAgent::Pull { image } => {
            let (agent, outbox) = (agent.clone(), outbox.clone());
            tokio::spawn(async move { say(&outbox, agent.pull_for_image(image).await).await });
        }
        ToAgent::Scrub { has_more_disks } => {
            let (agent, outbox) = (agent.clone(), outbox.clone());
            tokio::spawn(async move { say(&outbox, verdict(agent.scrub(has_more_disks).await)).await });
        }
        ToAgent::Unknown => {}
    }
    None
}

async fn release(agent: Arc<Agent>, run: Option<RunId>, outbox: Outbox) {
    let answer = match run.filter(|_| agent.is_shared()) {
        Some(run) => {
            let unfit = agent.release_one(run).await.err();
            FromAgent::Released { run, unfit: unfit.map(|it| format!("failed at {}: {}", it.step, it.cause)) }
        }
        None => verdict(agent.release_all(run).await),
    };
    say(&outbox, answer).await;
    if agent.options.once {
        outbox.send(Outgoing::Exit).await.ok();
        outbox.closed().await;
        agent.exit.cancel();
    }
}

fn verdict(result: Result<(), Unfit>) -> FromAgent {
    result.map_or_else(|Unfit { step, cause }| FromAgent::NotReady { step, cause }, |()| FromAgent::Ready)
}

async fn follow(agent: Arc<Agent>, run: Arc<Run>, mut offset: u64, outbox: Outbox, mut watched: watch::Receiver<bool>) {
    let (mut length, mut asked, mut outcome) =
        (run.spool.length(), run.orders.asked.subscribe(), run.outcome.subscribe());
    let (mut last_asked, mut last_progress, mut going_down) = (None, None, agent.notice.subscribe());
    loop {
        // Read before the length, so that each is sent after the log that precedes it.
        let (ask, ending) = (*asked.borrow_and_update(), outcome.borrow_and_update().clone());
        let end = *length.borrow_and_update();
        while offset < end {
            let bytes = run.spool.read(offset, LARGEST_LOG_FRAME).unwrap_or_else(|error| {
                agent.fall_sick(Unfit::new(HostStep::Spool, format_args!("its disk cannot be read: {error}")));
                stand_in_for_lost_log((end - offset).min(LARGEST_LOG_FRAME as u64) as usize)
            });
            let sent = bytes.len() as u64;
            outbox.send(Outgoing::Frame(Frame::Log { offset, bytes: bytes.into() })).await.ok();
            offset += sent;
        }
        // A new stage begins with a line in the log, which is what wakes this loop for it.
        let progress = run.progress.borrow().clone();
        if last_progress.as_ref() != Some(&progress) {
            last_progress = Some(progress.clone());
            say(&outbox, FromAgent::Progress { progress }).await;
        }
        if let Some(finished) = ending {
            return say(&outbox, finished).await;
        }
        if let Some(grant) = ask.filter(|_| ask != last_asked) {
            say(&outbox, FromAgent::Ask { run: run.id, grant }).await;
        }
        last_asked = ask;
        let more_log = async {
            tokio::select! {
                () = pause(&mut watched) => {}
                _ = length.wait_for(|length| *length >= offset + LARGEST_LOG_FRAME as u64) => {}
                // What is held back now may never be sent.
                _ = going_down.wait_for(Option::is_some) => {}
            }
            length.wait_for(|length| *length > offset).await.ok();
        };
        tokio::select! {
            () = more_log => {}
            _ = asked.changed() => {}
            _ = outcome.changed() => {}
        }
    }
}

async fn pause(watched: &mut watch::Receiver<bool>) {
    sleep(LOG_PAUSE).await;
    let _ = timeout(UNWATCHED_LOG_PAUSE - LOG_PAUSE, watched.wait_for(|is_watched| *is_watched)).await;
}

/// As long as what was lost, so that the rest of the log and the result can follow.
fn stand_in_for_lost_log(length: usize) -> Vec<u8> {
    let mut bytes = b"\n[This part of the log was lost: the builder's disk cannot be read]".to_vec();
    bytes.resize(length - 1, b' ');
    bytes.push(b'\n');
    bytes
}

/// Sends each value that `news` takes. Never returns.
async fn announce<T: Clone>(mut news: watch::Receiver<Option<T>>, outbox: &Outbox, message: impl Fn(T) -> FromAgent) {
    loop {
        let latest = news.borrow_and_update().clone();
        if let Some(latest) = latest {
            say(outbox, message(latest)).await;
        }
        if news.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

async fn say(outbox: &Outbox, message: FromAgent) {
    // If the manager has gone, it asks again when it is back.
    outbox.send(Outgoing::Frame(Frame::Message(message))).await.ok();
}

async fn write(writer: OwnedWriteHalf, mut queue: mpsc::Receiver<Outgoing>, home: &Path) -> anyhow::Result<()> {
    let mut frames = FramedWrite::new(writer, Wire::for_agent());
    loop {
        let frame = match timeout(HEARTBEAT, queue.recv()).await {
            Ok(Some(Outgoing::Frame(frame))) => frame,
            Ok(Some(Outgoing::Exit) | None) => return Ok(()),
            Err(_) => Frame::Message(FromAgent::Heartbeat),
        };
        // Losing its folder is a power cut: what that does to the job is not the job's outcome.
        if matches!(frame, Frame::Message(_)) && !home.exists() {
            return Ok(());
        }
        timeout(WRITE_DEADLINE, frames.send(frame)).await??;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn lines_gather_for_longer_until_someone_watches() {
        let (sender, mut watched) = watch::channel(true);
        let mut length = async || {
            let began = Instant::now();
            pause(&mut watched).await;
            began.elapsed()
        };
        assert_eq!(length().await, LOG_PAUSE);
        sender.send_replace(false);
        assert_eq!(length().await, UNWATCHED_LOG_PAUSE);
        let look = async {
            sleep(LOG_PAUSE * 2).await;
            sender.send_replace(true);
        };
        assert_eq!(tokio::join!(length(), look).0, LOG_PAUSE * 2);
    }
}
