//! One process's CPU time and memory.

use std::{fs, io, time::Duration};

use anyhow::{Context, ensure};
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub struct Process(pub Pid);

impl Process {
    /// Of all its threads, past and present, and none of its children.
    pub fn cpu(self) -> anyhow::Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: both calls only write to the place that they are given.
        let is_read = unsafe {
            libc::clock_getcpuclockid(self.0.as_raw(), &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
        };
        ensure!(is_read, "process {} has no CPU clock: {}", self.0, io::Error::last_os_error());
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    pub fn resident_bytes(self) -> anyhow::Result<f64> {
        self.bytes("status", "VmRSS:")
    }

    /// Leaves out the program's own pages, which the kernel can drop and read again.
    pub fn anonymous_bytes(self) -> anyhow::Result<f64> {
        self.bytes("status", "RssAnon:")
    }

    pub fn most_resident_bytes(self) -> anyhow::Result<f64> {
        self.bytes("status", "VmHWM:")
    }

    /// A page that several processes share counts in part.
    pub fn proportional_bytes(self) -> anyhow::Result<f64> {
        self.bytes("smaps_rollup", "Pss:")
    }

    fn bytes(self, file: &str, key: &str) -> anyhow::Result<f64> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.0)).unwrap_or_default();
        let kibibytes = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
        kibibytes.map(|kibibytes: f64| kibibytes * 1024.0).with_context(|| format!("process {} has ended", self.0))
    }
}
