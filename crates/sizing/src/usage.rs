//! What one attempt at a job used. All figures are whole numbers, so that any builder's can be stored.

use serde::{Deserialize, Serialize};

use crate::Course;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// `None` if some of the job's work could not be seen.
    pub measures: Option<Measures>,
    /// The most by which the disk filled. Neighbours' files count too.
    pub disk_mib: Option<u32>,
    /// Set if the kernel killed one of the job's processes.
    pub out_of_memory: Option<MemoryLimit>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measures {
    /// While its scripts ran.
    pub mean_millicores: u32,
    /// In its busiest second.
    pub busiest_millicores: u32,
    /// At its peak, without page cache.
    pub memory_mib: u32,
    pub course: Course,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryLimit {
    /// The whole VM's, or the job's share of it.
    Machine,
    /// `memory` or `service_memory`, which no size changes.
    #[serde(other)]
    Container,
}

impl Usage {
    /// A machine with more memory would have helped.
    pub fn has_outgrown_machine(&self) -> bool {
        self.out_of_memory == Some(MemoryLimit::Machine)
    }
}

impl Measures {
    /// For a job of which only the mean is known.
    pub fn steady(millis: u64, millicores: u32, memory_mib: u32) -> Self {
        let course = Course::steady(millis, f64::from(millicores) / 1000.0);
        Self { mean_millicores: millicores, busiest_millicores: millicores, memory_mib, course }
    }

    pub fn mean_cores(&self) -> f64 {
        f64::from(self.mean_millicores) / 1000.0
    }

    pub fn busiest_cores(&self) -> f64 {
        f64::from(self.busiest_millicores) / 1000.0
    }
}
