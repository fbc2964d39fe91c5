//! Where the kernel keeps count for a container or a script.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use nix::unistd::Pid;
use spotrunner_sizing::MemoryLimit;
use walkdir::WalkDir;

use crate::kernel::{CGROUPS, field, is_v2, unreclaimable};

/// Rootless Docker's containers lie deepest, at five.
const DEEPEST_CGROUP: usize = 8;
/// `/proc` counts in hundredths of a second on every processor that Compute Engine has.
const TICK: Duration = Duration::from_millis(10);

/// A cgroup counts those below it too, and so the containers of Docker-in-Docker.
pub enum Source {
    CgroupV2(PathBuf),
    CgroupV1 {
        cpu: PathBuf,
        memory: PathBuf,
    },
    /// A v2 cgroup without the memory controller, as on a host that uses v1.
    Members(PathBuf),
    /// With its descendants, but without those that have left for another parent.
    Process(Pid),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub cpu: Duration,
    pub memory_bytes: u64,
    pub out_of_memory: Option<MemoryLimit>,
}

impl Source {
    /// By its id, which every engine and driver puts in the name. `None` once it has exited.
    pub fn of_container(id: &str) -> Option<Self> {
        let find = |root: &Path| {
            let folders = WalkDir::new(root).max_depth(DEEPEST_CGROUP).into_iter();
            let mut folders = folders.filter_entry(|entry| entry.depth() == 0 || entry.file_type().is_dir()).flatten();
            // Podman's monitor has a group beside the container's.
            let is_its_own = |name: &str| name.contains(id) && !name.contains("conmon");
            folders.find(|entry| is_its_own(&entry.file_name().to_string_lossy())).map(|entry| entry.into_path())
        };
        let root = Path::new(CGROUPS);
        Some(match is_v2(CGROUPS) {
            true => Self::CgroupV2(find(root)?),
            false => Self::CgroupV1 { cpu: find(&root.join("cpuacct"))?, memory: find(&root.join("memory"))? },
        })
    }

    pub fn of_cgroup(folder: PathBuf) -> Self {
        if folder.join("memory.current").exists() { Self::CgroupV2(folder) } else { Self::Members(folder) }
    }

    /// `None` while it does not run.
    pub fn read(&self) -> Option<Reading> {
        let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).ok();
        let limit = |is_own| if is_own { MemoryLimit::Container } else { MemoryLimit::Machine };
        Some(match self {
            Self::CgroupV2(folder) => {
                let (current, events) = (read(folder, "memory.current")?, read(folder, "memory.events")?);
                Reading {
                    cpu: Duration::from_micros(field(&read(folder, "cpu.stat")?, "usage_usec")),
                    memory_bytes: unreclaimable(&current, &read(folder, "memory.stat")?),
                    out_of_memory: (field(&events, "oom_kill") > 0).then(|| limit(field(&events, "oom") > 0)),
                }
            }
            Self::CgroupV1 { cpu, memory } => {
                let (stat, control) = (read(memory, "memory.stat")?, read(memory, "memory.oom_control")?);
                let has_met_its_limit = || {
                    let counts = ["memory.failcnt", "memory.memsw.failcnt"].map(|file| read(memory, file));
                    counts.iter().flatten().any(|count| count.trim() != "0")
                };
                Reading {
                    cpu: Duration::from_nanos(read(cpu, "cpuacct.usage")?.trim().parse().ok()?),
                    memory_bytes: field(&stat, "total_rss") + field(&stat, "total_shmem"),
                    out_of_memory: (field(&control, "oom_kill") > 0).then(|| limit(has_met_its_limit())),
                }
            }
            Self::Members(folder) => {
                let status = |process: &str| fs::read_to_string(format!("/proc/{process}/status")).ok();
                Reading {
                    cpu: Duration::from_micros(field(&read(folder, "cpu.stat")?, "usage_usec")),
                    memory_bytes: read(folder, "cgroup.procs")?.lines().filter_map(status).map(memory_of).sum(),
                    out_of_memory: None,
                }
            }
            Self::Process(root) => {
                let (mut sum, mut unread) = (Reading::default(), Vec::new());
                add_process(root.as_raw(), &mut sum, &mut unread)?;
                while let Some(process) = unread.pop() {
                    add_process(process, &mut sum, &mut unread);
                }
                sum
            }
        })
    }
}

fn memory_of(status: String) -> u64 {
    let status = status.replace('\t', " ");
    (field(&status, "RssAnon:") + field(&status, "RssShmem:")) << 10
}

/// A parent is read before its children, so one that ends meanwhile is missed for a moment and never counted twice.
fn add_process(process: i32, sum: &mut Reading, children: &mut Vec<i32>) -> Option<()> {
    let read = |file| fs::read_to_string(format!("/proc/{process}/{file}")).ok();
    let (stat, status) = (read("stat")?, read("status")?);
    // Its own time and that of the children that it has waited for, each as user and as system.
    let ticks = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(4).flat_map(str::parse::<u32>);
    sum.cpu += ticks.map(|count| TICK * count).sum::<Duration>();
    sum.memory_bytes += memory_of(status);
    let threads = fs::read_dir(format!("/proc/{process}/task")).ok()?.flatten();
    for list in threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))) {
        children.extend(list.split_whitespace().flat_map(str::parse::<i32>));
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_without_the_memory_controller_counts_its_members() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("cpu.stat"), "usage_usec 2000000\n").unwrap();
        fs::write(folder.path().join("cgroup.procs"), format!("{}\n0\n", std::process::id())).unwrap();
        let held = std::hint::black_box(vec![1_u8; 30 << 20]);
        let reading = Source::of_cgroup(folder.path().into()).read().unwrap();
        assert!(reading.cpu.as_secs() == 2 && reading.memory_bytes >= held.len() as u64, "{reading:?}");
    }

    #[test]
    fn a_cgroup_of_either_version_gives_its_memory_without_page_cache_and_whose_limit_was_met() {
        let folder = tempfile::tempdir().unwrap();
        let write = |files: &[(&str, &str)]| {
            files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        };
        let v2 = Source::CgroupV2(folder.path().into());
        let v1 = Source::CgroupV1 { cpu: folder.path().into(), memory: folder.path().into() };
        assert_eq!((v1.read(), v2.read()), (None, None));
        write(&[
            (
                "memory.stat",
                "inactive_file 700\nactive_file 100\nrss 1\ntotal_rss 150\ntotal_shmem 50\ntotal_cache 850\n",
            ),
            ("memory.current", "1000\n"),
            ("cpu.stat", "usage_usec 2000000\nuser_usec 1\n"),
            ("cpuacct.usage", "2000000000\n"),
        ]);
        for (own, kills, out_of_memory) in
            [(9, 0, None), (0, 1, Some(MemoryLimit::Machine)), (1, 1, Some(MemoryLimit::Container))]
        {
            write(&[
                ("memory.events", &format!("max 3\noom {own}\noom_kill {kills}\n")),
                ("memory.oom_control", &format!("oom_kill_disable 0\noom_kill {kills}\n")),
                ("memory.failcnt", &format!("{own}\n")),
            ]);
            let expected = Some(Reading { cpu: Duration::from_secs(2), memory_bytes: 200, out_of_memory });
            assert_eq!((v1.read(), v2.read()), (expected, expected));
        }
    }
}
