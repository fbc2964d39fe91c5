//! The loop's picture of the builders, kept true by their tasks' news and mirrored in the store.

use std::sync::Arc;

use spotrunner_config::Runner;
use spotrunner_link::Link;
use spotrunner_pool as pool;
use spotrunner_pool::{Refusal, Removal, Replacement, State};
use spotrunner_protocol::RunId;
use spotrunner_store::{BuilderRecord, JobKey, Loss, LossKind, StoreError, Table};
use tokio::time::Instant;
use tracing::{info, warn};

use crate::{
    Manager,
    builder::{Fate, Keeper},
    event::{BuilderNews, Lease},
    lanes::Lane,
    report::Action,
};

pub struct Builder {
    pub record: BuilderRecord,
    /// The record has changes that the store has yet to take.
    pub is_dirty: bool,
    pub fate: Arc<Fate>,
    link: Option<Arc<dyn Link>>,
    pub contact: Contact,
    pub was_told_to_pull: Vec<String>,
    is_releasing: bool,
    removal: Removal,
    is_halted: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Contact {
    Ordered { stalled: bool },
    Booting,
    Adopting,
    Answering,
    Silent { since: Instant },
}

impl Builder {
    pub fn state(&self) -> State {
        match self.contact {
            _ if self.fate.loss().is_some() => State::Deleting(self.removal),
            _ if self.record.claim.is_some() && !self.is_releasing => State::Busy,
            Contact::Ordered { stalled } => State::Ordered { stalled },
            Contact::Booting => State::Booting,
            Contact::Silent { .. } => State::Unreachable,
            Contact::Answering if !self.is_releasing => State::Idle { since: self.record.idle_since },
            Contact::Answering | Contact::Adopting => State::Settling,
        }
    }

    pub fn for_planner(&self, lane: &Lane, successor: Option<State>) -> pool::Builder<'_> {
        let record = &self.record;
        pool::Builder {
            placement: &record.placement,
            state: self.state(),
            created_at: record.created_at,
            ends_at: record.created_at + record.life,
            uses: record.uses,
            last_project: record.last_project,
            tainted: record.tainted,
            unfit: record.unfit.as_deref(),
            outdated: lane.outdated(record),
            replacement: successor.and_then(Replacement::by),
        }
    }

    pub fn lease(&self, runner: Option<Arc<Runner>>) -> Option<Lease> {
        let BuilderRecord { name, project, placement, uses, .. } = self.record.clone();
        Some(Lease {
            name,
            project,
            placement,
            is_warm: uses > 1,
            link: self.link.clone()?,
            fate: self.fate.clone(),
            runner,
        })
    }

    pub fn may_be_running(&self, job: JobKey) -> bool {
        !self.is_halted && self.record.claim.is_some_and(|claim| claim.job == job)
    }

    pub fn is_watched(&self) -> bool {
        self.link.is_some() && self.fate.loss().is_none()
    }

    /// `job` is GitLab's id.
    pub fn release(&mut self, job: Option<u64>) {
        if self.fate.loss().is_none() {
            self.record.notes.finished = self.record.claim;
        }
        if !std::mem::replace(&mut self.is_releasing, true) {
            self.fate.ask_release(job.zip(self.record.claim).map(|(job, claim)| RunId { job, attempt: claim.attempt }));
        }
    }
}

impl Manager {
    /// Records that are `behind` may not tell of the latest jobs.
    pub(crate) fn adopt_builders(&mut self, are_behind: bool) -> Result<(), StoreError> {
        let mut records: Vec<BuilderRecord> = Vec::new();
        for name in self.services.store.keys(Table::Builders)? {
            match self.services.store.get(Table::Builders, &name) {
                Ok(Some(record)) => records.push(record),
                Ok(None) | Err(StoreError::Record(_)) => self.forget_builder(&name)?,
                Err(error) => return Err(error),
            }
        }
        let relabeled = self.relabel(records.iter_mut().collect(), &Default::default());
        for mut record in records {
            let is_relabeled = relabeled.contains(&record.name);
            record.tainted |= are_behind;
            if record.agent_build != self.services.hosts.agent_build() {
                record.unfit.get_or_insert("its agent is of another release".into());
            }
            // The jump host that it was reached through may have been replaced meanwhile.
            let jump = self.lanes.get(&record.pool).and_then(|lane| lane.runner.pool.as_ref()?.jump.clone());
            if let Some(access) = record.access.as_mut().filter(|access| access.jump.is_some() && jump.is_some()) {
                access.jump = jump;
            }
            // A key that a builder still names must not go to a new job.
            self.last_key = self.last_key.max(record.claim.map_or(0, |claim| claim.job));
            let is_left_over = record.claim.is_some_and(|claim| !self.jobs.contains_key(&claim.job));
            info!(builder = record.name, pool = record.pool, uses = record.uses, "Machine adopted");
            self.watch_project(record.project.clone());
            let builder = self.keep(record, true);
            builder.is_dirty = is_relabeled || are_behind;
            if is_left_over {
                builder.release(None);
            }
        }
        Ok(())
    }

    fn forget_builder(&self, name: &str) -> Result<(), StoreError> {
        self.services.report_damage(
            &format!("state.db: {name}"),
            &format!("The record of builder {name} is damaged, so its VM is a stray, and a job that runs on it fails"),
            &format!(
                "Check the disk. The VM is deleted once it is abandoned, or at once by `spotrunner machine rm {name}`"
            ),
        );
        self.services.store.remove(Table::Builders, name)
    }

    /// Starts the task that sees a stored builder through the rest of its life.
    pub(crate) fn keep(&mut self, record: BuilderRecord, is_adopted: bool) -> &mut Builder {
        let link = record.access.as_ref().map(|access| self.services.hosts.vm(&record.name, access));
        let runner = self.lanes.get(&record.pool).map(|lane| lane.runner.clone());
        let fate = Arc::new(Fate::new(record.loss.clone()));
        let keeper = Keeper::new(self.services.clone(), self.events.clone(), record.clone(), fate.clone(), is_adopted);
        self.tasks.spawn(keeper.run(link.clone(), runner));
        let contact = if link.is_some() { Contact::Adopting } else { Contact::Ordered { stalled: false } };
        let name = record.name.clone();
        let builder = Builder {
            record,
            is_dirty: false,
            fate,
            link,
            contact,
            was_told_to_pull: Vec::new(),
            is_releasing: false,
            removal: Removal::Asked,
            is_halted: false,
        };
        self.builders.entry(name).or_insert(builder)
    }

    pub(crate) fn release_builders_of(&mut self, job: JobKey) {
        let id = self.jobs.get(&job).map(|job| job.taken.ticket.id);
        self.builders
            .values_mut()
            .filter(|builder| builder.record.claim.is_some_and(|claim| claim.job == job))
            .for_each(|builder| builder.release(id));
    }

    pub(crate) fn builder_news(&mut self, name: &str, news: BuilderNews) {
        let now = self.services.now();
        let Some(builder) = self.builders.get_mut(name) else { return };
        match news {
            BuilderNews::Stalled => builder.contact = Contact::Ordered { stalled: true },
            BuilderNews::Created => {
                builder.contact = Contact::Booting;
                let record = builder.record.clone();
                let count = self.count_beside(&record, |other| !matches!(other.contact, Contact::Ordered { .. })) + 1;
                self.teach(&record.pool, |supply| supply.granted(&record.placement, record.created_at, count));
            }
            BuilderNews::Passed(phase, took) => {
                builder.record.notes.boot_phases.insert(phase.into(), took);
                self.services
                    .metrics
                    .boot_phase
                    .with_label_values(&[&builder.record.pool, phase])
                    .observe(took.as_secs_f64());
            }
            BuilderNews::Ready(access, link) => {
                (builder.record.access, builder.link) = (Some(access), Some(link));
                (builder.record.idle_since, builder.contact, builder.is_dirty) = (now, Contact::Answering, true);
                let (pool, took) =
                    (builder.record.pool.clone(), self.services.since(builder.record.created_at).as_secs_f64());
                info!(builder = name, pool, seconds = format!("{took:.1}"), "Machine created");
                self.services.metrics.boot_time.with_label_values(&[&pool]).observe(took);
                self.services.count_action(&builder.record, Action::Created);
                self.teach(&pool, pool::Supply::booted);
            }
            BuilderNews::Answering => builder.contact = Contact::Answering,
            BuilderNews::Silent => builder.contact = Contact::Silent { since: Instant::now() },
            BuilderNews::Unresponsive => self.judge_silence(name),
            BuilderNews::Released => {
                (builder.record.claim, builder.record.idle_since) = (None, now);
                (builder.is_releasing, builder.is_dirty) = (false, true);
            }
            BuilderNews::Unfit(cause) if builder.record.unfit.is_none() => {
                warn!(builder = name, pool = builder.record.pool, cause, "Machine gets no more jobs");
                (builder.record.unfit, builder.is_dirty) = (Some(cause), true);
            }
            BuilderNews::Unfit(_) => {}
            BuilderNews::Lost(loss) if builder.record.loss.is_none() => {
                let loss = builder.fate.seal(loss).clone();
                (builder.record.loss, builder.is_dirty) = (Some(loss.clone()), true);
                let record = builder.record.clone();
                if record.access.is_none() && loss.kind != LossKind::Retired {
                    self.services.count_action(&record, Action::CreationFailed);
                }
                self.learn_from(&record, loss);
            }
            BuilderNews::Lost(_) => {}
            BuilderNews::Removal(removal) => builder.removal = removal,
            BuilderNews::Halted => builder.is_halted = true,
            BuilderNews::Gone => {
                self.services.count_action(&builder.record, Action::Removed);
                // A record that stays behind costs the next start one more delete call.
                self.services.written(self.services.store.remove_builder(&builder.record, now));
                self.builders.remove(name);
            }
        }
    }

    pub(crate) fn save_builders(&mut self) {
        for builder in self.builders.values_mut().filter(|builder| builder.is_dirty) {
            let saved = self.services.store.put_builder(&builder.record, self.services.now());
            builder.is_dirty = self.services.written(saved).is_none();
            if !builder.is_dirty && builder.record.loss.is_some() {
                builder.fate.note_stored();
            }
        }
    }

    fn learn_from(&mut self, record: &BuilderRecord, loss: Loss) {
        let fits = self.count_beside(record, |other| other.fate.loss().is_none());
        let (now, cause, placement) = (self.services.now(), loss.cause.clone(), &record.placement);
        let refused = |refusal| move |supply: &mut pool::Supply| supply.refused(placement, refusal, cause, now);
        let label = match loss.kind {
            LossKind::Retired => return,
            LossKind::SoldOut => self.teach(&record.pool, refused(Refusal::SoldOut)).then_some("sold_out"),
            LossKind::OverQuota => {
                self.teach(&record.pool, refused(Refusal::OverQuota { fits })).then_some("over_quota")
            }
            LossKind::Rejected => self.teach(&record.pool, refused(Refusal::Rejected)).then_some("rejected"),
            LossKind::Preempted => self.teach(&record.pool, |supply| supply.preempted(now)).then_some("preempted"),
            // Whatever ends a builder before its first job would otherwise make a loop of boots.
            _ if record.uses == 0
                && (record.access.is_none() || self.services.since(record.idle_since).as_secs() < 60) =>
            {
                let cause = format!("the last one {}", loss.cause);
                self.teach(&record.pool, |supply| supply.boot_failed(record.created_at, cause, now))
                    .then_some("boot_failed")
            }
            LossKind::Vanished => Some("vanished"),
            LossKind::Silent => Some("silent"),
            LossKind::BootFailed | LossKind::Broken => Some("broken"),
        };
        let what = if matches!(label, Some("sold_out" | "over_quota" | "rejected")) {
            "Machine refused"
        } else {
            "Machine lost"
        };
        warn!(builder = record.name, pool = record.pool, %placement, cause = loss.cause, "{what}");
        if let Some(label) = label {
            self.services.metrics.builder_faults.with_label_values(&[&record.pool, label]).inc();
        }
    }

    /// False if the pool has left the config.
    fn teach(&mut self, pool: &str, lesson: impl FnOnce(&mut pool::Supply)) -> bool {
        self.lanes.get_mut(pool).map(|lane| lesson(&mut lane.supply)).is_some()
    }

    /// Counts the pool's other builders in the same placement.
    fn count_beside(&self, record: &BuilderRecord, counts: impl Fn(&Builder) -> bool) -> u32 {
        let is_beside = |other: &BuilderRecord| {
            other.name != record.name && (&other.pool, &other.placement) == (&record.pool, &record.placement)
        };
        self.builders.values().filter(|other| is_beside(&other.record) && counts(other)).count() as u32
    }
}
