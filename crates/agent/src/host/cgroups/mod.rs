//! A cgroup for each job. All have the same CPU weight, and their parent's limit leaves the builder some memory.

mod layout;
mod memory_watch;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use bollard::models::{SystemInfo, SystemInfoCgroupDriverEnum};
use layout::{Driver, Layout};
use memory_watch::MemoryWatch;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use spotrunner_job::{DockerSettings, EngineSettings};
use spotrunner_protocol::HostStep;
use tokio::time::{sleep, timeout};
use walkdir::WalkDir;

use super::{OwnHost, Unfit, install::DAEMON_JSON, shell};
use crate::kernel::{self, CGROUPS, field, is_v2};

/// Beside cgroup v1, systemd mounts a v2 without controllers, which still knows whose a process is.
const HYBRID: &str = "/sys/fs/cgroup/unified";
const DEADLINE: Duration = Duration::from_secs(60);
const KILL_PAUSE: Duration = Duration::from_millis(20);
/// For the agent, Docker and sshd, with a fiftieth of the memory. Without it they would stall before anything is killed.
const RESERVED_BYTES: u64 = 384 << 20;
const START_SLICE: &str = r#"systemctl start "$2"
systemctl set-property --runtime "$1" "MemoryMax=$3"
systemctl set-property --runtime "$2" CPUWeight=100 "MemoryLow=$4""#;

pub(super) struct Cgroups {
    /// `None` if Docker uses no cgroups.
    driver: Option<Driver>,
    /// Where the groups go if the runner has no `cgroup_parent`, such as dockerd's own `cgroup-parent`.
    within: String,
    slots: u32,
    /// Set on a shared builder with cgroup v2.
    watch: Option<MemoryWatch>,
    /// The group that holds all jobs, and a job's share of it.
    parent: OnceLock<(PathBuf, u64)>,
}

pub struct Cgroup {
    /// As Docker's `--cgroup-parent` takes it.
    pub name: String,
    driver: Driver,
    /// In the v2 hierarchy.
    folder: Option<PathBuf>,
    /// What all jobs together may use, and what each is sure of.
    limit_bytes: u64,
    share_bytes: u64,
    is_watched: bool,
    peak_bytes: AtomicU64,
    is_explained: AtomicBool,
}

impl Cgroups {
    pub fn for_docker(info: &SystemInfo, engine: &EngineSettings, slots: u32) -> Self {
        let driver = match info.cgroup_driver {
            Some(SystemInfoCgroupDriverEnum::SYSTEMD) => Some(Driver::Systemd),
            Some(SystemInfoCgroupDriverEnum::CGROUPFS) => Some(Driver::Files),
            _ => None,
        };
        let by_flag = engine.flags.iter().rev().find_map(|flag| flag.strip_prefix("--cgroup-parent="));
        let options: Value = serde_json::from_slice(&fs::read(DAEMON_JSON).unwrap_or_default()).unwrap_or_default();
        Self::new(driver, by_flag.or(options["cgroup-parent"].as_str()).unwrap_or_default().into(), slots)
    }

    /// All in a job's group is killed at its end, so the path is this host's alone, even if its kernel is not.
    pub fn for_shells(instance_id: &str, slots: u32) -> Self {
        Self::new(Some(Driver::Files), format!("vm{instance_id}"), slots)
    }

    fn new(driver: Option<Driver>, within: String, slots: u32) -> Self {
        let watch = (slots > 1 && is_v2(CGROUPS)).then(MemoryWatch::start);
        Self { driver, within, slots: slots.max(1), watch, parent: OnceLock::new() }
    }

    pub async fn make(
        &self,
        slot: u32,
        docker: Option<&DockerSettings>,
        warnings: &mut Vec<String>,
    ) -> Option<Arc<Cgroup>> {
        let made = timeout(DEADLINE, self.try_to_make(slot, docker)).await.context("it took too long").flatten();
        let risk = match self.slots {
            1 => "what it leaves running may outlive it",
            _ => "a neighbour that takes all memory can get it killed",
        };
        match &made {
            Err(error) => warnings.push(format!("The job has no cgroup of its own, so {risk}: {error:#}")),
            Ok(_) if self.slots > 1 && self.watch.is_none() => {
                warnings.push(format!("The job's builder lacks cgroup v2, so {risk}. Use a newer image for builders."))
            }
            Ok(_) => {}
        }
        made.ok()
    }

    async fn try_to_make(&self, slot: u32, docker: Option<&DockerSettings>) -> anyhow::Result<Arc<Cgroup>> {
        let driver = self.driver.context("Docker uses none")?;
        let parent = docker.and_then(|it| it.resources.cgroup_parent.as_ref());
        let layout = Layout::new(driver, parent.unwrap_or(&self.within), slot);
        let mount = [CGROUPS, HYBRID].into_iter().find(|mount| is_v2(mount));
        // Under v1, Docker makes the groups that it is told of, and they get equal CPU shares by default.
        let folder = match docker {
            Some(_) => mount.filter(|mount| *mount == CGROUPS),
            None => Some(mount.context("the builder has not mounted cgroup v2")?),
        };
        let folder = folder.map(|mount| Path::new(mount).join(&layout.path));
        let limit_bytes = jobs_memory(folder.as_deref());
        let cgroup = Arc::new(Cgroup {
            name: layout.name,
            driver,
            folder,
            limit_bytes,
            share_bytes: limit_bytes / u64::from(self.slots),
            is_watched: self.watch.is_some(),
            peak_bytes: AtomicU64::new(0),
            is_explained: AtomicBool::new(false),
        });
        let Some(folder) = &cgroup.folder else { return Ok(cgroup) };
        if driver == Driver::Files {
            fs::create_dir_all(folder).with_context(|| format!("making {}", folder.display()))?;
        }
        if let Some(watch) = &self.watch {
            let (limit, share) = (limit_bytes.to_string(), cgroup.share_bytes.to_string());
            match driver {
                Driver::Systemd => drop(shell(START_SLICE, &[&layout.parent, &cgroup.name, &limit, &share]).await?),
                Driver::Files => {
                    for above in ancestors(folder).into_iter().rev() {
                        write(above, "cgroup.subtree_control", "+cpu +memory")?;
                    }
                    write(&folder.join(".."), "memory.max", &limit)?;
                    write(folder, "memory.low", &share)?;
                }
            }
            cgroup.make_indivisible()?;
            watch.add(&cgroup);
            self.parent.get_or_init(|| (folder.with_file_name(""), cgroup.share_bytes));
        } else {
            // Only to measure the job, which can do without.
            for above in ancestors(folder).into_iter().rev().filter(|_| driver == Driver::Files) {
                write(above, "cgroup.subtree_control", "+memory").ok();
            }
        }
        Ok(cgroup)
    }
}

impl OwnHost {
    /// Files that earlier jobs have left in a tmpfs take the memory of later ones.
    pub fn check_memory(&self) -> Result<(), Unfit> {
        let Some((parent, share)) = self.cgroups.get().and_then(|cgroups| cgroups.parent.get()) else { return Ok(()) };
        let in_tmpfs =
            |group: &Path| field(&fs::read_to_string(group.join("memory.stat")).unwrap_or_default(), "shmem");
        // A job may be filling or emptying one meanwhile, so its parent is read before and after.
        let before = in_tmpfs(parent);
        let living: u64 = fs::read_dir(parent).into_iter().flatten().flatten().map(|it| in_tmpfs(&it.path())).sum();
        match before.min(in_tmpfs(parent)).saturating_sub(living) {
            left if left > share / 4 => Err(Unfit::new(
                HostStep::CleanUp,
                format_args!("jobs have left {} MiB of its memory in /dev/shm or another tmpfs", left >> 20),
            )),
            _ => Ok(()),
        }
    }
}

impl Cgroup {
    /// A process joins by writing 0 to this.
    pub fn entrance(&self) -> io::Result<Option<File>> {
        self.folder.as_ref().map(|folder| File::options().write(true).open(folder.join("cgroup.procs"))).transpose()
    }

    pub fn folder(&self) -> Option<PathBuf> {
        self.folder.clone()
    }

    /// The memory that the job is sure of among its neighbours.
    pub fn share_bytes(&self) -> Option<u64> {
        self.is_watched.then_some(self.share_bytes)
    }

    /// Whether the builder's memory ran out and the job paid for it, as opposed to a container meeting its own limit.
    pub fn was_killed(&self) -> bool {
        let events = self.read("memory.events");
        let count = |name| field(&events, name);
        self.is_watched && count("oom_kill") > 0 && (count("oom") == 0 || count("oom_group_kill") > 0)
    }

    /// For the job's log, and so only once.
    pub fn explain_kill(&self) -> Option<String> {
        if !self.was_killed() || self.is_explained.swap(true, Ordering::Relaxed) {
            return None;
        }
        let (peak, share) = (self.peak_bytes.load(Ordering::Relaxed), self.share_bytes);
        let why = if peak > share { ", which was furthest over its share" } else { "" };
        Some(format!(
            "The builder ran out of memory, and the kernel killed this job{why}. It used {} MiB, and its share is {} MiB. \
             Use less, or run the job on a runner with more memory for each job.",
            peak >> 20,
            share >> 20
        ))
    }

    pub(super) async fn remove(&self) -> anyhow::Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let removal = async {
            while self.has_processes() {
                // Linux has this from 5.14 on, and no fork outruns it.
                if write(folder, "cgroup.kill", "1").is_err() {
                    self.processes().for_each(|process| _ = kill(process, Signal::SIGKILL));
                }
                sleep(KILL_PAUSE).await;
            }
            match self.driver {
                Driver::Systemd => shell(r#"systemctl stop "$1""#, &[&self.name]).await.map(drop),
                Driver::Files => self.groups().try_for_each(fs::remove_dir).context("removing the job's cgroup"),
            }
        };
        timeout(DEADLINE, removal).await.context("the job's processes do not end")?
    }

    fn has_processes(&self) -> bool {
        field(&self.read("cgroup.events"), "populated") > 0
    }

    /// Whichever of its processes the kernel picks, it then kills them all.
    fn make_indivisible(&self) -> anyhow::Result<()> {
        self.folder.iter().try_for_each(|folder| write(folder, "memory.oom.group", "1"))
    }

    /// Children before their parents.
    fn groups(&self) -> impl Iterator<Item = PathBuf> {
        let entries = self.folder.iter().flat_map(|folder| WalkDir::new(folder).contents_first(true)).flatten();
        entries.filter(|entry| entry.file_type().is_dir()).map(|entry| entry.into_path())
    }

    fn processes(&self) -> impl Iterator<Item = Pid> {
        let lists = self.groups().flat_map(|group| fs::read_to_string(group.join("cgroup.procs")));
        let ids = lists.flat_map(|list| Vec::from_iter(list.lines().flat_map(str::parse)));
        // One of another PID namespace is listed as 0, which to `kill` means the agent's own group.
        ids.filter(|id| *id > 0).map(Pid::from_raw)
    }

    fn read(&self, file: &str) -> String {
        self.folder.as_ref().and_then(|folder| fs::read_to_string(folder.join(file)).ok()).unwrap_or_default()
    }
}

/// From its parent up to the root.
fn ancestors(folder: &Path) -> Vec<&Path> {
    folder.ancestors().skip(1).take_while(|above| above.starts_with(CGROUPS)).collect()
}

/// The operator's `cgroup_parent` may have a lower limit.
fn jobs_memory(folder: Option<&Path>) -> u64 {
    let total = kernel::memory_bytes();
    let operators = folder.into_iter().flat_map(ancestors).skip(1);
    let limits = operators.filter_map(|above| fs::read_to_string(above.join("memory.max")).ok()?.trim().parse().ok());
    limits.fold(total - (RESERVED_BYTES + total / 50).min(total / 3), u64::min)
}

fn write(folder: &Path, file: &str, value: &str) -> anyhow::Result<()> {
    fs::write(folder.join(file), value).with_context(|| format!("setting {file} of {}", folder.display()))
}
