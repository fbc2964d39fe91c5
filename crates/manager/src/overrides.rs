//! What an operator has asked for beyond the config: drains and idle counts. They outlast a restart.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use spotrunner_pool::State;
use spotrunner_status::Override;
use spotrunner_store::{BuilderRecord, Loss, LossKind, StoreError, Table};
use tracing::info;

use crate::{Manager, builders::Builder, event::BuilderNews};

const KEY: &str = "overrides";

#[derive(Clone, Debug)]
pub enum Scope {
    Manager,
    Pool(String),
    Builder(String),
}

#[derive(Clone, Debug)]
pub enum Change {
    Drain(Scope),
    Resume(Scope),
    Scale { pool: String, idle_count: u32, lasts: Option<Duration> },
    ClearScale { pool: String },
    DeleteBuilder { name: String, force: bool },
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("there is no pool `{id}`; this manager has {known}")]
    NoSuchPool { id: String, known: String },
    #[error("there is no builder `{0}`; it may have been deleted already")]
    NoSuchBuilder(String),
    #[error("`{0}` runs jobs on the manager's own host, so it has no builders to scale")]
    NothingToScale(String),
    #[error(
        "`{0}` is running a job. Drain it to let the job finish, or force the delete, which takes the job's builder away"
    )]
    Busy(String),
    #[error("`{0}` is being deleted already, which cannot be undone")]
    TooLate(String),
    #[error("nothing was changed, since the state folder cannot be written. Free some space on its disk")]
    Unstored,
    #[error("the manager's loop did not answer in time, so a change may or may not have been made. Try again")]
    Unanswered,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    pub drained_since: Option<DateTime<Utc>>,
    /// Those of a pool that has left the config are kept, should it come back.
    drained_pools: BTreeMap<String, DateTime<Utc>>,
    pub drained_builders: BTreeSet<String>,
    pub scales: BTreeMap<String, Override>,
}

impl Overrides {
    /// When the pool's own drain, or the manager's, began.
    pub fn drain_of(&self, pool: &str) -> Option<DateTime<Utc>> {
        self.drained_pools.get(pool).copied().or(self.drained_since)
    }
}

impl Manager {
    pub(crate) fn recall_overrides(&mut self) -> Result<(), StoreError> {
        self.overrides = match self.services.store.get(Table::Facts, KEY) {
            Err(StoreError::Record(_)) => {
                let message = "The record of drains and overrides is damaged, so none is in force";
                self.services.report_damage("state.db", message, "Check the disk, and repeat any drain or override");
                self.services.written(self.services.store.remove(Table::Facts, KEY));
                Overrides::default()
            }
            stored => stored?.unwrap_or_default(),
        };
        for id in self.lanes.keys().filter(|id| self.overrides.drain_of(id).is_some()) {
            info!(pool = id, "Still drained, until `spotrunner resume`");
        }
        Ok(())
    }

    /// The stored copy catches up with the next change; until then a restart drops these again.
    pub(crate) fn expire_overrides(&mut self) {
        let now = self.services.now();
        self.overrides.drained_builders.retain(|name| self.builders.contains_key(name));
        for (pool, _) in self.overrides.scales.extract_if(.., |_, scale| scale.expires_at.is_some_and(|end| end <= now))
        {
            info!(pool, "The override of the idle count has expired");
        }
    }

    pub(crate) fn change(&mut self, change: Change, by: &str) -> Result<(), Refusal> {
        let (now, mut next) = (self.services.now(), self.overrides.clone());
        match &change {
            Change::Drain(Scope::Manager) => _ = next.drained_since.get_or_insert(now),
            Change::Resume(Scope::Manager) => next.drained_since = None,
            Change::Drain(Scope::Pool(id)) => _ = next.drained_pools.entry(self.known_pool(id)?).or_insert(now),
            Change::Resume(Scope::Pool(id)) => _ = next.drained_pools.remove(&self.known_pool(id)?),
            Change::Drain(Scope::Builder(name)) => {
                _ = next.drained_builders.insert(self.known_builder(name)?.record.name.clone());
            }
            Change::Resume(Scope::Builder(name)) if self.known_builder(name)?.fate.loss().is_some() => {
                return Err(Refusal::TooLate(name.clone()));
            }
            Change::Resume(Scope::Builder(name)) => _ = next.drained_builders.remove(name),
            Change::Scale { pool, .. } if self.lanes[&self.known_pool(pool)?].runner.pool.is_none() => {
                return Err(Refusal::NothingToScale(pool.clone()));
            }
            &Change::Scale { ref pool, idle_count, lasts } => {
                next.scales.insert(pool.clone(), Override { idle_count, expires_at: lasts.map(|lasts| now + lasts) });
            }
            Change::ClearScale { pool } => _ = next.scales.remove(&self.known_pool(pool)?),
            Change::DeleteBuilder { name, force } => return self.delete_on_request(name, *force, by),
        }
        if next != self.overrides {
            self.services.written(self.services.store.put(Table::Facts, KEY, &next)).ok_or(Refusal::Unstored)?;
            self.overrides = next;
            self.announce(&change, by);
        }
        Ok(())
    }

    fn announce(&self, change: &Change, by: &str) {
        let subject = |scope: &'_ Scope| match scope {
            Scope::Manager => (None, None),
            Scope::Pool(id) => (Some(id.clone()), None),
            Scope::Builder(name) => (Some(self.builders[name].record.pool.clone()), Some(name.clone())),
        };
        match change {
            Change::Drain(scope) => {
                let (pool, builder) = subject(scope);
                info!(pool, builder, by, "Drain started");
            }
            Change::Resume(scope) => {
                let (pool, builder) = subject(scope);
                info!(pool, builder, by, "Drain ended");
            }
            Change::Scale { pool, idle_count, lasts } => {
                info!(pool, idle_count, seconds = lasts.map(|lasts| lasts.as_secs()), by, "Idle count overridden");
            }
            Change::ClearScale { pool } => info!(pool, by, "The override of the idle count was cleared"),
            Change::DeleteBuilder { .. } => {}
        }
    }

    fn delete_on_request(&mut self, name: &str, force: bool, by: &str) -> Result<(), Refusal> {
        let builder = self.known_builder(name)?;
        if builder.fate.loss().is_some() {
            return Ok(());
        }
        if builder.state() == State::Busy && !force {
            return Err(Refusal::Busy(name.into()));
        }
        let loss =
            Loss { kind: LossKind::Retired, cause: "was deleted by an operator".into(), at: self.services.now() };
        let record = BuilderRecord { loss: Some(loss.clone()), ..builder.record.clone() };
        self.services.written(self.services.store.put_builder(&record, loss.at)).ok_or(Refusal::Unstored)?;
        info!(builder = name, pool = record.pool, by, reason = "an operator asked for it", "Removing machine");
        self.builder_news(name, BuilderNews::Lost(loss));
        Ok(())
    }

    fn known_pool(&self, id: &str) -> Result<String, Refusal> {
        let missing = || Refusal::no_such_pool(id, self.lanes.keys());
        self.lanes.contains_key(id).then(|| id.into()).ok_or_else(missing)
    }

    fn known_builder(&self, name: &str) -> Result<&Builder, Refusal> {
        self.builders.get(name).ok_or_else(|| Refusal::NoSuchBuilder(name.into()))
    }
}

impl Refusal {
    pub fn no_such_pool<'a>(id: &str, known: impl Iterator<Item = &'a String>) -> Self {
        let known: Vec<_> = known.take(20).map(|id| format!("`{id}`")).collect();
        Self::NoSuchPool { id: id.into(), known: known.join(", ") }
    }
}
