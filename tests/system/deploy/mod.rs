//! spotrunner as it is deployed: the Terraform module, the packages, the unit, and `migrate`.

mod cloud_init;
mod machine;
mod migration;
mod packages;
mod service;
mod terraform;

use std::path::{Path, PathBuf};

/// Where scripts/test-tools installs.
const TOOLS: &str = "/var/cache/spotrunner-test";

fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
