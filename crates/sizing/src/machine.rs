//! The vCPUs and memory of Compute Engine's machine types, read from their names.

use serde::{Deserialize, Serialize};

/// For the kernel, Docker and the agent.
pub const RESERVED_MIB: u32 = 768;
/// In the general-purpose series, a vCPU costs as much as this many GiB.
const GIB_PER_VCPU: f64 = 7.46;
/// By name: the share of a core that can be used without end, and MiB. Their guests see one vCPU or two.
const SHARED_CORE: [(&str, u32, f64, u32); 5] = [
    ("e2-micro", 2, 0.25, 1024),
    ("e2-small", 2, 0.5, 2048),
    ("e2-medium", 2, 1.0, 4096),
    ("f1-micro", 1, 0.2, 614),
    ("g1-small", 1, 0.5, 1740),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// As quota counts them.
    pub vcpus: u32,
    /// Fewer than `vcpus` where those are shared.
    pub cores: f64,
    pub memory_mib: u32,
}

impl Machine {
    /// `None` for a series that is not listed here.
    pub fn of(machine_type: &str) -> Option<Self> {
        if let Some(&(_, vcpus, cores, memory_mib)) = SHARED_CORE.iter().find(|(name, ..)| *name == machine_type) {
            return Some(Self { vcpus, cores, memory_mib });
        }
        let whole = |vcpus: u32, memory_mib| (vcpus > 0).then_some(Self { vcpus, cores: vcpus.into(), memory_mib });
        match machine_type.split('-').collect::<Vec<_>>()[..] {
            ["e2", "custom", shared @ ("micro" | "small" | "medium"), memory] => {
                Some(Self { memory_mib: memory.parse().ok()?, ..Self::of(&format!("e2-{shared}"))? })
            }
            ["custom", vcpus, memory, ..] | [_, "custom", vcpus, memory, ..] => {
                whole(vcpus.parse::<u16>().ok()?.into(), memory.parse().ok()?)
            }
            [series, kind, vcpus, ..] => {
                let vcpus: u16 = vcpus.parse().ok()?;
                whole(vcpus.into(), (f64::from(vcpus) * gib_per_vcpu(series, kind)? * 1024.0) as u32)
            }
            _ => None,
        }
    }

    /// What each of its jobs can count on.
    pub fn share(self, slots: u32) -> Self {
        let memory_mib = self.memory_mib.saturating_sub(RESERVED_MIB) / slots;
        Self { cores: self.cores / f64::from(slots), memory_mib, ..self }
    }

    /// What both have.
    pub fn least(self, other: Self) -> Self {
        let (cores, memory_mib) = (self.cores.min(other.cores), self.memory_mib.min(other.memory_mib));
        Self { vcpus: self.vcpus.min(other.vcpus), cores, memory_mib }
    }

    pub fn covers(self, other: Self) -> bool {
        self.cores >= other.cores && self.memory_mib >= other.memory_mib
    }

    /// Stands in for a price, in vCPUs.
    pub fn weight(self) -> f64 {
        self.cores + f64::from(self.memory_mib) / 1024.0 / GIB_PER_VCPU
    }
}

fn gib_per_vcpu(series: &str, kind: &str) -> Option<f64> {
    let [highcpu, standard, highmem] = match series {
        "n1" => [0.9, 3.75, 6.5],
        "e2" | "n2" | "n2d" => [1.0, 4.0, 8.0],
        "n4" | "n4a" | "n4d" | "c2d" | "c3" | "c3d" | "c4a" => [2.0, 4.0, 8.0],
        "c4" => [2.0, 3.75, 7.5],
        "c4d" => [1.5, 3.5, 7.5],
        "c2" | "t2a" | "t2d" | "g2" | "h3" => return (kind == "standard").then_some(4.0),
        _ => return None,
    };
    [("highcpu", highcpu), ("standard", standard), ("highmem", highmem)]
        .into_iter()
        .find_map(|(name, gib)| (name == kind).then_some(gib))
}
