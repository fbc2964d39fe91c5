//! One conversation with an agent, with the bounds that an untrusted peer calls for.

use std::time::Duration;

use bytes::BytesMut;
use futures::StreamExt;
use spotrunner_job::{Assignment, local_roots};
use spotrunner_protocol::{Frame, FromAgent, HEARTBEAT, RunId, ToAgent, VERSION, Wire, WireError};
use tokio::{
    io::AsyncWriteExt,
    task::yield_now,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::codec::{Encoder, FramedRead};

use crate::{Link, LinkError, Stream};

/// Three missed heartbeats.
const SILENCE: Duration = Duration::from_secs(3 * HEARTBEAT.as_secs() + 1);
const SEND_TIMEOUT: Duration = Duration::from_secs(60);
/// Log is bounded by `output_limit`. These bound everything else, far above what an agent sends.
const MESSAGES_AT_ONCE: u64 = 1000;
const MESSAGES_A_SECOND: u64 = 10;
/// Most connections carry little but heartbeats.
const FIRST_BUFFER_BYTES: usize = 256;
/// An SSH session keeps a buffer as large as the most that it was ever given at once.
const PIECE_BYTES: usize = 1800;

pub struct Encoded(BytesMut);

pub struct Connection {
    frames: FramedRead<Box<dyn Stream>, Wire<FromAgent>>,
    opened: Instant,
    last_heard: Instant,
    messages: u64,
    shares: bool,
    roots: Option<u32>,
}

impl Connection {
    pub async fn open(link: &dyn Link) -> Result<Self, LinkError> {
        let frames = FramedRead::with_capacity(link.open().await?, Wire::for_manager(), FIRST_BUFFER_BYTES);
        let mut connection = Self {
            frames,
            opened: Instant::now(),
            last_heard: Instant::now(),
            messages: 0,
            shares: false,
            roots: None,
        };
        match connection.frame().await? {
            Some(Frame::Message(FromAgent::Hello { protocol: VERSION, shares, roots })) => {
                Ok(Self { shares, roots, ..connection })
            }
            Some(Frame::Message(FromAgent::Hello { protocol, .. })) => Err(LinkError::Violation(format!(
                "it speaks version {protocol}, and this manager {VERSION}. Install both programs from one release"
            ))),
            Some(_) => Err(LinkError::Violation("it did not begin with a greeting".into())),
            None => Err(LinkError::NoAgent),
        }
    }

    /// Whether the agent can run several jobs at once.
    pub fn shares(&self) -> bool {
        self.shares
    }

    /// The message that starts a job. It has this machine's roots, unless the agent holds them.
    pub fn encode_start(&mut self, run: RunId, mut assignment: Box<Assignment>) -> Result<Encoded, LinkError> {
        let roots = assignment.identity.gitlab_url.starts_with("https:").then(local_roots);
        let has_held_roots = roots.is_some_and(|roots| !roots.pem.is_empty() && self.roots == Some(roots.checksum));
        assignment.manager_roots = roots.filter(|_| !has_held_roots).map(|roots| roots.pem.clone()).unwrap_or_default();
        self.encode(ToAgent::Start { run, assignment, has_held_roots })
    }

    fn encode(&mut self, message: ToAgent) -> Result<Encoded, LinkError> {
        let mut bytes = BytesMut::new();
        self.frames.decoder_mut().encode(Frame::Message(message), &mut bytes)?;
        Ok(Encoded(bytes))
    }

    /// If it is canceled, nothing more may be sent.
    pub async fn send(&mut self, message: ToAgent) -> Result<(), LinkError> {
        let message = self.encode(message)?;
        self.write(message).await
    }

    /// As [`Self::send`]. Call it on the session's own runtime, where each piece goes out before the next is given.
    pub async fn write(&mut self, Encoded(bytes): Encoded) -> Result<(), LinkError> {
        let write = async {
            let stream = self.frames.get_mut();
            for (index, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
                if index > 0 {
                    yield_now().await;
                }
                stream.write_all(piece).await?;
            }
            stream.flush().await
        };
        let sent = timeout(SEND_TIMEOUT, write).await;
        Ok(sent.map_err(|_| LinkError::Unreachable("it stopped reading".into()))??)
    }

    /// The next frame that calls for action. Safe to cancel.
    pub async fn next(&mut self) -> Result<Frame<FromAgent>, LinkError> {
        loop {
            match self.frame().await? {
                Some(Frame::Message(FromAgent::Heartbeat | FromAgent::Hello { .. } | FromAgent::Unknown)) => {}
                Some(frame) => return Ok(frame),
                None => return Err(LinkError::Unreachable("the connection closed".into())),
            }
        }
    }

    async fn frame(&mut self) -> Result<Option<Frame<FromAgent>>, LinkError> {
        let silent = || LinkError::Unreachable(format!("nothing was heard for {} s", SILENCE.as_secs()));
        let frame =
            timeout_at(self.last_heard + SILENCE, self.frames.next()).await.map_err(|_| silent())?.transpose()?;
        self.last_heard = Instant::now();
        self.messages += u64::from(!matches!(&frame, Some(Frame::Log { bytes, .. }) if !bytes.is_empty()));
        if self.messages > MESSAGES_AT_ONCE + MESSAGES_A_SECOND * self.opened.elapsed().as_secs() {
            return Err(LinkError::Violation("it sends a flood of messages".into()));
        }
        Ok(frame)
    }
}

impl From<WireError> for LinkError {
    fn from(error: WireError) -> Self {
        match error {
            WireError::Io(error) => error.into(),
            malformed => Self::Violation(malformed.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;

    use super::*;

    struct Greeter(u32);

    #[async_trait]
    impl Link for Greeter {
        async fn install(&self, _: &crate::EarlyPulls) -> Result<(), LinkError> {
            Ok(())
        }

        async fn open(&self) -> Result<Box<dyn Stream>, LinkError> {
            let mut bytes = BytesMut::new();
            Wire::for_agent().encode(
                Frame::Message(FromAgent::Hello { protocol: self.0, shares: false, roots: None }),
                &mut bytes,
            )?;
            Ok(Box::new(std::io::Cursor::new(bytes.to_vec())))
        }
    }

    #[tokio::test]
    async fn an_agent_of_another_protocol_is_refused_by_name() {
        assert!(Connection::open(&Greeter(1)).await.is_ok());
        let refusal = Connection::open(&Greeter(2)).await.err().unwrap();
        assert!(matches!(refusal, LinkError::Violation(why) if why.contains("speaks version 2")));
    }
}
