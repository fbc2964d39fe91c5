//! The SSH sessions to one builder. Each carries a few channels, since sshd allows no more than its `MaxSessions`.

use std::{sync::Arc, time::Duration};

use russh::{Channel, client::Msg};
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::{LinkError, Stream, channel, session::Session};

/// OpenSSH's default is 10, and it counts a closed channel until its program has ended.
const MOST_CHANNELS: usize = 8;
const CHANNEL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Sessions(Mutex<State>);

#[derive(Default)]
struct State {
    open: Vec<Carrier>,
    last_failure: Option<(Instant, LinkError)>,
}

struct Carrier {
    session: Session,
    /// Each open channel holds a copy.
    places: Arc<()>,
    /// Lowered if the server allows fewer.
    most_channels: usize,
}

impl Carrier {
    fn new(session: Session) -> Self {
        Self { session, places: Arc::default(), most_channels: MOST_CHANNELS }
    }

    fn channels(&self) -> usize {
        Arc::strong_count(&self.places) - 1
    }

    async fn stream(&self, script: &str) -> Result<Box<dyn Stream>, russh::Error> {
        let Session { handle, readers } = &self.session;
        in_time(async {
            channel::run(handle.channel_open_session().await?, as_root(script), readers.clone(), self.places.clone())
                .await
        })
        .await
    }
}

impl Sessions {
    pub async fn begin_with(&self, session: Option<Session>) {
        self.0.lock().await.open = session.map(Carrier::new).into_iter().collect();
    }

    /// Runs a script. Callers take turns, which keeps within sshd's `MaxStartups`, and share a failure that they
    /// have waited through.
    pub async fn stream(
        &self,
        script: &str,
        log_in: impl Future<Output = Result<Session, LinkError>>,
    ) -> Result<Box<dyn Stream>, LinkError> {
        let (asked_at, mut state) = (Instant::now(), self.0.lock().await);
        if let Some((_, error)) = state.last_failure.as_ref().filter(|(at, _)| *at > asked_at) {
            return Err(error.clone());
        }
        let stream = state.stream(script, log_in).await;
        stream.inspect_err(|error| state.last_failure = Some((Instant::now(), error.clone())))
    }
}

impl State {
    async fn stream(
        &mut self,
        script: &str,
        log_in: impl Future<Output = Result<Session, LinkError>>,
    ) -> Result<Box<dyn Stream>, LinkError> {
        let mut places = 0..;
        self.open.retain(|it| !it.session.handle.is_closed() && (places.next() == Some(0) || it.channels() > 0));
        while let Some(place) = self.open.iter().position(|it| it.channels() < it.most_channels) {
            let carrier = &mut self.open[place];
            match carrier.stream(script).await {
                Ok(stream) => return Ok(stream),
                Err(russh::Error::ChannelOpenFailure(_)) => carrier.most_channels = carrier.channels(),
                // The others are likely dead too. Channels that live keep their sessions.
                Err(error) => {
                    self.open.clear();
                    return Err(error.into());
                }
            }
        }
        self.open.retain(|it| it.most_channels > 0);
        let carrier = Carrier::new(log_in.await?);
        let stream = carrier.stream(script).await?;
        self.open.push(carrier);
        Ok(stream)
    }
}

/// Runs a script whose exit status is wanted.
pub async fn run(session: &Session, script: &str) -> Result<Channel<Msg>, russh::Error> {
    in_time(async {
        let channel = session.handle.channel_open_session().await?;
        channel.exec(false, as_root(script)).await.map(|()| channel)
    })
    .await
}

fn as_root(script: &str) -> String {
    format!("sudo -n sh -c '{script}'")
}

async fn in_time<T>(start: impl Future<Output = Result<T, russh::Error>>) -> Result<T, russh::Error> {
    timeout(CHANNEL_TIMEOUT, start).await.map_err(|_| russh::Error::ConnectionTimeout)?
}
