use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// For one VM-hour, by machine type in lower case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prices {
    pub currency: String,
    pub spot: BTreeMap<String, f64>,
    pub standard: BTreeMap<String, f64>,
}

impl Default for Prices {
    fn default() -> Self {
        Self { currency: "USD".into(), spot: BTreeMap::new(), standard: BTreeMap::new() }
    }
}

impl Prices {
    pub fn hourly(&self, machine_type: &str, spot: bool) -> Option<f64> {
        if spot { &self.spot } else { &self.standard }.get(machine_type).copied()
    }

    pub fn is_empty(&self) -> bool {
        self.spot.is_empty() && self.standard.is_empty()
    }
}
