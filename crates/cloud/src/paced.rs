//! The one door to the cloud: paces calls per project, slows all of them when Google says so, and
//! gives each a deadline.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use chrono::{DateTime, Utc};
use spotrunner_metrics::Metrics;
use spotrunner_pacing::{Backoff, RateLimit};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{
    AgentMark, Cloud, CloudError, Console, Operation, OperationState, Order, Shape, Survey, Throttle, Vm, VmName,
};

/// 1,200 calls a minute, below Compute Engine's usual quota of 1,500.
const SPACING: Duration = Duration::from_millis(50);
/// A quiet spell earns this much credit, which lets a burst of creates leave at once.
const CREDIT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Google holds a wait for up to two minutes, and a list may have many pages.
const LONG_CALL_TIMEOUT: Duration = Duration::from_secs(150);

pub struct Paced {
    cloud: Arc<dyn Cloud>,
    metrics: Metrics,
    gates: Mutex<(BTreeMap<String, Arc<Gate>>, fastrand::Rng)>,
    /// By pool.
    throttles: Mutex<BTreeMap<String, (Throttle, RateLimit)>>,
}

struct Gate {
    turn: tokio::sync::Mutex<()>,
    pace: Mutex<Pace>,
}

struct Pace {
    rate: RateLimit,
    /// Set while rate-limited, when calls leave one at a time.
    closed_until: Option<Instant>,
    backoff: Backoff,
}

impl Gate {
    async fn pass(&self) {
        let _turn = self.turn.lock().await;
        let opens = {
            let pace = self.pace();
            pace.closed_until.unwrap_or_else(|| pace.rate.opens_at())
        };
        if opens > Instant::now() {
            sleep_until(opens).await;
        }
        let mut pace = self.pace();
        pace.rate.spend();
        if pace.closed_until.is_some() {
            pace.closed_until = Some(Instant::now() + pace.backoff.pause());
        }
    }

    fn note(&self, rate_limited: bool) {
        let mut pace = self.pace();
        if !rate_limited {
            pace.closed_until = None;
            pace.backoff.reset();
        } else if pace.closed_until.is_none() {
            pace.closed_until = Some(Instant::now() + pace.backoff.pause());
        }
    }

    fn pace(&self) -> std::sync::MutexGuard<'_, Pace> {
        self.pace.lock().expect("nothing panics under this lock")
    }
}

impl Paced {
    pub fn new(cloud: Arc<dyn Cloud>, metrics: Metrics, random: fastrand::Rng) -> Self {
        Self { cloud, metrics, gates: Mutex::new((BTreeMap::new(), random)), throttles: Mutex::default() }
    }

    /// Books the pool's next turn to ask for a VM.
    fn turn(&self, pool: &str, throttle: Throttle) -> Instant {
        let mut throttles = self.throttles.lock().expect("nothing panics under this lock");
        throttles.retain(|id, (known, rate)| !rate.is_rested() && (id != pool || *known == throttle));
        let spacing = Duration::from_secs(1) / throttle.per_second;
        let new = || (throttle, RateLimit::new(spacing, spacing * (throttle.burst - 1)));
        let (_, rate) = throttles.entry(pool.into()).or_insert_with(new);
        let turn = rate.opens_at();
        rate.spend();
        turn
    }

    fn gate(&self, project: &str) -> Arc<Gate> {
        let (gates, random) = &mut *self.gates.lock().expect("nothing panics under this lock");
        let new_gate = || {
            let backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(4), random.fork());
            let pace = Pace { rate: RateLimit::new(SPACING, CREDIT), closed_until: None, backoff };
            Arc::new(Gate { turn: tokio::sync::Mutex::default(), pace: Mutex::new(pace) })
        };
        gates.entry(project.into()).or_insert_with(new_gate).clone()
    }

    async fn call<T>(
        &self,
        method: &str,
        project: &str,
        call: impl Future<Output = Result<T, CloudError>>,
    ) -> Result<T, CloudError> {
        let gate = self.gate(project);
        gate.pass().await;
        let limit = if matches!(method, "wait" | "list") { LONG_CALL_TIMEOUT } else { CALL_TIMEOUT };
        let late = || CloudError::Unanswered(format!("Compute Engine did not answer within {} s", limit.as_secs()));
        let result = timeout(limit, call).await.unwrap_or_else(|_| Err(late()));
        gate.note(matches!(result, Err(CloudError::RateLimited(_))));
        if matches!(result, Err(CloudError::Unauthenticated(_))) {
            self.cloud.forget_credentials();
        }
        let label = result.as_ref().map_or_else(CloudError::label, |_| "ok");
        self.metrics.api_calls.with_label_values(&["compute", method, label]).inc();
        result
    }
}

#[async_trait]
impl Cloud for Paced {
    async fn create(&self, order: &Order) -> Result<Option<Operation>, CloudError> {
        if let Some(throttle) = order.shape.throttle {
            sleep_until(self.turn(&order.pool, throttle)).await;
        }
        self.call("insert", &order.vm.project, self.cloud.create(order)).await
    }

    async fn delete(&self, vm: &VmName) -> Result<Option<Operation>, CloudError> {
        self.call("delete", &vm.project, self.cloud.delete(vm)).await
    }

    async fn stop(&self, vm: &VmName) -> Result<(), CloudError> {
        self.call("stop", &vm.project, self.cloud.stop(vm)).await
    }

    async fn outcome(&self, operation: &Operation) -> Result<OperationState, CloudError> {
        self.call("wait", &operation.vm.project, self.cloud.outcome(operation)).await
    }

    async fn get(&self, vm: &VmName) -> Result<Option<Vm>, CloudError> {
        self.call("get", &vm.project, self.cloud.get(vm)).await
    }

    async fn list(&self, project: &str, manager_id: &str) -> Result<Vec<Vm>, CloudError> {
        self.call("list", project, self.cloud.list(project, manager_id)).await
    }

    async fn published_keys(&self, vm: &VmName) -> Result<Vec<String>, CloudError> {
        self.call("host_keys", &vm.project, self.cloud.published_keys(vm)).await
    }

    async fn agent_mark(&self, vm: &VmName) -> Result<AgentMark, CloudError> {
        self.call("agent_mark", &vm.project, self.cloud.agent_mark(vm)).await
    }

    async fn console(&self, vm: &VmName, start: i64) -> Result<Console, CloudError> {
        self.call("console", &vm.project, self.cloud.console(vm, start)).await
    }

    async fn preempted_at(&self, vm: &VmName, instance_id: u64) -> Result<Option<DateTime<Utc>>, CloudError> {
        self.call("preemption", &vm.project, self.cloud.preempted_at(vm, instance_id)).await
    }

    async fn survey(&self, shape: &Shape) -> Result<Survey, CloudError> {
        self.call("image", &shape.project, self.cloud.survey(shape)).await
    }

    fn fall_back_on_key(&self, project: &str, key_file: &std::path::Path) {
        self.cloud.fall_back_on_key(project, key_file);
    }

    fn use_credentials_of(&self, shape: &Shape) {
        self.cloud.use_credentials_of(shape);
    }
}
