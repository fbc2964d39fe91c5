//! Puts the agent on a VM and starts it.

use std::{fs::File, io, os::unix::fs::FileExt, path::PathBuf, time::Duration};

use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf, client::Msg};
use tokio::{sync::Semaphore, task::yield_now, time::timeout};

use crate::{LinkError, printable, program::AgentProgram};

/// Each holds a session of its own, and megabytes in its socket.
const AT_ONCE: usize = 8;
/// An upload that takes longer goes on beside the others, so that stalled ones hold up none.
const TURN: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(180);
/// Below the size from which the allocator asks the kernel for each block.
const PACKET_BYTES: usize = 16_000;
const LONGEST_COMPLAINT: usize = 4096;

pub struct Uploads {
    folder: PathBuf,
    turns: Semaphore,
}

impl Uploads {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, turns: Semaphore::new(AT_ONCE) }
    }

    pub async fn ready<'a>(&self, program: &'a AgentProgram) -> io::Result<&'a File> {
        program.gzipped(&self.folder).await
    }

    /// Feeds `preface` and the program to the command that runs on `channel`, and waits for that command's end.
    pub async fn send(&self, preface: String, program: &AgentProgram, channel: Channel<Msg>) -> Result<(), LinkError> {
        let (gzipped, (mut reader, writer)) = (self.ready(program).await?, channel.split());
        tokio::select! {
            Err(error) = feed(preface, gzipped, &writer) => Err(error.into()),
            result = verdict(&mut reader) => result,
        }
    }

    pub async fn in_turn(&self, upload: impl Future<Output = Result<(), LinkError>>) -> Result<(), LinkError> {
        let (turn, mut upload) = (self.turns.acquire().await, Box::pin(upload));
        if let Ok(result) = timeout(TURN, &mut upload).await {
            return result;
        }
        drop(turn);
        timeout(TIMEOUT, upload).await.map_err(|_| LinkError::Unreachable("the upload stalled".into()))?
    }
}

/// Fails only if the file cannot be read. For the rest, the exit status tells how it went.
async fn feed(preface: String, file: &File, writer: &ChannelWriteHalf<Msg>) -> io::Result<()> {
    let length = file.metadata()?.len();
    for packet in preface.as_bytes().chunks(PACKET_BYTES) {
        let _ = writer.data_bytes(packet.to_vec()).await;
        yield_now().await;
    }
    drop(preface);
    for offset in (0..length).step_by(PACKET_BYTES) {
        let mut packet = vec![0; PACKET_BYTES.min((length - offset) as usize)];
        file.read_exact_at(&mut packet, offset)?;
        if writer.data_bytes(packet).await.is_err() {
            break;
        }
        // Lets the session send it, where it would otherwise gather a whole window first.
        yield_now().await;
    }
    let _ = writer.eof().await;
    Ok(())
}

async fn verdict(reader: &mut ChannelReadHalf) -> Result<(), LinkError> {
    let (mut status, mut complaint) = (None, Vec::new());
    while let Some(message) = reader.wait().await {
        match message {
            ChannelMsg::ExtendedData { data, .. } if complaint.len() < LONGEST_COMPLAINT => {
                complaint.extend_from_slice(&data)
            }
            ChannelMsg::ExitStatus { exit_status: 0 } => return Ok(()),
            ChannelMsg::ExitStatus { exit_status } => status = Some(format!("exit status {exit_status}")),
            ChannelMsg::ExitSignal { signal_name, .. } => status = Some(format!("signal {signal_name:?}")),
            _ => {}
        }
    }
    let failed =
        |status| LinkError::InstallFailed(printable(&format!("{status}: {}", String::from_utf8_lossy(&complaint))));
    Err(status.map_or(LinkError::Unreachable("the connection closed".into()), failed))
}
