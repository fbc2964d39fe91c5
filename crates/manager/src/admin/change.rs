//! Carries out what an operator asks for, or says why not.

use std::time::Duration;

use spotrunner_pool::{BuilderName, RunnerId, State};
use spotrunner_status::Override;
use spotrunner_store::{BuilderEnd, BuilderRecord, EndKind};
use tracing::info;

use crate::{
    Services,
    builders::{Builders, TrackedBuilder},
    overrides::Overrides,
    runners::Runners,
};

#[derive(Clone, Debug)]
pub enum Scope {
    Manager,
    Pool(RunnerId),
    Builder(BuilderName),
}

#[derive(Clone, Debug)]
pub enum Change {
    Drain(Scope),
    Resume(Scope),
    Scale { pool: RunnerId, idle_count: u32, lasts: Option<Duration> },
    ClearScale { pool: RunnerId },
    DeleteBuilder { name: BuilderName, force: bool },
}

#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error("there is no pool `{id}`; this manager has {known}")]
    NoSuchPool { id: String, known: String },
    #[error("there is no builder `{0}`; it may have been deleted already")]
    NoSuchBuilder(String),
    #[error("`{0}` runs jobs on the manager's own host, so it has no builders to scale")]
    NothingToScale(String),
    #[error("`{0}` has left the config, and only finishes its jobs. Scale a pool that the config has")]
    Removed(String),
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

/// What a change may touch.
pub struct Steering<'a> {
    pub services: &'a Services,
    pub runners: &'a mut Runners,
    pub builders: &'a mut Builders,
    pub overrides: &'a mut Overrides,
}

impl Steering<'_> {
    pub async fn apply(mut self, change: Change, by: &str) -> Result<(), AdminError> {
        let (now, mut next) = (self.services.now(), self.overrides.clone());
        match &change {
            Change::Drain(Scope::Manager) => _ = next.drained_since.get_or_insert(now),
            Change::Resume(Scope::Manager) => next.drained_since = None,
            Change::Drain(Scope::Pool(id)) => _ = next.drained_pools.entry(self.known_pool(id)?).or_insert(now),
            Change::Resume(Scope::Pool(id)) => _ = next.drained_pools.remove(&self.known_pool(id)?),
            Change::Drain(Scope::Builder(name)) => {
                _ = next.drained_builders.insert(self.known_builder(name)?.record.name.clone());
            }
            Change::Resume(Scope::Builder(name)) if self.known_builder(name)?.state().deletion().is_some() => {
                return Err(AdminError::TooLate(name.to_string()));
            }
            Change::Resume(Scope::Builder(name)) => _ = next.drained_builders.remove(name),
            Change::Scale { pool, .. }
                if self.runners.get(&self.known_pool(pool)?).is_some_and(|it| it.config.pool.is_none()) =>
            {
                return Err(AdminError::NothingToScale(pool.to_string()));
            }
            Change::Scale { pool, .. } if self.runners.get(pool).is_some_and(|it| it.is_retired) => {
                return Err(AdminError::Removed(pool.to_string()));
            }
            &Change::Scale { ref pool, idle_count, lasts } => {
                let same = next.scales.get(pool).filter(|earlier| earlier.idle_count == idle_count);
                let (since, expires_at) = (same.map_or(Some(now), |it| it.since), lasts.map(|lasts| now + lasts));
                next.scales.insert(pool.clone(), Override { idle_count, expires_at, since });
            }
            Change::ClearScale { pool } => _ = next.scales.remove(&self.known_pool(pool)?),
            Change::DeleteBuilder { name, force } => return self.delete_on_request(name, *force, by).await,
        }
        if next != *self.overrides {
            next.save(self.services).await.ok_or(AdminError::Unstored)?;
            *self.overrides = next;
            self.announce(&change, by);
        }
        Ok(())
    }

    fn announce(&self, change: &Change, by: &str) {
        let subject = |scope: &'_ Scope| match scope {
            Scope::Manager => (None, None),
            Scope::Pool(id) => (Some(id.clone()), None),
            Scope::Builder(name) => (self.builders.get(name).map(|it| it.record.pool.clone()), Some(name.clone())),
        };
        match change {
            Change::Drain(scope) => {
                let (pool, builder) = subject(scope);
                info!(pool = pool.as_deref(), builder = builder.as_deref(), by, "Drain started");
            }
            Change::Resume(scope) => {
                let (pool, builder) = subject(scope);
                info!(pool = pool.as_deref(), builder = builder.as_deref(), by, "Drain ended");
            }
            Change::Scale { pool, idle_count, lasts } => {
                info!(
                    pool = pool.as_str(),
                    idle_count,
                    seconds = lasts.map(|lasts| lasts.as_secs()),
                    by,
                    "Idle count overridden"
                );
            }
            Change::ClearScale { pool } => {
                info!(pool = pool.as_str(), by, "The override of the idle count was cleared")
            }
            Change::DeleteBuilder { .. } => {}
        }
    }

    async fn delete_on_request(&mut self, name: &BuilderName, force: bool, by: &str) -> Result<(), AdminError> {
        let builder = self.known_builder(name)?;
        if builder.state().deletion().is_some() {
            return Ok(());
        }
        if builder.planned_state() == State::Busy && !force {
            return Err(AdminError::Busy(name.to_string()));
        }
        let end = BuilderEnd::new(EndKind::Retired, "was deleted by an operator", self.services.now());
        let record = BuilderRecord { end: Some(end.clone()), ..builder.record.clone() };
        let pool = record.pool.clone();
        self.builders.store_at_once(record).await.ok_or(AdminError::Unstored)?;
        info!(
            builder = name.as_str(),
            pool = pool.as_str(),
            by,
            reason = "an operator asked for it",
            "Removing machine"
        );
        self.builders.end(name, end, self.runners);
        Ok(())
    }

    fn known_pool(&self, id: &RunnerId) -> Result<RunnerId, AdminError> {
        let missing = || AdminError::no_such_pool(id, self.runners.ids().map(RunnerId::as_str));
        self.runners.get(id).map(|_| id.clone()).ok_or_else(missing)
    }

    fn known_builder(&self, name: &BuilderName) -> Result<&TrackedBuilder, AdminError> {
        self.builders.get(name).ok_or_else(|| AdminError::NoSuchBuilder(name.to_string()))
    }
}

impl AdminError {
    pub fn no_such_pool<'a>(id: &str, known: impl Iterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.take(20).map(|id| format!("`{id}`")).collect();
        Self::NoSuchPool { id: id.into(), known: known.join(", ") }
    }
}
