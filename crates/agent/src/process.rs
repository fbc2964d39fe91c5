//! A child process with a process group of its own, which ends if it is abandoned.

use std::{
    io,
    os::unix::process::{CommandExt, ExitStatusExt},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
    time::{Instant, sleep_until},
};
use tokio_util::io::ReaderStream;

/// How long output is still read after the exit, since a background process may hold the pipes for ever.
const LINGER: Duration = Duration::from_secs(2);
/// Enough to empty both pipes, should the reader have been held up for all that time.
const MOST_LATE_READS: u32 = 8;
const PIPE_BYTES: usize = 64 * 1024;

pub enum Printed {
    Out(Bytes),
    Err(Bytes),
    Exit(i32),
}

#[derive(Clone, Copy)]
pub struct Group(Pid);

pub struct Process {
    child: Child,
    group: Group,
    output: stream::Fuse<BoxStream<'static, io::Result<Printed>>>,
    exited: Option<(i32, Instant)>,
    late_reads: u32,
}

impl Process {
    pub fn start(mut command: std::process::Command, input: String) -> io::Result<Self> {
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = Command::from(command).spawn()?;
        let (Some(id), Some(mut stdin), Some(out), Some(err)) =
            (child.id(), child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("a new child has an id, and the pipes that were asked for");
        };
        tokio::spawn(async move { stdin.write_all(input.as_bytes()).await });
        let out = ReaderStream::with_capacity(out, PIPE_BYTES).map_ok(Printed::Out);
        let err = ReaderStream::with_capacity(err, PIPE_BYTES).map_ok(Printed::Err);
        Ok(Self {
            child,
            group: Group(Pid::from_raw(id as i32)),
            output: stream::select(out, err).boxed().fuse(),
            exited: None,
            late_reads: 0,
        })
    }

    /// Output as it comes, and at last the exit code. Safe to cancel.
    pub async fn next(&mut self) -> io::Result<Printed> {
        loop {
            match self.exited {
                None => tokio::select! {
                    Some(printed) = self.output.next() => return printed,
                    status = self.child.wait() => self.exited = Some((exit_code(status?), Instant::now() + LINGER)),
                },
                Some((code, until)) => tokio::select! {
                    biased;
                    printed = self.output.next(), if self.late_reads < MOST_LATE_READS => {
                        self.late_reads += u32::from(Instant::now() >= until);
                        return printed.unwrap_or(Ok(Printed::Exit(code)));
                    }
                    () = sleep_until(until) => return Ok(Printed::Exit(code)),
                },
            }
        }
    }

    pub fn group(&self) -> Group {
        self.group
    }
}

impl Group {
    pub fn leader(self) -> Pid {
        self.0
    }

    /// The shell's command that kills it.
    pub fn kill_command(self) -> [String; 3] {
        ["kill".into(), "-9".into(), format!("-{}", self.0)]
    }

    pub fn signal(self, signal: Signal) {
        // The group may be empty by now.
        killpg(self.0, signal).ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.exited.is_none() {
            self.group.signal(Signal::SIGKILL);
        }
    }
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}
