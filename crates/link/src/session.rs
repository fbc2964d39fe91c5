//! Logs in to an SSH server whose host key is pinned, directly or through a jump host.

use std::{
    borrow::Cow,
    sync::{Arc, Weak},
    time::Duration,
};

use russh::{
    Channel, ChannelId, ChannelOpenFailure, Preferred,
    client::{self, Handle, Msg},
    keys::{PrivateKey, PrivateKeyWithHashAlg, PublicKey, PublicKeyOrCertificate},
};
use spotrunner_protocol::{Access, Jump};
use tokio::{
    io::{self, BufReader},
    net::TcpStream,
    sync::Semaphore,
    time::timeout,
};

use crate::{LinkError, Stream, channel::Readers, printable};

pub const PORT: u16 = 22;
/// Far below the 20 minutes after which Cloud NAT forgets an idle connection.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
const JUMP_TIMEOUT: Duration = Duration::from_secs(10);
const PASSAGE_TIMEOUT: Duration = Duration::from_secs(5);
const PASSAGE_BUFFER: usize = 128 * 1024;
/// Holds a usual packet, which the library would otherwise take three system calls to read.
const READ_BUFFER: usize = 2048;
/// OpenSSH begins to drop connections when ten have yet to log in.
const JUMP_LOGINS_AT_ONCE: usize = 8;

pub struct Session {
    pub handle: Handle<PinnedHost>,
    /// They go when the connection does.
    pub readers: Weak<Readers>,
}

pub struct Dialer {
    identity: Arc<PrivateKey>,
    jump_logins: Semaphore,
}

pub struct PinnedHost {
    keys: Vec<PublicKey>,
    readers: Arc<Readers>,
}

/// The library accepts whatever channel a server opens, which would let a builder claim memory without bound.
macro_rules! refuse_channels {
    ($($method:ident($($detail:ty),*);)*) => {$(
        async fn $method(
            &mut self, _: Channel<Msg>, $(_: $detail,)* _: client::ChannelOpenHandle, _: &mut client::Session,
        ) -> Result<(), russh::Error> {
            Err(russh::Error::Inconsistent)
        }
    )*};
}

impl client::Handler for PinnedHost {
    type Error = russh::Error;

    async fn check_server_key(&mut self, offered: &PublicKeyOrCertificate) -> Result<bool, russh::Error> {
        let PublicKeyOrCertificate::PublicKey { key, .. } = offered else { return Ok(false) };
        Ok(self.keys.iter().any(|pinned| pinned.key_data() == key.key_data()))
    }

    async fn data(&mut self, channel: ChannelId, packet: &[u8], _: &mut client::Session) -> Result<(), russh::Error> {
        self.readers.deliver(channel.number(), packet).await;
        Ok(())
    }

    async fn channel_eof(&mut self, channel: ChannelId, _: &mut client::Session) -> Result<(), russh::Error> {
        self.readers.end(channel.number());
        Ok(())
    }

    async fn channel_close(&mut self, channel: ChannelId, session: &mut client::Session) -> Result<(), russh::Error> {
        self.channel_eof(channel, session).await
    }

    refuse_channels! {
        server_channel_open_session();
        server_channel_open_agent_forward();
        server_channel_open_x11(&str, u32);
        server_channel_open_direct_tcpip(&str, u32, &str, u32);
        server_channel_open_direct_streamlocal(&str);
        server_channel_open_forwarded_tcpip(&str, u32, &str, u32);
        server_channel_open_forwarded_streamlocal(&str);
    }
}

impl Dialer {
    pub fn new(identity: PrivateKey) -> Self {
        Self { identity: Arc::new(identity), jump_logins: Semaphore::new(JUMP_LOGINS_AT_ONCE) }
    }

    /// The caller sets the deadline.
    pub async fn log_in(&self, access: &Access) -> Result<Session, LinkError> {
        let stream = match &access.jump {
            None => connect(&access.address, PORT).await?,
            Some(jump) => self.pass(jump, &access.address).await?,
        };
        self.authenticate(stream, &access.username, &access.host_keys).await
    }

    /// A stream to port 22 of `address`. Each has a session of its own, so that a stalled builder holds up no other.
    pub async fn pass(&self, jump: &Jump, address: &str) -> Result<Box<dyn Stream>, LinkError> {
        let session = self.log_in_to(jump).await?;
        let passage = session.handle.channel_open_direct_tcpip(address, PORT.into(), "127.0.0.1", 0);
        let cause = match timeout(PASSAGE_TIMEOUT, passage).await {
            Ok(Ok(channel)) => return Ok(buffered(channel, session)),
            Ok(Err(russh::Error::ChannelOpenFailure(ChannelOpenFailure::AdministrativelyProhibited))) => {
                "forbids forwarding to it; allow that in its sshd_config and authorized_keys"
            }
            Ok(Err(_)) => "cannot connect to it",
            Err(_) => "gets no answer from it",
        };
        Err(LinkError::Unreachable(format!("the jump host {jump} {cause}")))
    }

    /// Every failure is `Unreachable`, since none is the builder's fault.
    pub async fn log_in_to(&self, jump: &Jump) -> Result<Session, LinkError> {
        let login = async {
            let _turn = self.jump_logins.acquire().await;
            let stream = connect(&jump.host, jump.port).await?;
            self.authenticate(stream, &jump.username, std::slice::from_ref(&jump.host_key)).await
        };
        let cause = match timeout(JUMP_TIMEOUT, login).await {
            Ok(Ok(session)) => return Ok(session),
            Ok(Err(LinkError::WrongHostKey)) => "has another key than jump_host_key".into(),
            Ok(Err(LinkError::LoginRefused)) => format!(
                "refuses the manager's key. Add this line to that user's authorized_keys there: {}",
                self.public_key()
            ),
            Ok(Err(error)) => format!("cannot be reached: {error}"),
            Err(_) => "does not answer".into(),
        };
        Err(LinkError::Unreachable(format!("the jump host {jump} {cause}")))
    }

    /// In OpenSSH's form, without a comment.
    pub fn public_key(&self) -> String {
        PublicKey::from(self.identity.public_key().key_data().clone()).to_string()
    }

    async fn authenticate(
        &self,
        stream: Box<dyn Stream>,
        username: &str,
        host_keys: &[String],
    ) -> Result<Session, LinkError> {
        let keys: Vec<_> = host_keys.iter().filter_map(|text| PublicKey::from_openssh(text).ok()).collect();
        let is_pinned = |algorithm: &&_| keys.iter().any(|key| key.algorithm() == **algorithm);
        let algorithms: Vec<_> = Preferred::DEFAULT.key.iter().filter(is_pinned).cloned().collect();
        if algorithms.is_empty() {
            return Err(LinkError::WrongHostKey);
        }
        // Every processor on Compute Engine has instructions for it.
        let mut ciphers = Preferred::DEFAULT.cipher.into_owned();
        ciphers.sort_by_key(|name| *name != russh::cipher::AES_256_GCM);
        let config = client::Config {
            preferred: Preferred { key: Cow::Owned(algorithms), cipher: Cow::Owned(ciphers), ..Preferred::DEFAULT },
            // With the buffer's size, this bounds what one builder can make the manager hold.
            window_size: 256 * 1024,
            channel_buffer_size: 8,
            keepalive_interval: Some(KEEPALIVE_INTERVAL),
            ..Default::default()
        };
        let host = PinnedHost { keys, readers: Arc::default() };
        let readers = Arc::downgrade(&host.readers);
        let mut handle = client::connect_stream(Arc::new(config), stream, host).await?;
        let key = PrivateKeyWithHashAlg::new(self.identity.clone(), None);
        match handle.authenticate_publickey(username, key).await?.success() {
            true => Ok(Session { handle, readers }),
            false => Err(LinkError::LoginRefused),
        }
    }
}

/// A session does not read while it waits to write. Without this buffer, its unread input would stop the outer
/// session, and with it the window updates that the write is waiting for.
fn buffered(channel: Channel<Msg>, session: Session) -> Box<dyn Stream> {
    let (near, far) = io::duplex(PASSAGE_BUFFER);
    tokio::spawn(async move {
        let ((mut inward, mut to_builder), (mut outward, mut to_manager)) =
            (io::split(channel.into_stream()), io::split(far));
        tokio::select! {
            _ = io::copy(&mut inward, &mut to_manager) => {}
            _ = io::copy(&mut outward, &mut to_builder) => {}
        }
        drop(session);
    });
    Box::new(near)
}

async fn connect(host: &str, port: u16) -> Result<Box<dyn Stream>, LinkError> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(BufReader::with_capacity(READ_BUFFER, stream)))
}

impl From<russh::Error> for LinkError {
    fn from(error: russh::Error) -> Self {
        match error {
            russh::Error::UnknownKey | russh::Error::NoCommonAlgo { kind: russh::AlgorithmKind::Key, .. } => {
                Self::WrongHostKey
            }
            russh::Error::ConnectionTimeout => Self::Unreachable("SSH did not answer in time".into()),
            other => Self::Unreachable(printable(&format!("SSH: {other}"))),
        }
    }
}
