//! One builder, as the loop sees it.

use std::sync::{Arc, atomic::Ordering};

use chrono::{DateTime, Utc};
use spotrunner_config::Runner;
use spotrunner_link::Link;
use spotrunner_pool::{self as pool, Outdated, Replacement, Slots, State};
use spotrunner_protocol::RunId;
use spotrunner_store::{BuilderRecord, Claim, JobKey, Occupant};
use tracing::error;

use super::state::{Life, Lifecycle, Occupancy, Transition};
use crate::{
    builder_handle::{BuilderHandle, Release},
    event::Lease,
    runners::RunnerState,
};

pub struct TrackedBuilder {
    pub record: BuilderRecord,
    pub(super) handle: Arc<BuilderHandle>,
    pub(super) link: Option<Arc<dyn Link>>,
    pub(super) was_told_to_pull: Vec<String>,
    /// Its preemption has been counted already.
    pub(super) has_notice: bool,
    life: Life,
    /// The occupants that have left, and are being cleaned up after.
    leaving: Vec<Claim>,
}

impl TrackedBuilder {
    pub(super) fn new(record: BuilderRecord, handle: Arc<BuilderHandle>, link: Option<Arc<dyn Link>>) -> Self {
        let (life, was_told_to_pull, leaving) = (Life::of(&record), Vec::new(), Vec::new());
        Self { record, handle, link, was_told_to_pull, has_notice: false, life, leaving }
    }

    pub fn state(&self) -> Lifecycle {
        let occupancy = match self.record.occupants.len() {
            0 => Occupancy::Free,
            occupants if occupants == self.leaving.len() => Occupancy::CleaningUp,
            _ => Occupancy::Running,
        };
        Lifecycle { life: self.life, occupancy }
    }

    /// The occupants that have not left. A builder that is being deleted has none.
    pub fn running(&self) -> impl Iterator<Item = &Occupant> {
        self.record.occupants.iter().filter(|it| self.record.end.is_none() && !self.leaving.contains(&it.claim))
    }

    /// The ids of the failed jobs that it keeps, each with the end of that.
    pub fn holds(&self) -> impl Iterator<Item = (u64, DateTime<Utc>)> {
        self.running().filter_map(|occupant| occupant.job_id.zip(occupant.held_until))
    }

    pub fn planned_state(&self) -> State {
        self.state().for_planner(self.record.idle_since)
    }

    pub(super) fn apply(&mut self, transition: Transition) {
        match self.state().after(transition) {
            Some(state) => self.life = state.life,
            None if cfg!(test) => panic!("{transition:?} is not legal in {:?}", self.life),
            None => {
                error!(builder = self.record.name.as_str(), ?transition, state = ?self.life, "spotrunner met a bug")
            }
        }
    }

    pub fn for_planner(&self, runner: &RunnerState, successor: Option<State>) -> pool::Builder<'_> {
        let record = &self.record;
        pool::Builder {
            placement: &record.placement,
            state: self.planned_state(),
            slots: self.slots(),
            created_at: record.created_at,
            ends_at: record.created_at + record.life,
            uses: record.uses,
            last_project: record.last_project,
            tainted: record.tainted,
            unfit: record.unfit.as_deref(),
            outdated: match self.handle.must_yield_disk.load(Ordering::Relaxed) {
                true => Some(Outdated::Shape),
                false => runner.outdated(record),
            },
            replacement: successor.and_then(Replacement::by),
        }
    }

    fn slots(&self) -> Slots {
        let (total, occupants) = (self.record.slots, &self.record.occupants);
        let running = (occupants.len() - self.leaving.len()) as u32;
        let (total, settling) = match self.life {
            Life::Adopting => (total, total.saturating_sub(running)),
            Life::Unreachable { .. } => (running, 0),
            _ => (total, self.leaving.len() as u32),
        };
        Slots { total, running, settling, has_protected: occupants.iter().any(|occupant| occupant.protected) }
    }

    pub(super) fn lease(&self, claim: Claim, runner: Option<Arc<Runner>>) -> Option<Lease> {
        let record = &self.record;
        let occupant = record.occupants.iter().find(|occupant| occupant.claim == claim)?;
        Some(Lease {
            name: record.name.clone(),
            project: record.project.clone(),
            placement: record.placement.clone(),
            is_warm: record.uses as usize > record.occupants.len(),
            slot: record.is_shared().then_some(occupant.slot),
            slots: record.slots,
            uses: record.uses,
            neighbours: self.running().filter(|other| other.claim != claim).count(),
            link: self.link.clone()?,
            handle: self.handle.clone(),
            runner,
        })
    }

    pub(super) fn claims_of(&self, job: JobKey) -> impl Iterator<Item = Claim> {
        self.record.occupants.iter().map(|occupant| occupant.claim).filter(move |claim| claim.job == job)
    }

    /// Has the agent clean up after each of the job's attempts, unless that is held. `id` is GitLab's.
    pub(super) fn release(&mut self, job: JobKey, id: Option<u64>) {
        for occupant in self.record.occupants.iter_mut().filter(|occupant| occupant.claim.job == job) {
            let claim = occupant.claim;
            occupant.has_finished |= self.handle.ending().is_none();
            if occupant.held_until.is_none() && !self.leaving.contains(&claim) {
                self.leaving.push(claim);
                self.handle.ask_release(Release { claim, run: id.map(|job| RunId { job, attempt: claim.attempt }) });
            }
        }
    }

    pub(super) fn cleaned_up(&mut self, claim: Claim, now: DateTime<Utc>) {
        self.leaving.retain(|other| *other != claim);
        self.record.occupants.retain(|occupant| occupant.claim != claim);
        if self.record.occupants.is_empty() {
            self.record.idle_since = now;
        }
    }
}
