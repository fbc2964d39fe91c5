//! A cgroup of either version, which ends with all that runs in it.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Context;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::Process;

const ROOT: &str = "/sys/fs/cgroup";
const PERIOD_MICROSECONDS: u32 = 100_000;
const EMPTYING_PATIENCE: Duration = Duration::from_secs(10);

pub struct Limits {
    pub cores: f64,
    pub bytes: u64,
}

/// In version 2 the three folders are one.
pub struct Cgroup {
    is_v2: bool,
    cpu: PathBuf,
    cpuacct: PathBuf,
    memory: PathBuf,
}

impl Cgroup {
    pub fn new() -> anyhow::Result<Self> {
        let (root, name) = (Path::new(ROOT), format!("spotrunner-bench-{}", process::id()));
        let is_v2 = root.join("cgroup.controllers").exists();
        let folder = |controller| if is_v2 { root.join(&name) } else { root.join(controller).join(&name) };
        let cgroup = Self { is_v2, cpu: folder("cpu"), cpuacct: folder("cpuacct"), memory: folder("memory") };
        for folder in cgroup.folders() {
            fs::create_dir_all(folder).with_context(|| format!("cannot make {}; run as root", folder.display()))?;
        }
        Ok(cgroup)
    }

    pub fn limit(&self, Limits { cores, bytes }: Limits) -> anyhow::Result<()> {
        let quota = (cores * f64::from(PERIOD_MICROSECONDS)).round();
        if self.is_v2 {
            set(Path::new(ROOT), "cgroup.subtree_control", "+cpu +memory")?;
            set(&self.cpu, "cpu.max", format!("{quota} {PERIOD_MICROSECONDS}"))?;
            // A kernel without swap lacks the file.
            set(&self.memory, "memory.swap.max", 0).ok();
            set(&self.memory, "memory.max", bytes)
        } else {
            set(&self.cpu, "cpu.cfs_period_us", PERIOD_MICROSECONDS)?;
            set(&self.cpu, "cpu.cfs_quota_us", quota)?;
            set(&self.memory, "memory.swappiness", 0)?;
            set(&self.memory, "memory.limit_in_bytes", bytes)
        }
    }

    /// The program joins before its first instruction, so that all it does is counted.
    pub fn confine<'a>(&self, command: &'a mut Command) -> io::Result<&'a mut Command> {
        let open = |folder: &Path| File::options().write(true).open(folder.join("cgroup.procs"));
        let members = self.folders().into_iter().map(open).collect::<io::Result<Vec<_>>>()?;
        // SAFETY: the closure only writes to files that are open already.
        Ok(unsafe { command.pre_exec(move || members.iter().try_for_each(|mut file| file.write_all(b"0"))) })
    }

    pub fn processes(&self) -> Vec<Process> {
        let members = fs::read_to_string(self.cpu.join("cgroup.procs")).unwrap_or_default();
        // One outside this PID namespace is listed as 0, which `kill` would read as the caller's own group.
        let ids = members.lines().filter_map(|line| line.parse().ok()).filter(|id| *id > 0);
        ids.map(|id| Process(Pid::from_raw(id))).collect()
    }

    /// Of all its processes, past and present.
    pub fn cpu(&self) -> anyhow::Result<Duration> {
        Ok(match self.is_v2 {
            true => Duration::from_micros(read(&self.cpu, "cpu.stat", "usage_usec ")?),
            false => Duration::from_nanos(read(&self.cpuacct, "cpuacct.usage", "")?),
        })
    }

    /// How many of the scheduler's periods ended with the quota spent, and how many there were.
    pub fn throttled_periods(&self) -> anyhow::Result<(u64, u64)> {
        Ok((read(&self.cpu, "cpu.stat", "nr_throttled ")?, read(&self.cpu, "cpu.stat", "nr_periods ")?))
    }

    /// All that is charged to it, and that without the page cache, which grows into whatever is free.
    pub fn bytes(&self) -> anyhow::Result<(u64, u64)> {
        let (usage, cache) = if self.is_v2 { ("memory.current", "file ") } else { ("memory.usage_in_bytes", "cache ") };
        let cache = || read(&self.memory, "memory.stat", cache);
        // The cache may grow or shrink between two reads.
        let (before, all, after) = (cache()?, read(&self.memory, usage, "")?, cache()?);
        Ok((all, all.saturating_sub(before.max(after))))
    }

    fn folders(&self) -> [&Path; 3] {
        [&self.cpu, &self.cpuacct, &self.memory]
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let deadline = Instant::now() + EMPTYING_PATIENCE;
        while let Some(folder) = self.folders().into_iter().find(|folder| folder.exists()) {
            for process in self.processes() {
                kill(process.0, Signal::SIGKILL).ok();
            }
            match fs::remove_dir(folder) {
                Ok(()) => {}
                Err(_) if Instant::now() < deadline => sleep(Duration::from_millis(20)),
                Err(error) => return eprintln!("cannot remove {}: {error}", folder.display()),
            }
        }
    }
}

fn set(folder: &Path, file: &str, value: impl ToString) -> anyhow::Result<()> {
    let (path, value) = (folder.join(file), value.to_string());
    fs::write(&path, &value).with_context(|| format!("cannot write {value} to {}", path.display()))
}

/// The number on the first line that begins with `key`.
fn read(folder: &Path, file: &str, key: &str) -> anyhow::Result<u64> {
    let path = folder.join(file);
    let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let number = text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok());
    number.with_context(|| format!("{} has no number after {key:?}", path.display()))
}
