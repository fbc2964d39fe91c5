//! Every builder as one SSH server, which answers on a loopback address for each VM.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    process::Command,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, ensure};
use nix::sched::{CloneFlags, unshare};
use russh::{
    Channel, ChannelMsg,
    keys::{PrivateKey, ssh_key::private::Ed25519Keypair},
    server::{self, Auth, ChannelOpenHandle, Msg, Session, VerifiedPublicKey},
};
use spotrunner_job::roots_checksum;
use spotrunner_sandbox::compute::{Guest, Machines};
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{agent, script::Script};

const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 1, 0, 1);
/// These two are OpenSSH's.
const WINDOW_BYTES: u32 = 2 * 1024 * 1024;
const PACKET_BYTES: u32 = 32 * 1024;

pub struct Builders {
    pub tally: Arc<Tally>,
    /// The key's type and its Base64.
    host_key: (String, String),
}

#[derive(Default)]
pub struct Tally {
    pub open_connections: AtomicU64,
    pub logins: AtomicU64,
    pub uploaded_bytes: AtomicU64,
    pub prepared: AtomicU64,
    /// These two are the same for every builder.
    pub roots: OnceLock<u32>,
    pub is_shared: AtomicBool,
}

struct Connection {
    scripts: Arc<[Script]>,
    tally: Arc<Tally>,
}

/// Frees port 22, and keeps a server that admits any key off the machine's networks.
/// It moves only this thread and those that it starts, so it must come first.
pub fn enter_own_network() -> anyhow::Result<()> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace; run as root")?;
    let status = Command::new("ip").args(["link", "set", "lo", "up"]).status();
    ensure!(status.context("cannot run ip; install iproute2")?.success(), "cannot bring loopback up");
    Ok(())
}

impl Builders {
    pub fn start(runtime: &Runtime, scripts: Arc<[Script]>) -> anyhow::Result<Self> {
        let key = PrivateKey::from(Ed25519Keypair::from_seed(&[1; 32]));
        let public = key.public_key().to_openssh()?;
        let (kind, base64) = public.trim().split_once(' ').context("the host key has no type")?;
        let builders = Self { tally: Arc::default(), host_key: (kind.into(), base64.into()) };
        let config = Arc::new(server::Config {
            keys: vec![key],
            window_size: WINDOW_BYTES,
            maximum_packet_size: PACKET_BYTES,
            ..Default::default()
        });
        let (listener, tally) = (runtime.block_on(TcpListener::bind("0.0.0.0:22"))?, builders.tally.clone());
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (config, scripts, tally) = (config.clone(), scripts.clone(), tally.clone());
                tally.open_connections.fetch_add(1, Relaxed);
                tokio::spawn(async move {
                    stream.set_nodelay(true)?;
                    server::run_stream(config, stream, Connection { scripts, tally }).await?.await
                });
            }
        });
        Ok(builders)
    }
}

impl Machines for Builders {
    fn address(&self, number: usize) -> IpAddr {
        Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number as u32).into()
    }

    fn boot(&self, guest: Guest) -> io::Result<()> {
        guest.publish(&format!("hostkeys/{}", self.host_key.0), &self.host_key.1);
        Ok(())
    }

    fn power_off(&self, _name: &str) {}
}

impl server::Handler for Connection {
    type Error = russh::Error;

    async fn auth_publickey(&mut self, _: &str, _: VerifiedPublicKey<'_>) -> Result<Auth, russh::Error> {
        self.tally.logins.fetch_add(1, Relaxed);
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), russh::Error> {
        tokio::spawn(execute(channel, self.scripts.clone(), self.tally.clone()));
        reply.accept().await;
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.tally.open_connections.fetch_sub(1, Relaxed);
    }
}

/// The manager has two commands: one attaches to the agent, and the other uploads and starts it.
async fn execute(mut channel: Channel<Msg>, scripts: Arc<[Script]>, tally: Arc<Tally>) -> Option<()> {
    let mut upload = Vec::new();
    loop {
        match channel.wait().await? {
            ChannelMsg::Exec { command, .. } if String::from_utf8_lossy(&command).contains(" attach ") => {
                return agent::converse(channel.into_stream(), scripts, &tally).await;
            }
            ChannelMsg::Data { data } => {
                tally.uploaded_bytes.fetch_add(data.len() as u64, Relaxed);
                if tally.roots.get().is_none() {
                    upload.extend_from_slice(&data);
                }
            }
            ChannelMsg::Eof => {
                tally.roots.get_or_init(|| roots_in(&upload));
                channel.exit_status(0).await.ok()?;
                return channel.close().await.ok();
            }
            _ => {}
        }
    }
}

/// They are one line of what comes before the agent.
fn roots_in(upload: &[u8]) -> u32 {
    let line = upload.split(|byte| *byte == b'\n').find(|line| line.starts_with(b"-----BEGIN")).unwrap_or_default();
    roots_checksum(&String::from_utf8_lossy(line).replace(r"\n", "\n"))
}
