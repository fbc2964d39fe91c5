//! What a pool's VMs look like, apart from zone and machine type.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub project: String,
    /// Always of the form `projects/P/global/images/NAME` or `projects/P/global/images/family/NAME`.
    pub image: String,
    pub disk_size_gb: u32,
    /// `None` leaves the choice to Compute Engine, which picks one that the series accepts.
    pub disk_type: Option<String>,
    pub min_cpu_platform: Option<String>,
    /// A name or a path.
    pub network: String,
    pub subnetwork: Option<String>,
    pub external_address: bool,
    pub connect_to_internal_address: bool,
    /// `docker-machine` is among them, since existing firewall rules name it.
    pub tags: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub metadata: BTreeMap<String, String>,
    /// An e-mail address or `default`.
    pub service_account: Option<String>,
    pub scopes: Vec<String>,
    /// Never `root`, whose login Google's images refuse.
    pub username: String,
}

/// Most series run on one kind of processor, and E2 refuses to be told which.
pub fn accepts_platform(machine_type: &str, platform: &str) -> bool {
    let offered: &[&str] = match machine_type.split('-').next() {
        Some("n1" | "custom") => &["Sandy Bridge", "Ivy Bridge", "Haswell", "Broadwell", "Skylake"],
        Some("n2") => &["Cascade Lake", "Ice Lake"],
        Some("n2d") => &["Rome", "Milan"],
        Some("c2") => &["Cascade Lake"],
        Some("m1") => &["Broadwell", "Skylake"],
        Some("c4") => &["Emerald Rapids", "Granite Rapids"],
        _ => &[],
    };
    offered.iter().any(|name| platform.to_lowercase().ends_with(&name.to_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::accepts_platform;

    #[test]
    fn a_minimum_platform_goes_only_to_a_series_that_offers_it() {
        assert!(accepts_platform("n2-standard-2", "Intel Cascade Lake"));
        assert!(accepts_platform("n2d-highcpu-8", "AMD Milan"));
        for other in ["e2-standard-2", "n2d-standard-2", "n1-standard-2", "t2a-standard-1"] {
            assert!(!accepts_platform(other, "Intel Cascade Lake"), "{other}");
        }
    }
}
