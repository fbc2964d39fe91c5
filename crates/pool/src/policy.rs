//! What the operator asked of one pool.

use std::{fmt, time::Duration};

use chrono::TimeDelta;
use serde::{Deserialize, Serialize};
use spotrunner_sizing::Sizes;

use crate::{Maintenance, Schedule, WIND_DOWN};

/// GitLab's default job timeout. A builder with less life than this is of use to few jobs.
const USUAL_TIMEOUT: TimeDelta = TimeDelta::hours(1);

#[derive(Clone, Debug)]
pub struct Policy {
    pub schedule: Schedule,
    /// The schedule's counts are of free slots, as in a `docker-autoscaler` file, not of builders without a job.
    pub idle_counts_slots: bool,
    /// `jobs_per_builder`: from 1 to [`Policy::MOST_SLOTS`].
    pub slots: u32,
    /// Of VMs.
    pub limit: Option<u32>,
    /// Builders to keep, busy or idle, whatever the schedule says. At most `limit`.
    pub min_builders: u32,
    pub max_builds: Option<u32>,
    pub max_growth_rate: Option<u32>,
    /// In order of preference, those of `default` first; never empty.
    pub placements: Vec<Placement>,
    pub sizes: Sizes,
    /// Standard VMs allowed in a Spot pool while Spot is unavailable.
    pub on_demand_limit: u32,
    /// At least [`Policy::SHORTEST_MAX_AGE`].
    pub max_age: Duration,
    /// When builders may be replaced for their image or age. `None` is at any time.
    pub maintenance: Option<Maintenance>,
    pub reuse: Reuse,
    /// Jobs can take over their builder: privileged containers, or Docker's socket mounted.
    pub privileged: bool,
}

impl Policy {
    pub const SHORTEST_MAX_AGE: Duration = Duration::from_secs(3600);
    pub const DEFAULT_MAX_AGE: Duration = Duration::from_secs(24 * 3600);
    pub const MOST_SLOTS: u32 = 64;
    pub const MOST_REPLACED_AT_ONCE: u32 = 5;

    /// The pool's ceiling. Without a `limit`, it leaves out builders that are unreachable, or being deleted or replaced.
    pub fn most_vms(&self, concurrent: u32) -> u32 {
        let spares = self.spares_for(self.schedule.largest_idle_count());
        self.limit.unwrap_or_else(|| concurrent.saturating_add(spares).max(self.min_builders))
    }

    /// Its place in `sizes`. `None` if the size has left the config.
    pub fn size_of(&self, placement: &Placement) -> Option<usize> {
        placement.variant.size.as_ref().map_or(Some(0), |name| self.sizes.find(name))
    }

    /// How many jobs a new builder can hold at once.
    pub fn new_slots(&self) -> u32 {
        self.slots.min(self.max_builds.unwrap_or(u32::MAX)).max(1)
    }

    /// How many new builders make up one of the schedule's counts.
    pub fn spares_for(&self, idle_count: u32) -> u32 {
        if self.idle_counts_slots { idle_count.div_ceil(self.new_slots()) } else { idle_count }
    }

    /// With less life than this left, a builder goes whether or not another is ready.
    pub(crate) fn useful_life(&self) -> TimeDelta {
        (USUAL_TIMEOUT + WIND_DOWN).min(TimeDelta::seconds(self.max_age.as_secs() as i64 / 4))
    }

    /// How long before its end a builder's replacement begins.
    pub fn renewal_lead(&self) -> TimeDelta {
        self.useful_life() * 2
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Placement {
    pub zone: String,
    pub machine_type: String,
    pub spot: bool,
    #[serde(flatten)]
    pub variant: Variant,
}

/// Where a size or one `google-flex-selection` differs from the rest of its pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Variant {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_iops: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_throughput: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subnetwork: Option<String>,
    /// `None` is `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<String>,
}

impl Placement {
    pub fn is_default(&self) -> bool {
        self.variant.size.is_none()
    }

    pub fn size(&self) -> &str {
        self.variant.size.as_deref().unwrap_or(spotrunner_sizing::DEFAULT)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.spot { "Spot" } else { "standard" };
        write!(formatter, "{kind} {} in {}", self.machine_type, self.zone)?;
        self.variant.disk_type.iter().try_for_each(|disk| write!(formatter, " on {disk}"))
    }
}

/// Which jobs may follow each other on one builder, or run there side by side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reuse {
    Any,
    /// A protected ref's job never follows a privileged job of an unprotected ref, nor runs beside one.
    #[default]
    Protect,
    /// As `Protect`, and only within one project.
    SameProject,
}
