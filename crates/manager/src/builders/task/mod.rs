//! One builder's life, as one task: order it, boot it, watch it, delete it.

mod boot;
mod login;
mod order;
mod port;
mod releasing;
mod removal;
mod watch;

use std::{sync::Arc, time::Duration};

use spotrunner_cloud::{Cloud, CloudError, Operation, OperationState, OwnTime, Paced, Power, Urgency, VmName};
use spotrunner_config::Runner;
use spotrunner_link::Link;
use spotrunner_store::{BootPhase, BuilderEnd, BuilderRecord, EndKind};
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, info_span, warn};

use crate::{
    Services,
    builder_handle::{BuilderHandle, going_down},
    event::{BuilderNews, Event, Events},
};

/// Knowing why a VM went is not worth keeping its job waiting.
const INQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// A disk that stays full must not keep VMs running for ever.
const STORE_PATIENCE: Duration = Duration::from_secs(900);

pub struct BuilderTask {
    services: Arc<Services>,
    /// For the steps of its life, whose deadlines go by `own_time`.
    cloud: Paced,
    own_time: Arc<OwnTime>,
    events: Events,
    record: BuilderRecord,
    vm: VmName,
    handle: Arc<BuilderHandle>,
    existence: Existence,
    /// A stop clears the VM's run limit, so it is only for a manager that goes on trying to delete it.
    may_stop: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Existence {
    No,
    /// A create call may yet take effect.
    Maybe,
    Yes,
}

impl BuilderTask {
    pub fn new(
        services: Arc<Services>,
        events: Events,
        record: BuilderRecord,
        handle: Arc<BuilderHandle>,
        is_adopted: bool,
    ) -> Self {
        let vm = VmName {
            project: record.project.clone(),
            zone: record.placement.zone.clone(),
            name: record.name.to_string(),
        };
        let existence = match (&record.access, is_adopted) {
            (Some(_), _) => Existence::Yes,
            (None, true) => Existence::Maybe,
            (None, false) => Existence::No,
        };
        let own_time = Arc::default();
        let cloud = services.cloud.stopping(&own_time);
        Self { cloud, own_time, services, events, record, vm, handle, existence, may_stop: true }
    }

    pub fn never_stopping(self) -> Self {
        Self { may_stop: false, ..self }
    }

    /// `link` is given for a builder that was ready before a restart.
    pub async fn run(mut self, link: Option<Arc<dyn Link>>, runner: Option<Arc<Runner>>) {
        let span = info_span!("builder", builder = self.record.name.as_str(), pool = self.record.pool.as_str());
        let life = async {
            let handle = self.handle.clone();
            let end = tokio::select! {
                biased;
                end = handle.ended() => end,
                end = self.serve(link, runner) => end,
            };
            // The loop ends the builder, so that it never plans around a refusal before it has learnt from it.
            self.tell(BuilderNews::Ended(end)).await;
            // Otherwise the next start could order it again, or give it a job while its delete is on the way.
            let _ = timeout(STORE_PATIENCE, handle.end_is_stored.cancelled()).await;
            self.cloud = self.cloud.with_urgency(Urgency::Removal);
            Box::pin(self.remove(&handle.ended().await)).await;
            self.tell(BuilderNews::Gone).await;
        };
        life.instrument(span).await;
    }

    async fn serve(&mut self, link: Option<Arc<dyn Link>>, runner: Option<Arc<Runner>>) -> BuilderEnd {
        if let (Some(link), Some(access)) = (link, &self.record.access) {
            return self.watch(&*link, access, None).await;
        }
        let pool = runner.as_ref().and_then(|runner| runner.pool.as_ref());
        let (Some(runner), Some(pool)) = (&runner, pool.filter(|pool| pool.shape.project == self.record.project))
        else {
            return self.end_now(EndKind::Retired, "was retired: its pool has left the config");
        };
        let booted = async {
            self.handle.stored_with(0).await;
            let mut began = Instant::now();
            let (vm, pool) = self.order(pool).await?;
            self.passed(BootPhase::Create, &mut began).await;
            self.boot(&vm, runner, &pool).await
        };
        // Boxed, so that its memory goes when the boot is over. So is every other large and passing step.
        match Box::pin(booted).await {
            Ok((access, link, connection)) => {
                if !connection.shares() && self.record.is_shared() {
                    warn!(
                        "The machine gets one job at a time, since its agent is of an earlier release. Install both programs from one release"
                    );
                    self.record.slots = 1;
                }
                self.tell(BuilderNews::Ready { access: access.clone(), link: link.clone(), slots: self.record.slots })
                    .await;
                self.watch(&*link, &access, Some(connection)).await
            }
            Err(end) => end,
        }
    }

    async fn tell(&self, news: BuilderNews) {
        self.events.send(Event::Builder { name: self.record.name.clone(), news }).await;
    }

    /// Ends a phase of the boot, and begins the next.
    async fn passed(&self, phase: BootPhase, began: &mut Instant) {
        self.tell(BuilderNews::Passed(phase, std::mem::replace(began, Instant::now()).elapsed())).await;
    }

    fn end_now(&self, kind: EndKind, cause: impl Into<String>) -> BuilderEnd {
        BuilderEnd::new(kind, cause, self.services.now())
    }

    /// Asks the cloud about a VM that should be running: `None` if it is.
    async fn verdict(&self, instance_id: u64) -> Result<Option<BuilderEnd>, CloudError> {
        self.look_at(instance_id, Urgency::Verdict).await
    }

    async fn look_at(&self, instance_id: u64, urgency: Urgency) -> Result<Option<BuilderEnd>, CloudError> {
        let cause = match self.services.cloud.with_urgency(urgency).get(&self.vm).await?.map(|vm| vm.power) {
            Some(Power::Starting | Power::Running) => return Ok(None),
            Some(Power::Stopping | Power::Stopped) => "was stopped",
            None => "was deleted",
        };
        Ok(Some(match timeout(INQUEST_TIMEOUT, self.services.cloud.preempted_at(&self.vm, instance_id)).await {
            Ok(Ok(Some(at))) => going_down(true, at),
            Ok(Ok(None)) => self.end_now(EndKind::Vanished, cause),
            _ if self.record.placement.spot => {
                self.end_now(EndKind::Vanished, format!("{cause}, and probably preempted"))
            }
            _ => self.end_now(EndKind::Vanished, cause),
        }))
    }

    /// The outer error means that the operation could not be followed. The caller sets the deadline.
    async fn follow(&self, operation: &Operation) -> Result<Result<(), CloudError>, CloudError> {
        let mut backoff = self.services.backoff(500, 10);
        loop {
            match self.cloud.outcome(operation).await {
                Ok(OperationState::Done) => return Ok(Ok(())),
                Ok(OperationState::Failed(error)) => return Ok(Err(error)),
                Ok(OperationState::Pending) => sleep(Duration::from_secs(1)).await,
                Err(error) if error.is_worth_repeating() => backoff.wait().await,
                Err(error) => return Err(error),
            }
        }
    }
}
