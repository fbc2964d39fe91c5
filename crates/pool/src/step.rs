//! The planner's decisions, each with its reason. Builders and jobs are named by their index in its input.

use std::{fmt, time::Duration};

use crate::{Hold, Placement};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// How many more jobs may be taken from GitLab.
    pub room: u32,
    /// The idle builders that the schedule asks for. A target of slots is met first by the busy builders' free ones.
    pub idle_target: u32,
    /// Why no further VM can be counted on.
    pub hold: Option<Hold>,
    /// Jobs that can have no VM, and none of the free slots. They wait for a shared builder to empty.
    pub crowded_out: Vec<usize>,
    /// The sizes that jobs wait for in vain, with the cause.
    pub shortages: Vec<(usize, Hold)>,
    /// Shared builders that get no more jobs, so that they can be replaced.
    pub closed: Vec<(usize, Outdated)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Assign { job: usize, builder: usize },
    Create { placement: Placement, life: Duration, why: Shortfall },
    Delete { builder: usize, why: Retirement },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortfall {
    JobWaiting,
    BelowIdleTarget { target: IdleTarget },
    BelowFloor { floor: u32 },
    Replaces { builder: usize, why: Outdated },
    Probe,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleTarget {
    Builders(u32),
    Slots(u32),
}

/// Why a builder that still works is to be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outdated {
    Shape,
    Image,
    Age,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Retirement {
    Unfit(String),
    MaxBuilds(u32),
    MaxUseCount(u32),
    NearItsEnd,
    Replaced(Outdated),
    /// Only `default` builders are replaced ahead of need.
    Outdated(Outdated),
    SizeIsGone,
    MakesWayForReplacement(Outdated),
    SpotIsBack,
    MakesWayForSpot,
    OverLimit,
    MakesWayForJob,
    Surplus {
        target: IdleTarget,
        idle_time: Duration,
    },
    Unused(Duration),
    Emptying,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::JobWaiting => write!(formatter, "a job is waiting"),
            Self::BelowIdleTarget { target } => write!(formatter, "the pool keeps {target}"),
            Self::BelowFloor { floor } => write!(formatter, "the pool keeps min_builders = {floor}"),
            Self::Replaces { why, .. } => write!(formatter, "to replace a builder that {why}"),
            Self::Probe => write!(formatter, "to see whether VMs are available again"),
        }
    }
}

impl fmt::Display for IdleTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builders(count) => write!(formatter, "{count} idle"),
            Self::Slots(1) => write!(formatter, "1 free slot"),
            Self::Slots(count) => write!(formatter, "{count} free slots"),
        }
    }
}

/// Completes the sentence "The builder …".
impl fmt::Display for Outdated {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Shape => "was made with earlier settings",
            Self::Image => "has an earlier image",
            Self::Age => "is nearing max_age",
        })
    }
}

impl fmt::Display for Retirement {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unfit(cause) => formatter.write_str(cause),
            Self::MaxBuilds(builds) => write!(formatter, "it has reached MaxBuilds = {builds}"),
            Self::MaxUseCount(uses) => write!(formatter, "it has reached max_use_count = {uses}"),
            Self::NearItsEnd => write!(formatter, "it is near max_age"),
            Self::Replaced(why) => write!(formatter, "it {why}, and its replacement is ready"),
            Self::Outdated(why) => write!(formatter, "it {why}"),
            Self::SizeIsGone => write!(formatter, "its size has left the config"),
            Self::MakesWayForReplacement(why) => {
                write!(formatter, "it {why}, and there is no room to replace it first")
            }
            Self::SpotIsBack => write!(formatter, "it is a standard VM, and Spot is available again"),
            Self::MakesWayForSpot => write!(formatter, "it is a standard VM at limit, and Spot is due for another try"),
            Self::OverLimit => write!(formatter, "the pool is over its limit"),
            Self::MakesWayForJob => write!(formatter, "it may not serve a waiting job, and the pool is full"),
            Self::Surplus { target, idle_time } => {
                write!(formatter, "it has idled for {} s, and the pool keeps {target}", idle_time.as_secs())
            }
            Self::Unused(idle_time) => {
                write!(formatter, "it has idled for {} s, and the pool keeps only `default` idle", idle_time.as_secs())
            }
            Self::Emptying => write!(formatter, "the pool is being emptied"),
        }
    }
}
