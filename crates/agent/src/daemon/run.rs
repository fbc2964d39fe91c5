//! One attempt at one job, which goes on whether or not a manager is watching.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock, atomic::Ordering},
    time::Duration,
};

use anyhow::anyhow;
use futures::FutureExt;
use spotrunner_job::{Assignment, DockerSettings, Failure, Job, Outcome};
use spotrunner_protocol::{Cancel, FromAgent, Progress, RunId};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Agent;
use crate::{
    executor::Context,
    fault::Fault,
    log::{Log, LogWriter, Spool},
    stages::{Orders, Stages},
    usage::Meter,
};

const DEFAULT_OUTPUT_LIMIT: u64 = 4096 * 1024;

pub struct Run {
    pub id: RunId,
    pub spool: Arc<Spool>,
    pub orders: Arc<Orders>,
    pub progress: watch::Sender<Progress>,
    /// `Finished`, once the whole log is in the spool.
    pub outcome: watch::Sender<Option<FromAgent>>,
    pub torn_down: CancellationToken,
}

impl Run {
    /// The `earlier` runs, which were never released, are ended first.
    pub fn start(agent: Arc<Agent>, id: RunId, assignment: Assignment, earlier: Vec<Arc<Run>>) -> Arc<Self> {
        let limit =
            Some(assignment.settings.output_limit_bytes).filter(|limit| *limit > 0).unwrap_or(DEFAULT_OUTPUT_LIMIT);
        let spool = Spool::new(&agent.options.dir, limit, assignment.log_bytes_used, assignment.log_style.timestamps);
        let run = Arc::new(Self {
            id,
            spool: Arc::new(spool),
            orders: Arc::default(),
            progress: watch::Sender::default(),
            outcome: watch::Sender::new(None),
            torn_down: CancellationToken::new(),
        });
        let running = run.clone();
        tokio::spawn(async move {
            let _torn_down = running.torn_down.clone().drop_guard();
            for earlier in earlier {
                earlier.orders.cancel(Cancel::Abort);
                earlier.torn_down.cancelled().await;
            }
            let performed = AssertUnwindSafe(running.perform(&agent, assignment)).catch_unwind().await;
            if let Err(error) = performed.unwrap_or_else(|_| Err(anyhow!("it ended in a panic"))) {
                eprintln!("job {}: {error:#}", id.job);
                agent.untidy.store(true, Ordering::Relaxed);
            }
            agent.warming.job_has_left(id);
        });
        run
    }

    /// Whether it would get anywhere without a manager.
    pub fn is_working(&self) -> bool {
        !self.torn_down.is_cancelled() && self.orders.asked.borrow().is_none()
    }

    /// Fails if something of the job is left on the host.
    async fn perform(&self, agent: &Agent, mut assignment: Assignment) -> anyhow::Result<()> {
        agent.own_host.iter().for_each(|host| host.seat(&mut assignment));
        let job = match Job::new(&assignment) {
            Ok(job) => job,
            Err(refusal) => {
                self.finish(agent, &Log::for_refusal(self.spool.clone(), &assignment), Err(refusal.into()), None).await;
                return Ok(());
            }
        };
        agent.warming.make_way_for(self.id, &job);
        let lease = match &agent.own_host {
            Some(host) => Some(Arc::new(host.lease(self.id, &job, &mut assignment.warnings).await)),
            None => None,
        };
        let log = Log::for_job(self.spool.clone(), self.progress.clone(), &job, &assignment);
        let helper_name = |docker: &Option<_>| docker.as_ref().and_then(DockerSettings::common_helper_image);
        let helper_is_fresh =
            helper_name(&agent.docker.borrow()).is_some_and(|it| Some(it) == helper_name(&job.settings.docker));
        let context = Context {
            job,
            assignment,
            log: log.clone(),
            meter: Meter::default(),
            program: agent.program.clone(),
            lease: lease.clone(),
            private_images: agent.is_shared().then(|| agent.private_images.clone()),
            helper_is_fresh,
            outage: Duration::from_secs(agent.options.outage_seconds),
            docker_patience: agent.docker_patience(),
            status: OnceLock::new(),
        };
        let mut stages = Stages::new(context, self.orders.clone(), agent.notice.clone());
        let warn = async {
            let mut notices = agent.notice.subscribe_to_long_notice();
            if let Ok(Some(length)) = notices.wait_for(Option::is_some).await.map(|length| *length) {
                let seconds = length.as_secs();
                log.warning(format_args!(
                    "Compute Engine preempts this builder in {seconds} s. The job has until then."
                ));
            }
            std::future::pending().await
        };
        let result = tokio::select! {
            result = AssertUnwindSafe(stages.run()).catch_unwind() => result,
            never = warn => never,
        };
        let panicked =
            |_| Err(Fault::new(Failure::System, "spotrunner's agent has a bug. Its agent.log has the details."));
        self.finish(agent, &log, result.unwrap_or_else(panicked), Some(&mut stages)).await;
        let torn_down = stages.tear_down().await;
        match lease {
            Some(lease) => torn_down.and(lease.end().await),
            None => torn_down,
        }
    }

    async fn finish(&self, agent: &Agent, log: &Log, result: Result<(), Fault>, stages: Option<&mut Stages>) {
        // The shutdown is the likely cause, and the manager may run the job again.
        if result.is_err() && agent.notice.is_going_down().await {
            return;
        }
        let (stages, failure, mut usage) = (stages.as_deref(), result.as_ref().err(), None);
        let is_outgrown = stages.zip(failure).is_some_and(|(stages, fault)| stages.is_outgrown(fault));
        let setback = stages.zip(failure).filter(|_| !is_outgrown).and_then(|(stages, fault)| stages.setback(fault));
        log.last_line(|log| {
            usage = stages.and_then(|stages| stages.sum_up(log)).map(Box::new);
            match failure {
                None => log.notice("Job succeeded"),
                Some(_) if is_outgrown => {}
                Some(fault) if setback.is_some() => {
                    log.warning(format_args!("The job cannot start on this builder: {}", fault.message));
                }
                Some(fault) => log.error(fault.last_line()),
            }
        });
        let outcome = failure.map_or(Outcome::Success, Fault::outcome);
        let (run, is_held) = (self.id, stages.is_some_and(Stages::is_held));
        self.outcome.send_replace(Some(FromAgent::Finished { run, outcome, setback, is_outgrown, is_held, usage }));
    }
}
