//! Shows each pool to the planner and carries out its steps. No choice is made here.

use std::{collections::BTreeMap, time::Duration};

use spotrunner_config::{Pool, Runner};
use spotrunner_pool as pool;
use spotrunner_pool::{Hold, Mode, Placement, Policy, Shortfall, Situation, State, Step, WaitingJob};
use spotrunner_store::{BuilderRecord, Claim, JobEntry, JobKey, LossKind};
use tracing::{info, warn};

use crate::{
    Manager, Services,
    event::{Offered, Wait},
    jobs::Stage,
    lanes::CHECKING_IMAGE,
    report::Action,
};

impl Manager {
    pub(crate) fn scale(&mut self, placeable: &[JobKey], mode: Mode) {
        for id in self.lanes.keys().cloned().collect::<Vec<_>>() {
            self.scale_pool(&id, placeable, mode);
        }
        for builder in self.builders.values() {
            let has_pool = self.lanes.get(&builder.record.pool).is_some_and(|lane| lane.runner.pool.is_some());
            if !has_pool && !matches!(builder.state(), State::Busy | State::Deleting(_)) {
                self.delete(&builder.record.name, "its runner has left the config");
            }
        }
    }

    fn scale_pool(&mut self, id: &str, placeable: &[JobKey], mode: Mode) {
        let lane = &self.lanes[id];
        let runner = lane.runner.clone();
        let Some(pool) = &runner.pool else { return };
        let members: Vec<_> = self.builders.values().filter(|builder| builder.record.pool == id).collect();
        let standing = members.iter().filter(|builder| builder.state().is_in_service());
        let successors: BTreeMap<_, _> =
            standing.filter_map(|builder| Some((builder.record.replaces.as_ref()?, builder.state()))).collect();
        let keys: Vec<_> = placeable.iter().copied().filter(|key| self.jobs[key].lane == id).collect();
        let scaled = self.overrides.scales.get(id).map(|scale| Policy {
            schedule: pool.policy.schedule.with_idle_count(scale.idle_count),
            ..pool.policy.clone()
        });
        let shown = members.iter().map(|builder| {
            let mut shown = builder.for_planner(lane, successors.get(&builder.record.name).copied());
            shown.unfit = shown.unfit.or(self
                .overrides
                .drained_builders
                .contains(&builder.record.name)
                .then_some("it was drained"));
            shown
        });
        let needs = keys.iter().map(|key| {
            let job = &self.jobs[key];
            let avoided = if let Stage::Waiting(request) = &job.stage { request.avoids.as_ref() } else { None };
            let avoids = avoided.and_then(|name| members.binary_search_by_key(&name, |it| &it.record.name).ok());
            WaitingJob { avoids, ..job.needs }
        });
        let is_emptying = lane.is_retired || self.overrides.drain_of(id).is_some();
        let plan = pool::plan(Situation {
            policy: scaled.as_ref().unwrap_or(&pool.policy),
            supply: &lane.supply,
            builders: &shown.collect::<Vec<_>>(),
            waiting: &needs.collect::<Vec<_>>(),
            concurrent: self.settings.concurrent,
            mode: if is_emptying { Mode::Emptying } else { mode },
            now: self.services.now(),
        });
        let names: Vec<_> =
            members.iter().filter(|_| !plan.steps.is_empty()).map(|builder| builder.record.name.clone()).collect();
        for step in plan.steps {
            match step {
                Step::Assign { job, builder } => self.assign(keys[job], &names[builder], pool),
                Step::Create { placement, life, why } => self.create(id, pool, placement, life, why, &names),
                Step::Delete { builder, why } => self.delete(&names[builder], &why.to_string()),
            }
        }
        self.explain(id, plan.hold.as_ref().filter(|hold| hold.is_fault()), &keys);
        self.lanes.entry(id.into()).and_modify(|lane| (lane.room, lane.hold) = (plan.room, plan.hold));
    }

    fn assign(&mut self, key: JobKey, name: &str, pool: &Pool) {
        let (Some(job), Some(builder)) = (self.jobs.get_mut(&key), self.builders.get_mut(name)) else { return };
        let Stage::Waiting(request) = &job.stage else { return };
        let mut record = BuilderRecord {
            claim: Some(Claim { job: key, attempt: request.attempt }),
            uses: builder.record.uses + 1,
            last_project: Some(job.needs.project),
            tainted: builder.record.tainted || (pool.policy.privileged && !job.needs.protected),
            ..builder.record.clone()
        };
        record.notes.project = Some(JobEntry::project_of(&job.taken.ticket));
        if self.services.written(self.services.store.put_builder(&record, self.services.now())).is_none() {
            return;
        }
        (builder.record, builder.is_dirty) = (record, false);
        self.services.count_action(&builder.record, Action::Used);
        if let Some(lease) = builder.lease(self.lanes.get(&job.lane).map(|lane| lane.runner.clone())) {
            job.offer(Offered::Vm(lease));
        }
    }

    fn create(
        &mut self,
        id: &str,
        pool: &Pool,
        placement: Placement,
        life: Duration,
        why: Shortfall,
        names: &[String],
    ) {
        let record = BuilderRecord {
            shape: self.lanes[id].shape.clone(),
            image: self.lanes[id].image().map(String::from),
            replaces: match why {
                Shortfall::Replaces { builder, .. } => Some(names[builder].clone()),
                _ => None,
            },
            ..self.services.new_builder(&self.lanes[id].runner, pool, placement, life)
        };
        // The intent is stored first, so that no crash leaves a VM that the next start does not know.
        if self.services.written(self.services.store.put_builder(&record, self.services.now())).is_some() {
            info!(builder = record.name, pool = id, placement = %record.placement, replaces = record.replaces, reason = %why, "Creating machine");
            self.keep(record, false);
        }
    }

    fn delete(&self, name: &str, why: &str) {
        let builder = &self.builders[name];
        info!(builder = name, pool = builder.record.pool, reason = why, "Removing machine");
        builder.fate.lose(LossKind::Retired, format!("was retired: {why}"), self.services.now());
    }

    /// Tells the operator and the waiting jobs what holds the pool back.
    fn explain(&self, id: &str, fault: Option<&Hold>, keys: &[JobKey]) {
        let fault = fault.filter(|hold| !matches!(hold, Hold::Unusable(cause) if cause == CHECKING_IMAGE));
        if let Some(hold) = fault.filter(|hold| self.lanes[id].hold.as_ref() != Some(hold)) {
            warn!(pool = id, reason = %hold, "Leaving jobs in GitLab's queue unless a builder is ready");
        }
        for key in keys {
            if let Stage::Waiting(request) = &self.jobs[key].stage {
                request.explain(Wait::Builder(fault.map(Hold::to_string)));
            }
        }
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
        BuilderRecord {
            name: pool.name_template.replace("%s", &format!("{}-{:08x}", now.timestamp(), random.u32(..))),
            pool: runner.id.clone(),
            token_fingerprint: Some(runner.token_fingerprint()),
            project: pool.shape.project.clone(),
            placement,
            request_id: uuid::Builder::from_random_bytes(random.u128(..).to_be_bytes()).into_uuid(),
            created_at: now,
            life,
            agent_build: self.hosts.agent_build(),
            shape: None,
            image: None,
            replaces: None,
            access: None,
            idle_since: now,
            uses: 0,
            last_project: None,
            tainted: false,
            claim: None,
            unfit: None,
            loss: None,
            notes: Default::default(),
        }
    }
}
