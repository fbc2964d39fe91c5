//! What an operator has asked for beyond the config: drains and idle counts. They outlast a restart.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use spotrunner_pool::{BuilderName, RunnerId};
use spotrunner_status::Override;
use spotrunner_store::{StoreError, Table};
use tracing::info;

use crate::{Services, runners::RunnerState};

const KEY: &str = "overrides";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    pub drained_since: Option<DateTime<Utc>>,
    /// Those of a pool that has left the config are kept, should it come back.
    pub drained_pools: BTreeMap<RunnerId, DateTime<Utc>>,
    pub drained_builders: BTreeSet<BuilderName>,
    pub scales: BTreeMap<RunnerId, Override>,
}

impl Overrides {
    /// When the pool's own drain, or the manager's, began.
    pub fn drain_of(&self, pool: &RunnerId) -> Option<DateTime<Utc>> {
        self.drained_pools.get(pool).copied().or(self.drained_since)
    }

    /// Whether the runner is drained or has left the config, and so takes no job and keeps no spare.
    pub fn is_emptying(&self, runner: &RunnerState) -> bool {
        runner.is_retired || self.drain_of(&runner.config.id).is_some()
    }

    pub fn recall(services: &Services) -> Result<Self, StoreError> {
        match services.store.get(Table::Facts, KEY) {
            Err(StoreError::Record(_)) => {
                let message = "The record of drains and overrides is damaged, so none is in force";
                services.report_damage("state.db", message, "Check the disk, and repeat any drain or override");
                services.written(services.store.remove(Table::Facts, KEY));
                Ok(Self::default())
            }
            stored => Ok(stored?.unwrap_or_default()),
        }
    }

    /// An earlier release did not note when an override began.
    pub async fn date_undated(&mut self, services: &Services) {
        if self.scales.values().any(|scale| scale.since.is_none()) {
            self.scales.values_mut().for_each(|scale| _ = scale.since.get_or_insert(services.now()));
            self.save(services).await;
        }
    }

    pub async fn save(&self, services: &Services) -> Option<()> {
        let copy = self.clone();
        services.written(services.writer.in_database(move |store| store.put(Table::Facts, KEY, &copy)).await)
    }

    /// The stored copy catches up with the next change; until then a restart drops these again.
    pub fn expire(&mut self, now: DateTime<Utc>, has_builder: impl Fn(&BuilderName) -> bool) {
        self.drained_builders.retain(|name| has_builder(name));
        for (pool, _) in self.scales.extract_if(.., |_, scale| scale.expires_at.is_some_and(|end| end <= now)) {
            info!(pool = pool.as_str(), "The override of the idle count has expired");
        }
    }
}
