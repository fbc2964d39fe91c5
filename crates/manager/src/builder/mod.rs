//! One builder's life, as one task: order it, boot it, watch it, delete it.

mod boot;
mod fate;
mod order;
mod port;
mod removal;
mod watch;

use std::{sync::Arc, time::Duration};

pub use fate::{Fate, going_down};
use spotrunner_cloud::{Cloud, CloudError, Operation, Power, Progress, VmName};
use spotrunner_config::Runner;
use spotrunner_link::Link;
use spotrunner_store::{BuilderRecord, Loss, LossKind};
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, info_span};

use crate::{
    Services,
    event::{BuilderNews, Event, Events},
};

/// Knowing why a VM went is not worth keeping its job waiting.
const INQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// A disk that stays full must not keep VMs running for ever.
const STORE_PATIENCE: Duration = Duration::from_secs(900);

pub struct Keeper {
    services: Arc<Services>,
    events: Events,
    record: BuilderRecord,
    vm: VmName,
    fate: Arc<Fate>,
    existence: Existence,
}

#[derive(Clone, Copy, PartialEq)]
enum Existence {
    No,
    /// A create call may yet take effect.
    Maybe,
    Yes,
}

impl Keeper {
    pub fn new(
        services: Arc<Services>,
        events: Events,
        record: BuilderRecord,
        fate: Arc<Fate>,
        is_adopted: bool,
    ) -> Self {
        let vm =
            VmName { project: record.project.clone(), zone: record.placement.zone.clone(), name: record.name.clone() };
        let existence = match (&record.access, is_adopted) {
            (Some(_), _) => Existence::Yes,
            (None, true) => Existence::Maybe,
            (None, false) => Existence::No,
        };
        Self { services, events, record, vm, fate, existence }
    }

    /// `link` is given for a builder that was ready before a restart.
    pub async fn run(mut self, link: Option<Arc<dyn Link>>, runner: Option<Arc<Runner>>) {
        let span = info_span!("builder", builder = self.record.name, pool = self.record.pool);
        let life = async {
            let fate = self.fate.clone();
            let loss = tokio::select! {
                biased;
                loss = fate.lost() => loss,
                loss = self.serve(link, runner) => loss,
            };
            // The loop seals the fate, so that it never plans around a refusal before it has learnt from it.
            self.tell(BuilderNews::Lost(loss)).await;
            // Otherwise the next start could order it again, or give it a job while its delete is on the way.
            let _ = timeout(STORE_PATIENCE, fate.stored.cancelled()).await;
            Box::pin(self.remove(&fate.lost().await)).await;
            self.tell(BuilderNews::Gone).await;
        };
        life.instrument(span).await;
    }

    async fn serve(&mut self, link: Option<Arc<dyn Link>>, runner: Option<Arc<Runner>>) -> Loss {
        if let (Some(link), Some(access)) = (link, &self.record.access) {
            return self.watch(&*link, access, None).await;
        }
        let pool = runner.as_ref().and_then(|runner| runner.pool.as_ref());
        let (Some(runner), Some(pool)) = (&runner, pool.filter(|pool| pool.shape.project == self.record.project))
        else {
            return self.loss(LossKind::Retired, "was retired: its pool has left the config");
        };
        let booted = async {
            let mut began = Instant::now();
            let (vm, pool) = self.order(pool).await?;
            self.passed("create", &mut began).await;
            self.boot(&vm, runner, &pool).await
        };
        // Boxed, so that its memory goes when the boot is over. So is every other large and passing step.
        match Box::pin(booted).await {
            Ok((access, link, connection)) => {
                self.tell(BuilderNews::Ready(access.clone(), link.clone())).await;
                self.watch(&*link, &access, Some(connection)).await
            }
            Err(loss) => loss,
        }
    }

    async fn tell(&self, news: BuilderNews) {
        self.events.send(Event::Builder { name: self.record.name.clone(), news }).await;
    }

    /// Ends a phase of the boot, and begins the next.
    async fn passed(&self, phase: &'static str, began: &mut Instant) {
        self.tell(BuilderNews::Passed(phase, std::mem::replace(began, Instant::now()).elapsed())).await;
    }

    fn loss(&self, kind: LossKind, cause: impl Into<String>) -> Loss {
        Loss { kind, cause: cause.into(), at: self.services.now() }
    }

    /// The cloud's word on a VM that should be running: `None` if it is.
    async fn verdict(&self, instance_id: u64) -> Result<Option<Loss>, CloudError> {
        let cause = match self.services.cloud.get(&self.vm).await?.map(|vm| vm.power) {
            Some(Power::Starting | Power::Running) => return Ok(None),
            Some(Power::Stopping | Power::Stopped) => "was stopped",
            None => "was deleted",
        };
        Ok(Some(match timeout(INQUEST_TIMEOUT, self.services.cloud.preempted_at(&self.vm, instance_id)).await {
            Ok(Ok(Some(at))) => going_down(true, at),
            Ok(Ok(None)) => self.loss(LossKind::Vanished, cause),
            _ if self.record.placement.spot => {
                self.loss(LossKind::Vanished, format!("{cause}, and probably preempted"))
            }
            _ => self.loss(LossKind::Vanished, cause),
        }))
    }

    /// The outer error means that the operation could not be followed. The caller sets the deadline.
    async fn follow(&self, operation: &Operation) -> Result<Result<(), CloudError>, CloudError> {
        let mut backoff = self.services.backoff(500, 10);
        loop {
            match self.services.cloud.outcome(operation).await {
                Ok(Progress::Done) => return Ok(Ok(())),
                Ok(Progress::Failed(error)) => return Ok(Err(error)),
                Ok(Progress::Pending) => sleep(Duration::from_secs(1)).await,
                Err(error) if error.is_worth_repeating() => backoff.wait().await,
                Err(error) => return Err(error),
            }
        }
    }
}
