//! The problems that show in what happens to jobs, while every part of the manager works.

use std::time::Duration;

use spotrunner_gitlab::LogFault;
use spotrunner_pool::{BuilderName, Hold};
use spotrunner_protocol::BucketFault;
use spotrunner_status::{Diagnosis, Problem, ProblemKind, span};

use super::View;
use crate::{
    jobs::Standing,
    runners::{Blame, Bounds, FalseStart, RunnerState},
};

const LATE_AFTER: Duration = Duration::from_secs(60);
const CHECK_THE_PROXY: &str = "what a proxy or firewall before GitLab allows of PATCH /api/v4/jobs/:id/trace";

impl View<'_> {
    pub(super) fn job_problems(&self) -> Vec<Problem> {
        let mut problems = Vec::from_iter([self.results(), self.logs()].into_iter().flatten());
        for runner in self.runners.iter().filter(|runner| !self.overrides.is_emptying(runner)) {
            problems.extend(
                [self.long_queue(runner), self.all_held(runner), caches(runner), cut_logs(runner)]
                    .into_iter()
                    .flatten(),
            );
            problems.extend(false_starts(runner));
        }
        problems
    }

    pub(super) fn late_results(&self) -> usize {
        let is_late = |it: &Standing| matches!(it, Standing::Reporting { since, .. } if since.elapsed() > LATE_AFTER);
        self.jobs.iter().filter(|job| is_late(&job.standing)).count()
    }

    pub(super) fn late_logs(&self) -> impl Iterator<Item = LogFault> {
        self.jobs.iter().filter_map(|job| job.taken.log_delivery.fault()).filter(|it| it.since.elapsed() > LATE_AFTER)
    }

    fn results(&self) -> Option<Problem> {
        let late @ 1.. = self.late_results() else { return None };
        Some(ProblemKind::ResultUndelivered.about(
            "",
            format!("GitLab has not taken the results of ended jobs ({late}) for over a minute"),
            "Check that GitLab is up. The results are stored, and are sent until it takes them",
        ))
    }

    fn logs(&self) -> Option<Problem> {
        let mut late = self.late_logs();
        let (LogFault { cause, .. }, count) = (late.next()?, late.count() + 1);
        Some(ProblemKind::LogUndelivered.about(
            "",
            format!("GitLab has not taken the logs of jobs ({count}) for over a minute: {cause}"),
            format!("Check that GitLab is up, and {CHECK_THE_PROXY}. The logs are stored meanwhile"),
        ))
    }

    /// Only a pool of one VM can come to this.
    fn all_held(&self, runner: &RunnerState) -> Option<Problem> {
        runner.hold.as_ref().filter(|hold| **hold == Hold::Limit(1))?;
        let builder = self.builders.iter().find(|it| it.record.pool == runner.config.id && it.holds().count() > 0)?;
        let diagnosis = Diagnosis {
            cause: "The pool takes no jobs, since its only VM holds a failed one".into(),
            fix: "Allow the pool more VMs. To end the hold".into(),
            commands: vec![format!("spotrunner drain --builder {}", builder.record.name)],
        };
        Some(ProblemKind::NoVm.diagnosed(runner.config.id.as_str(), diagnosis))
    }

    fn long_queue(&self, runner: &RunnerState) -> Option<Problem> {
        let (wait, Bounds { concurrent, limit, most_vms }) = runner.queueing.backlog(self.queue_warning)?;
        let key = if most_vms == runner.config.limit { "limit" } else { "max_instances" };
        let of_vms = (most_vms != limit).then_some(key);
        let reached = [(limit, Some("limit")), (concurrent, Some("concurrent")), (most_vms, of_vms)];
        let reached = Vec::from_iter(reached.into_iter().filter_map(|(most, key)| Some((key?, most?))));
        let settings = Vec::from_iter(reached.iter().map(|(key, most)| format!("`{key}` = {most}"))).join(" and ");
        let keys = Vec::from_iter(reached.iter().map(|(key, _)| format!("`{key}`"))).join(" and ");
        Some(ProblemKind::LongQueue.about(
            runner.config.id.as_str(),
            format!("Jobs wait up to {} in GitLab's queue, behind {settings}", span(wait.as_secs() as i64)),
            format!("Raise {keys} in the config, or add a manager. If such a wait is meant, raise `queue_warning`"),
        ))
    }
}

fn caches(runner: &RunnerState) -> Option<Problem> {
    let (bucket, streaks) = (runner.config.bucket.as_ref()?, &runner.streaks);
    let (what, (count, fault)) = match (streaks.restores.telling(), streaks.saves.telling()) {
        (Some(_), Some(saves)) => ("restore or save", saves),
        (Some(restores), None) => ("restore", restores),
        (None, saves) => ("save", saves?),
    };
    let (cause, fix) = match fault {
        BucketFault::Missing => {
            ("it does not exist", "Correct BucketName in [runners.cache], or make the bucket. To try it")
        }
        BucketFault::Denied => ("it denies access", "For the permission that the signing account lacks"),
        BucketFault::Unreachable => (
            "it cannot be reached",
            "Check the builders' route to it, such as Private Google Access. To try it from one",
        ),
        BucketFault::Other => ("the transfer fails", "The jobs' logs have the cause. To try the bucket"),
    };
    let id = runner.config.id.as_str();
    let from_a_builder = *fault == BucketFault::Unreachable && runner.config.pool.is_some();
    let diagnosis = Diagnosis {
        cause: format!("The last {count} jobs could not {what} their cache in {bucket}: {cause}"),
        fix: fix.into(),
        commands: vec![if from_a_builder {
            format!("spotrunner doctor --boot={id}")
        } else {
            "spotrunner doctor".into()
        }],
    };
    Some(ProblemKind::Cache.diagnosed(id, diagnosis))
}

fn cut_logs(runner: &RunnerState) -> Option<Problem> {
    let (count, LogFault { cause, .. }) = runner.streaks.cut_logs.latest()?;
    Some(ProblemKind::LogUndelivered.about(
        runner.config.id.as_str(),
        format!("The latest jobs ({count}) ended without all of their log in GitLab: {cause}"),
        format!("Check {CHECK_THE_PROXY}"),
    ))
}

/// When the whole pool fails, no builder is to blame.
fn false_starts(runner: &RunnerState) -> Vec<Problem> {
    let problem = |subject: &str, (count, last): (u32, &FalseStart), fix: &str, command: String| {
        let cause = format!("The last {count} jobs did not reach their script here. Job {}: {}", last.job, last.cause);
        ProblemKind::JobsNotStarting.diagnosed(subject, Diagnosis { cause, fix: fix.into(), commands: vec![command] })
    };
    let id = runner.config.id.as_str();
    if let Some(streak) = runner.streaks.false_starts() {
        let boot = format!("spotrunner doctor --boot={id}");
        let (fix, command) = match runner.config.pool {
            Some(_) if streak.1.blame == Blame::Wait => {
                ("Raise max_wait, or mend what delays the VMs. To time a boot", boot)
            }
            Some(_) => ("Read that job's log. To try a new builder", boot),
            None => ("Read that job's log. To check the config", "spotrunner check".into()),
        };
        return vec![problem(id, streak, fix, command)];
    }
    let of_builder = |(name, streak): (&BuilderName, _)| {
        problem(name, streak, "Have the builder replaced", format!("spotrunner drain --builder {name}"))
    };
    runner.streaks.false_starts_by_builder().map(of_builder).collect()
}
