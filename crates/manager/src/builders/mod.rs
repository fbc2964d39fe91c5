//! The table of builders, mirrored in the store. Each has a `task`, whose `news` moves it through its `state`.

mod actions;
mod adoption;
mod expecting;
mod holds;
mod news;
mod saving;
mod silence;
mod state;
mod strays;
mod task;
mod tracked;
mod trial;
mod warming;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use actions::Action;
use saving::Unsaved;
use spotrunner_cloud::VmName;
use spotrunner_config::{Pool, Runner};
use spotrunner_pool::{BuilderName, Placement, ProjectId, RunnerId};
use spotrunner_store::{BuilderEnd, BuilderRecord, Claim, EndKind, JobEntry, JobKey, Occupant};
use task::BuilderTask;
use tokio::{sync::watch, time::Instant};
pub use tracked::TrackedBuilder;
pub use trial::{Trial, TrialNews};

pub use self::actions::machine_labels;
use crate::{
    Services,
    builder_handle::BuilderHandle,
    event::{HostRequest, Lease},
    runners::Runners,
    taken_job::TakenJob,
    tasks::Tasks,
};

pub struct Builders {
    services: Arc<Services>,
    by_name: BTreeMap<BuilderName, TrackedBuilder>,
    /// Follows the records' occupants.
    by_job: BTreeSet<(JobKey, BuilderName)>,
    unsaved: Unsaved,
    /// The projects that are being searched for strays, and whether each is still in use.
    projects: BTreeMap<String, watch::Sender<bool>>,
    /// When each pool, or all of them, last had none but silent builders.
    blackouts: BTreeMap<String, Instant>,
}

impl Builders {
    pub fn new(services: Arc<Services>) -> Self {
        let (by_name, by_job, unsaved, projects, blackouts) = Default::default();
        Self { services, by_name, by_job, unsaved, projects, blackouts }
    }

    pub fn get(&self, name: &BuilderName) -> Option<&TrackedBuilder> {
        self.by_name.get(name)
    }

    /// In order of name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &TrackedBuilder> {
        self.by_name.values()
    }

    /// Whether a script of the job may be running on any of them.
    pub fn may_be_running(&self, job: JobKey) -> bool {
        self.of_job(job).any(|builder| builder.state().deletion().is_none_or(|deletion| !deletion.is_halted))
    }

    /// After a reload, and at the start.
    pub fn relabel(&mut self, runners: &Runners, new_ids: &BTreeMap<RunnerId, RunnerId>, tasks: &mut Tasks) {
        let changed = runners.relabel(self.by_name.values_mut().map(|builder| &mut builder.record).collect(), new_ids);
        changed.iter().for_each(|name| self.unsaved.note_change(name));
        for pool in runners.iter().filter_map(|runner| runner.config.pool.as_ref()) {
            self.watch_project(&pool.shape.project, tasks);
        }
    }

    /// Its task waits until the record is stored, so that no crash leaves a VM that the next start does not know.
    pub fn order(&mut self, record: BuilderRecord, runners: &Runners, tasks: &mut Tasks) -> &BuilderRecord {
        self.unsaved.note_change(&record.name);
        &self.track(record, false, runners, tasks).record
    }

    /// The job waits until the claim is stored.
    pub fn assign(&mut self, name: &BuilderName, job: &TakenJob, attempt: u32, runner: Arc<Runner>) -> Option<Lease> {
        let (builder, ticket) = (self.by_name.get_mut(name)?, &job.ticket);
        let (record, claim) = (&mut builder.record, Claim { job: job.key, attempt });
        (record.uses, record.last_project) = (record.uses + 1, Some(ProjectId(ticket.project_id)));
        record.tainted |= runner.pool.as_ref().is_some_and(|pool| pool.policy.privileged) && !ticket.protected;
        let slot = record.occupants.free_slot();
        record.occupants.push(Occupant {
            claim,
            job_id: Some(ticket.id),
            slot,
            protected: ticket.protected,
            project: Some(JobEntry::project_of(ticket)),
            has_finished: false,
            name: spotrunner_sizing::job_name(&ticket.name).into(),
            held_until: None,
        });
        self.services.count_action(record, Action::Used);
        self.unsaved.note_change(name);
        self.by_job.insert((job.key, name.clone()));
        builder.lease(claim, Some(runner))
    }

    /// For a job that needs a host: returns the one that this attempt has, and lets go of those of earlier ones.
    pub fn reclaim(
        &mut self,
        job: &TakenJob,
        request: &HostRequest,
        runner_id: &RunnerId,
        runners: &mut Runners,
    ) -> Option<Lease> {
        let (current, mut lease) = (Claim { job: job.key, attempt: request.attempt }, None);
        let (mut given_up, mut left) = (Vec::new(), Vec::new());
        for name in &Vec::from_iter(self.names_of(job.key).cloned()) {
            let Some(builder) = self.by_name.get_mut(name) else { continue };
            // Only the VM's end stops a script for certain. Without one, the other jobs on it can finish.
            let can_be_left = || {
                let has_neighbours = builder.running().any(|other| other.claim.job != job.key);
                has_neighbours && builder.handle.ending().is_none() && request.left_behind.as_ref() != Some(name)
            };
            if builder.claims_of(job.key).any(|claim| claim == current) {
                lease = builder.lease(current, runners.config(runner_id));
            } else if request.avoids.as_ref() == Some(name)
                || request.outgrown.as_ref() == Some(name) && request.left_behind.as_ref() != Some(name)
            {
                builder.release(job.key, Some(job.ticket.id));
            } else if can_be_left() {
                builder.release(job.key, Some(job.ticket.id));
                left.push(name.clone());
            } else {
                given_up.push(name.clone());
            }
        }
        left.iter().for_each(|name| self.mark_unfit(name, "one of its jobs gave it up".into()));
        for name in given_up {
            self.end(&name, BuilderEnd::new(EndKind::Broken, "was given up by its job", self.services.now()), runners);
        }
        lease
    }

    /// `id` is GitLab's.
    pub fn release(&mut self, job: JobKey, id: u64) {
        for name in Vec::from_iter(self.names_of(job).cloned()) {
            self.by_name.entry(name).and_modify(|builder| builder.release(job, Some(id)));
        }
    }

    /// Those that hold an attempt of the job, or have yet to clean up after one.
    pub fn of_job(&self, job: JobKey) -> impl Iterator<Item = &TrackedBuilder> {
        self.names_of(job).filter_map(|name| self.get(name))
    }

    fn names_of(&self, job: JobKey) -> impl Iterator<Item = &BuilderName> {
        self.by_job.range((job, "".into())..).take_while(move |(other, _)| *other == job).map(|(_, name)| name)
    }

    /// Starts the task that sees a builder through the rest of its life.
    fn track(
        &mut self,
        record: BuilderRecord,
        is_adopted: bool,
        runners: &Runners,
        tasks: &mut Tasks,
    ) -> &mut TrackedBuilder {
        let link = record.access.as_ref().map(|access| self.services.hosts.vm(&record.name, access));
        let handle = Arc::new(if is_adopted { BuilderHandle::of_stored(&record) } else { BuilderHandle::default() });
        self.by_job.extend(record.occupants.iter().map(|occupant| (occupant.claim.job, record.name.clone())));
        tasks.spawn(|events| {
            let task = BuilderTask::new(self.services.clone(), events, record.clone(), handle.clone(), is_adopted);
            task.run(link.clone(), runners.config(&record.pool))
        });
        self.by_name.entry(record.name.clone()).or_insert(TrackedBuilder::new(record, handle, link))
    }
}

impl Services {
    pub(crate) fn new_builder(
        &self,
        runner: &Runner,
        pool: &Pool,
        placement: Placement,
        life: Duration,
    ) -> BuilderRecord {
        let (now, mut random) = (self.now(), self.random());
        let name = pool.name_template.replace("%s", &format!("{}-{:08x}", now.timestamp(), random.u32(..)));
        let vm = VmName { project: pool.shape.project.clone(), zone: placement.zone.clone(), name };
        BuilderRecord {
            is_short_of_disk: self.disk_shortages.is_known(&vm, pool.shape.disk(&placement).quota()),
            name: vm.name.into(),
            pool: runner.id.clone(),
            token_fingerprint: Some(runner.token_fingerprint()),
            project: vm.project,
            key_file: pool.shape.key_file.clone(),
            placement,
            request_id: uuid::Builder::from_random_bytes(random.u128(..).to_be_bytes()).into_uuid(),
            created_at: now,
            life,
            agent_build: self.hosts.agent_build(),
            fingerprint: None,
            image: None,
            replaces: None,
            access: None,
            idle_since: now,
            uses: 0,
            last_project: None,
            tainted: false,
            slots: pool.policy.slots,
            occupants: Default::default(),
            unfit: None,
            end: None,
            notes: Default::default(),
        }
    }
}
