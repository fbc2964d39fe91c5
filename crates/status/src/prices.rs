use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// For one VM-hour, by machine type in lower case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prices {
    pub currency: String,
    pub spot: BTreeMap<String, f64>,
    pub standard: BTreeMap<String, f64>,
    /// These win over those above.
    pub regions: BTreeMap<String, RegionPrices>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RegionPrices {
    pub spot: BTreeMap<String, f64>,
    pub standard: BTreeMap<String, f64>,
}

impl Default for Prices {
    fn default() -> Self {
        Self { currency: "USD".into(), spot: BTreeMap::new(), standard: BTreeMap::new(), regions: BTreeMap::new() }
    }
}

impl Prices {
    /// Where the region is not known: the general price, or else the mean of the regions' own.
    pub fn hourly(&self, machine_type: &str, spot: bool) -> Option<f64> {
        self.general(machine_type, spot).or_else(|| {
            let own = Vec::from_iter(self.regions.values().filter_map(|region| region.hourly(machine_type, spot)));
            (!own.is_empty()).then(|| own.iter().sum::<f64>() / own.len() as f64)
        })
    }

    /// An empty `region` is not known.
    pub fn hourly_in(&self, region: &str, machine_type: &str, spot: bool) -> Option<f64> {
        if region.is_empty() {
            return self.hourly(machine_type, spot);
        }
        self.regions.get(region).and_then(|own| own.hourly(machine_type, spot)).or(self.general(machine_type, spot))
    }

    pub fn is_empty(&self) -> bool {
        let mut regions = self.regions.values();
        self.spot.is_empty()
            && self.standard.is_empty()
            && regions.all(|it| it.spot.is_empty() && it.standard.is_empty())
    }

    fn general(&self, machine_type: &str, spot: bool) -> Option<f64> {
        if spot { &self.spot } else { &self.standard }.get(machine_type).copied()
    }
}

impl RegionPrices {
    fn hourly(&self, machine_type: &str, spot: bool) -> Option<f64> {
        if spot { &self.spot } else { &self.standard }.get(machine_type).copied()
    }
}
