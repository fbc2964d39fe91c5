//! What is wrong now: in brief for `/readyz`, and with the fix for the operator.

use chrono::TimeDelta;
use spotrunner_pool::Hold;
use spotrunner_status::{Diagnosis, Problem, ProblemKind, span};
use spotrunner_store::{BuilderRecord, StoreError};

use super::View;
use crate::runners::RunnerState;

const OVERRIDE_IS_OLD_AFTER: TimeDelta = TimeDelta::days(1);

impl View<'_> {
    /// The port is open to all, so the reasons are general.
    pub fn readiness(&self) -> Result<(), String> {
        if self.is_stopping {
            return Err("stopping".into());
        }
        if self.overrides.drained_since.is_some() {
            return Err("draining, until `spotrunner resume`".into());
        }
        if !self.disk_has_room {
            return Err("the state folder's disk is full or failing".into());
        }
        let trouble = |runner: &RunnerState| {
            let is_drained = self.overrides.drain_of(&runner.config.id).is_some();
            let trouble = if is_drained { "draining" } else { self.stall(runner)? };
            Some(format!("{}: {trouble}", runner.config.id))
        };
        let troubles: Option<Vec<_>> = self.runners.iter().filter(|runner| !runner.is_retired).map(trouble).collect();
        troubles.map_or(Ok(()), |troubles| Err(format!("no runner can work ({})", troubles.join("; "))))
    }

    /// The fault that keeps the runner from taking any job.
    pub(super) fn stall(&self, runner: &RunnerState) -> Option<&'static str> {
        let is_capped = || runner.supply.is_at_a_quota() || self.stand_ins(runner) > 0;
        let works_at_its_cap = || is_capped() && self.jobs.census().of(&runner.config.id).counted > 0;
        match &runner.hold {
            _ if runner.poller.problem.is_some() => Some("GitLab is unreachable or rejects the token"),
            Some(Hold::NoVm(_)) if works_at_its_cap() => None,
            Some(hold) if hold.is_fault() && runner.room == 0 => Some("no VM is available"),
            _ => None,
        }
    }

    /// The standard VMs that it has for want of Spot ones.
    pub(super) fn stand_ins(&self, runner: &RunnerState) -> u32 {
        if spare_standard_vms(runner).is_none_or(|most| most == 0) {
            return 0;
        }
        let records = self.builders.iter().map(|builder| &builder.record);
        records.filter(|it| it.pool == runner.config.id && !it.placement.spot && it.end.is_none()).count() as u32
    }

    fn standard_vms(&self, runner: &RunnerState) -> Option<Problem> {
        let (count @ 1.., most) = (self.stand_ins(runner), spare_standard_vms(runner)?) else { return None };
        Some(ProblemKind::StandardVms.about(
            runner.config.id.as_str(),
            format!("Standard VMs stand in for Spot, at several times the price: {count} of on_demand_limit = {most}"),
            format!("They go once Spot is available again. To find it sooner, {}", more_placements(runner)),
        ))
    }

    fn old_override(&self, runner: &RunnerState) -> Option<Problem> {
        let (id, scale) = (runner.config.id.as_str(), self.overrides.scales.get(&runner.config.id)?);
        let age = Some(self.services.now() - scale.since?).filter(|age| *age >= OVERRIDE_IS_OLD_AFTER)?;
        let diagnosis = Diagnosis {
            cause: format!(
                "An override has set the idle count to {} for {}",
                scale.idle_count,
                span(age.num_seconds())
            ),
            fix: "If that is to stay, put it in the config. To end the override".into(),
            commands: vec![format!("spotrunner scale {id} --clear")],
        };
        Some(ProblemKind::OldOverride.diagnosed(id, diagnosis))
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.services.health.problems.list();
        problems.extend(self.services.disk_shortages.problems());
        if !self.disk_has_room {
            problems.push(ProblemKind::Disk.about(
                "",
                "No job is taken: the state folder's disk is full or failing",
                match (self.services.disk_fault().as_deref(), self.services.store.folder().display()) {
                    (None | Some(StoreError::Io(_) | StoreError::Database(_)), folder) => {
                        format!("Free space on the disk that holds {folder}")
                    }
                    (Some(fault), folder) => format!("In {folder}, {fault}"),
                },
            ));
        }
        // A drained pool asks nothing of GitLab or the cloud, so what it last heard cannot be put right.
        let working = |runner: &&RunnerState| !self.overrides.is_emptying(runner);
        problems.extend(
            self.runners
                .iter()
                .filter(working)
                .flat_map(|it| {
                    [
                        polling(it),
                        supply(it, self.stand_ins(it)),
                        bake(it),
                        self.standard_vms(it),
                        self.old_override(it),
                    ]
                })
                .flatten(),
        );
        problems.extend(self.runners.iter().filter(working).flat_map(sizes));
        for scope in self.builders.blackouts() {
            problems.push(ProblemKind::Blackout.about(
                scope,
                "Every builder is silent. Their jobs run on, and none is deleted for it",
                "Check the manager's network, and the firewall rule that lets it reach port 22 of the builders",
            ));
        }
        problems.extend(self.job_problems());
        for builder in self.builders.iter().filter(|builder| builder.state().deletion().is_some_and(|it| it.is_failing))
        {
            problems.push(stuck_delete(&builder.record));
        }
        problems.sort_by_key(|problem| problem.kind);
        problems
    }
}

fn stuck_delete(BuilderRecord { name, project, placement, .. }: &BuilderRecord) -> Problem {
    let diagnosis = Diagnosis {
        cause: "Compute Engine does not delete this builder, which may still be billed".into(),
        fix: format!("`spotrunner events --builder {name}` has Google's answer. By hand"),
        commands: vec![format!("gcloud compute instances delete {name} --project {project} --zone {}", placement.zone)],
    };
    ProblemKind::DeleteStuck.diagnosed(name.as_str(), diagnosis)
}

fn polling(runner: &RunnerState) -> Option<Problem> {
    Some(ProblemKind::Gitlab.about(
        runner.config.id.as_str(),
        format!("Asking for jobs fails: {}", runner.poller.problem.as_ref()?),
        "Check the runner's `url` and `token` with `spotrunner verify`, and that GitLab is up",
    ))
}

/// `on_demand_limit`, in a pool of Spot VMs.
fn spare_standard_vms(runner: &RunnerState) -> Option<u32> {
    let policy = &runner.config.pool.as_ref()?.policy;
    policy.placements.iter().any(|placement| placement.spot).then_some(policy.on_demand_limit)
}

fn more_placements(runner: &RunnerState) -> &'static str {
    match runner.config.pool.as_ref() {
        Some(pool) if pool.executor.is_autoscaler() => "list more zones or machine_types",
        Some(pool) if pool.shape.has_template() => "add another google-zone",
        _ => "add another google-zone or google-machine-type",
    }
}

fn supply(runner: &RunnerState, stand_ins: u32) -> Option<Problem> {
    let (id, hold) = (runner.config.id.as_str(), runner.hold.as_ref()?);
    let (fix, command) = match hold {
        Hold::BootsFailing(_) => {
            ("To see the step that fails, and its fix".into(), format!("spotrunner doctor --boot={id}"))
        }
        Hold::NoVm(_) if runner.supply.is_sold_out_anywhere() => {
            let fallback = match spare_standard_vms(runner) {
                Some(0) => ", or set on_demand_limit".into(),
                Some(most) if stand_ins >= most => format!(", or raise on_demand_limit = {most}, which is used up"),
                _ => String::new(),
            };
            let fix = format!("For the stock-out, {}{fallback}. To check the rest", more_placements(runner));
            (fix, "spotrunner doctor".into())
        }
        Hold::Unusable(_) | Hold::NoVm(_) => {
            ("Correct what the problem names. To check the pool's whole set-up".into(), "spotrunner doctor".into())
        }
        _ => return None,
    };
    let cause = format!("The pool cannot grow, as {hold}");
    Some(ProblemKind::NoVm.diagnosed(id, Diagnosis { cause, fix, commands: vec![command] }))
}

fn bake(runner: &RunnerState) -> Option<Problem> {
    let id = runner.config.id.as_str();
    let diagnosis = Diagnosis {
        cause: format!("The pool boots from its base image, as {}", runner.bake_trust.fault()?),
        fix: "It tries the bake again after six hours, or at a reload. To make a new one".into(),
        commands: vec![format!("spotrunner bake --pool {id}")],
    };
    Some(ProblemKind::BakedImage.diagnosed(id, diagnosis))
}

fn sizes(runner: &RunnerState) -> impl Iterator<Item = Problem> {
    runner.shortages.iter().filter(|(_, hold)| runner.hold.as_ref() != Some(hold)).map(|(size, hold)| {
        let diagnosis = Diagnosis {
            cause: format!("Jobs wait for the size {size}, as {hold}"),
            fix: "List more machine types for that size, or more zones. To check them and their quota".into(),
            commands: vec!["spotrunner doctor".into()],
        };
        ProblemKind::NoVm.diagnosed(runner.config.id.as_str(), diagnosis)
    })
}
