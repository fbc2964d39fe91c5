//! The settings for history and cost.

use std::collections::BTreeMap;

use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

use crate::Prices;

/// How history is kept, and how it is turned into money.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Accounting {
    /// Where a day begins and ends.
    #[serde(with = "zone_name")]
    pub zone: Tz,
    pub prices: Prices,
    pub days: u32,
    /// The most that each table keeps.
    pub rows: u32,
    /// By id.
    pub pools: BTreeMap<String, PoolSizes>,
}

/// What the config says of the machines that a pool's jobs may have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolSizes {
    /// By size, with `default`.
    pub machine_types: BTreeMap<String, Vec<String>>,
    pub is_auto: bool,
    pub slots: u32,
    /// What `cpus` and `memory` demand of every size.
    pub least_cores: f64,
    pub least_memory_mib: u32,
}

impl Default for Accounting {
    fn default() -> Self {
        Self { zone: Tz::UTC, prices: Prices::default(), days: 90, rows: 1_000_000, pools: BTreeMap::new() }
    }
}

mod zone_name {
    use chrono_tz::Tz;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(zone: &Tz, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(zone.name())
    }

    /// A later release may know more zones.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tz, D::Error> {
        Ok(String::deserialize(deserializer)?.parse().unwrap_or(Tz::UTC))
    }
}
