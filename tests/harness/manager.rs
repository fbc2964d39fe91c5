//! One `spotrunner run` process.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{wait_for, wait_until};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_spotrunner");

/// Dropping it is `kill -9`.
pub struct Manager {
    child: Child,
    log: PathBuf,
}

impl Manager {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
        Self { child, log }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    /// The first line of its log that holds `text`.
    #[track_caller]
    pub fn logs(&self, text: &str) -> String {
        let line = || {
            self.log().split_inclusive('\n').find(|line| line.ends_with('\n') && line.contains(text)).map(String::from)
        };
        wait_for(&format!("the manager to log {text:?}"), line)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        wait_until("the manager to exit", || !self.is_running());
        self.child.wait().unwrap()
    }

    #[track_caller]
    pub fn stop(mut self, signal: Signal) {
        self.signal(signal);
        let status = self.exit();
        assert!(status.success() || signal == Signal::SIGKILL, "the manager ended with {status}");
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
