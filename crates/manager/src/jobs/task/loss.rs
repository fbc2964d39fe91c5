//! What it means for a job when its host is lost, or lets it down before the script.

use spotrunner_cloud::{Cloud, CloudError, Power, Urgency, VmName};
use spotrunner_job::{Failure, Outcome, Tone};
use spotrunner_link::printable;
use spotrunner_sizing::DEFAULT;
use spotrunner_store::{BuilderEnd, EndKind, JobHost, JobRecord, Setback};
use tracing::warn;

use super::{journal::Over, supervisor::Supervisor, tally::builder_name};
use crate::event::JobNews;

const MOST_RERUNS: u32 = 2;
/// Bounds the builders that one job can use up, should it be what breaks them.
pub const MOST_ATTEMPTS: u32 = 8;

impl Supervisor<'_> {
    pub(super) async fn lose_host(&mut self, end: &BuilderEnd) -> Result<(), Over> {
        self.journal.record.count_loss(end.kind);
        let (record, at) = (&self.journal.record, end.at.format("%Y-%m-%d %H:%M:%S UTC"));
        let what = match &record.host {
            Some(JobHost::Vm { name, zone, .. }) => format!("builder {name} in {zone} {} at {at}", end.cause),
            _ => format!("the local agent {} at {at}", end.cause),
        };
        if let Some(obstacle) = self.obstacle_to_another_attempt() {
            return self.fail(Failure::System, &format!("{what}. {obstacle}")).await;
        }
        let next = match record.script_granted {
            true => "The job runs again from the start once that VM has stopped",
            false => "The script has not started, so the job moves to another builder",
        };
        self.begin_another_attempt(&what, next, |_| {}).await
    }

    /// The loop has no such builder. As a rule it was deleted, but its record may also have been lost.
    pub(super) async fn miss_builder(&mut self) -> Result<(), Over> {
        let record = &self.journal.record;
        let cause = match self.still_runs(record.host.as_ref()).await {
            Ok(false) => "was found gone",
            Ok(true) if record.script_granted => {
                return self.fail(Failure::System, &forgotten(record.host.as_ref())).await;
            }
            _ => "was missing from the manager's records",
        };
        self.note_attempt(spotrunner_status::word(EndKind::Vanished), Default::default());
        self.lose_host(&BuilderEnd::new(EndKind::Vanished, cause, self.journal.services.now())).await
    }

    /// Whether a failure before the script would be tried on another builder.
    pub(super) fn may_move(&self) -> bool {
        let record = &self.journal.record;
        matches!(record.host, Some(JobHost::Vm { .. })) && record.setback.is_none() && self.can_move_unstarted()
    }

    pub(super) fn can_move_unstarted(&self) -> bool {
        !self.journal.record.script_granted && self.obstacle_to_another_attempt().is_none()
    }

    /// Under a notice of preemption: has another builder ready for as long as the job would run again.
    pub(super) async fn keep_standby(&mut self) {
        let is_needed = self.obstacle_to_a_rerun().is_none();
        if std::mem::replace(&mut self.has_standby, is_needed) != is_needed {
            self.tell(JobNews::NeedsStandby(is_needed)).await;
        }
    }

    /// Only a second builder can tell whether the fault was the first one's.
    pub(super) async fn meet_setback(&mut self, outcome: Outcome, cause: &str) -> Result<(), Over> {
        let cause = printable(cause);
        let Some(builder) = builder_name(self.journal.record.host.as_ref()).filter(|_| self.may_move()) else {
            return self.end(outcome, &cause).await;
        };
        let what = format!("builder {builder} could not get the job ready: {cause}");
        let setback = Setback { builder: builder.into(), cause };
        let next = "The fault may be that builder's, so the job moves to another builder, once";
        self.begin_another_attempt(&what, next, |record| record.setback = Some(setback)).await
    }

    /// Its agent has seen the script end, so the builder need not.
    pub(super) async fn outgrow(&mut self) -> Result<(), Over> {
        let record = &self.journal.record;
        let size = record.entry.as_ref().and_then(|entry| entry.machine.as_ref()).map_or(DEFAULT, |it| &it.size);
        let next_run = if size == DEFAULT { "a larger size" } else { "more memory, and at least the size default" };
        let what =
            format!("the job ran out of memory on the size {size}, which `auto` chose. Its next run gets {next_run}");
        if let Some(obstacle) = self.obstacle_to_another_attempt() {
            return self.fail(Failure::System, &format!("{what}. {obstacle}")).await;
        }
        let (builder, left_behind) = (builder_name(record.host.as_ref()).map(Into::into), record.left_behind.clone());
        let change =
            |record: &mut JobRecord| (record.size, record.outgrown, record.left_behind) = (None, builder, left_behind);
        self.begin_another_attempt(&what, "The job runs again from the start", change).await
    }

    /// Asks the cloud.
    pub(super) async fn still_runs(&self, host: Option<&JobHost>) -> Result<bool, CloudError> {
        let Some(JobHost::Vm { name, zone, project, .. }) = host.cloned() else { return Ok(false) };
        let of_pool = || Some(self.journal.runner?.pool.as_ref()?.shape.project.clone());
        let Some(project) = project.or_else(of_pool) else { return Ok(false) };
        let cloud = self.journal.services.cloud.with_urgency(Urgency::Verdict);
        let vm = cloud.get(&VmName { project, zone, name: name.to_string() }).await?;
        Ok(vm.is_some_and(|vm| vm.power != Power::Stopped))
    }

    async fn begin_another_attempt(
        &mut self,
        what: &str,
        next: &str,
        also: impl FnOnce(&mut JobRecord),
    ) -> Result<(), Over> {
        let is_rerun = self.journal.record.script_granted;
        warn!(builder = builder_name(self.journal.record.host.as_ref()), cause = what, "{next}");
        let labels = [self.job.receipt.runner.as_str(), if is_rerun { "rerun" } else { "move" }];
        self.journal.services.metrics.job_restarts.with_label_values(&labels).inc();
        self.local_link().discard();
        let change = |record: &mut JobRecord| {
            (record.attempt, record.reruns) = (record.attempt + 1, record.reruns + u32::from(is_rerun));
            record.left_behind = record.host.take().filter(|_| is_rerun).or(record.left_behind.take());
            record.script_granted = false;
            also(record);
        };
        self.journal.announce(Tone::Warning, &format!("{what}. {next}"), change).await
    }

    pub(super) fn obstacle_to_a_rerun(&self) -> Option<&'static str> {
        self.obstacle(true)
    }

    fn obstacle_to_another_attempt(&self) -> Option<&'static str> {
        self.obstacle(self.journal.record.script_granted)
    }

    fn obstacle(&self, has_started: bool) -> Option<&'static str> {
        let record = &self.journal.record;
        let wants_rerun = match self.job.ticket.rerun.as_deref().map(str::to_lowercase).as_deref() {
            Some("always") => true,
            None | Some("") => self.job.receipt.rerun,
            Some(_) => false,
        };
        if self.journal.uploader.canceling.is_cancelled() {
            Some("The job was being canceled")
        } else if record.uploads_granted {
            Some("It may have uploaded artifacts, which GitLab would not replace, so it cannot run again")
        } else if record.attempt + 1 >= MOST_ATTEMPTS {
            Some("It has lost too many builders to be given another")
        } else if !has_started {
            None
        } else if !matches!(record.host, Some(JobHost::Vm { .. })) {
            Some("Its script had started")
        } else if !wants_rerun {
            Some(
                "Its script had started. To have such a job run again, set the variable SPOTRUNNER_RERUN to \"always\", or add `retry: {max: 2, when: runner_system_failure}`",
            )
        } else {
            (record.reruns >= MOST_RERUNS).then_some("It has been run again twice already")
        }
    }
}

pub(super) fn forgotten(host: Option<&JobHost>) -> String {
    let name = builder_name(host).unwrap_or_default();
    format!(
        "the runner's manager has lost its record of builder {name}. The script may still be running there, so it is not started again"
    )
}
