//! Reads the kernel's files of counters.

use std::{fs, path::Path};

pub const CGROUPS: &str = "/sys/fs/cgroup";

pub fn is_v2(mount: &str) -> bool {
    Path::new(mount).join("cgroup.controllers").exists()
}

/// The number on the line that begins with `name`, or 0.
pub fn field(lines: &str, name: &str) -> u64 {
    let number = lines.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next());
    number.and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// Of a v2 cgroup. Page cache does not count, since the kernel takes that back before it kills. Files in a tmpfs do.
pub fn unreclaimable(current: &str, stat: &str) -> u64 {
    let reclaimable = ["active_file", "inactive_file", "slab_reclaimable"].map(|name| field(stat, name));
    current.trim().parse::<u64>().unwrap_or(0).saturating_sub(reclaimable.iter().sum())
}

pub fn memory_bytes() -> u64 {
    field(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), "MemTotal:") << 10
}

/// How many processes the whole machine has killed for memory.
pub fn kills() -> u64 {
    field(&fs::read_to_string("/proc/vmstat").unwrap_or_default(), "oom_kill")
}
