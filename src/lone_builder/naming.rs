//! Finds the pool that `--pool` names.

use anyhow::Context;
use spotrunner_config::{Runner, Settings};

/// By its id, or by its runner's name.
pub fn pool_named<'a>(settings: &'a Settings, name: &str) -> anyhow::Result<&'a Runner> {
    let pools = || settings.runners.iter().filter(|runner| runner.pool.is_some());
    let found =
        pools().find(|runner| runner.id.as_str() == name).or_else(|| pools().find(|runner| runner.name == name));
    found.with_context(|| {
        let ids: Vec<_> = pools().map(|runner| runner.id.as_str()).collect();
        format!("there is no pool {name:?}. The config has {}", ids.join(", "))
    })
}
