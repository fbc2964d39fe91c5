//! A job from start to finish, stage by stage.

mod docker_watch;
mod holding;
mod limits;
mod measuring;
mod orders;
mod preparation;
mod transfers;

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use docker_watch::DockerWatch;
use limits::Limits;
pub use orders::Orders;
use spotrunner_job::{Failure, GitStrategy};
use spotrunner_protocol::{Cancel, Grant, JobStage};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    executor,
    executor::{Context, Executor, Stop},
    fault::Fault,
    host::Notice,
    log::{Log, LogWriter},
    script,
    task::{Repository, Work, exit},
};

const AFTER_SCRIPT_LIMIT: Duration = Duration::from_secs(300);
/// For the small tasks that run even when the job's time is up.
const CHORE_LIMIT: Duration = Duration::from_secs(60);
const LONGEST_SETBACK: usize = 300;
/// What git exits with when it gives up.
const GIT_FATAL: i32 = 128;

pub struct Stages {
    context: Arc<Context>,
    log: Log,
    executor: Box<dyn Executor>,
    limits: Limits,
    orders: Arc<Orders>,
    notice: Notice,
    /// Until then, a graceful cancel has nothing to be gentle with.
    script_began: bool,
    /// The job has failed, and its containers are kept for this long.
    held_for: Option<Duration>,
    /// What is under way before the script, as a setback names it.
    step: &'static str,
    docker: DockerWatch,
    began: DateTime<Utc>,
}

impl Stages {
    pub fn new(context: Context, orders: Arc<Orders>, notice: Notice) -> Self {
        let context = Arc::new(context);
        let limits = Limits::new(context.assignment.time_left, &context.job, orders.clone());
        let (log, executor) = (context.log.clone(), executor::for_job(&context));
        let docker = DockerWatch::start(context.clone(), orders.clone());
        Self {
            context,
            log,
            executor,
            limits,
            orders,
            notice,
            script_began: false,
            held_for: None,
            step: "preparing",
            docker,
            began: Utc::now(),
        }
    }

    pub async fn run(&mut self) -> Result<(), Fault> {
        self.start_meter();
        self.introduce();
        let result = self.build().await;
        // Begun even if Docker is lost, since that ends the watches.
        tokio::select! {
            biased;
            () = self.executor.end_services() => {}
            () = self.docker.lost.cancelled() => {}
        }
        // Unlike the explanation, the last line gets past `output_limit`.
        let result = result.map_err(|fault| match self.context.explain_kill() {
            true => Fault { message: format!("{}; the builder ran out of memory", fault.message), ..fault },
            false => fault,
        });
        // A breakdown while cleaning up is no cause of an earlier failure, but it is why a stop took so long.
        let was_stopped = result.as_ref().is_err_and(|fault| fault.reason == Failure::Canceled);
        let breakdown = self.orders.breakdown();
        self.held_for = self.hold(&result).await;
        if self.held_for.is_none() {
            self.clean_up().await;
        }
        self.docker.end();
        let breakdown = if was_stopped { self.orders.breakdown() } else { breakdown };
        result.map_err(|fault| breakdown.unwrap_or(fault))
    }

    /// The masked cause, if the job that ended with this fault should try another builder.
    pub fn setback(&self, fault: &Fault) -> Option<String> {
        let may_move = self.context.assignment.may_move && !self.script_began;
        let is_setback = may_move && !fault.is_jobs_own && !self.limits.has_ended(Cancel::Graceful);
        is_setback
            .then(|| self.log.masks().excerpt(&format!("{} failed: {}", self.step, fault.message), LONGEST_SETBACK))
    }

    /// Slow, and so done after the result is sent.
    pub async fn tear_down(&mut self) -> anyhow::Result<()> {
        self.end_hold().await;
        self.executor.tear_down().await
    }

    async fn build(&mut self) -> Result<(), Fault> {
        self.prepare(true).await?;
        let failure = self.executor.failure_in_background();
        let mut result = failure.run_until_cancelled(self.get_inputs()).await.unwrap_or(Ok(()));
        if result.is_ok() && !self.finish_preparing().await? {
            self.prepare(false).await?;
            result = self.get_inputs().await;
        }
        if result.is_ok() {
            result = self.ready_container().await;
        }
        if result.is_ok() {
            result = self.run_scripts().await;
            self.context.meter.set_in_script(false);
        }
        if let Err(fault) = &result {
            let is_final = fault.reason == Failure::System || fault.reason == Failure::Timeout && !self.script_began;
            if is_final || self.is_over() || self.notice.is_going_down().await {
                return result;
            }
            if fault.reason == Failure::Script {
                self.chore(Work::ReportFullDisk).await;
            }
            if self.setback(fault).is_some() || self.is_outgrown(fault) && self.context.assignment.sizing.may_rerun {
                return result;
            }
        }
        let saved = self.save_caches(result.is_ok()).await;
        let uploaded = self.upload_artifacts(result.is_ok()).await;
        result.and(saved).and(uploaded)
    }

    async fn get_inputs(&mut self) -> Result<(), Fault> {
        self.step = "getting the sources";
        self.get_sources().await?;
        self.step = "restoring the cache";
        self.restore_caches().await?;
        self.step = "downloading artifacts";
        self.download_artifacts().await
    }

    async fn ready_container(&mut self) -> Result<(), Fault> {
        self.step = "starting the job's container";
        if let Some((uid, gid)) = self.executor.files_owner() {
            self.work(Work::HandOver { uid, gid }).await?;
        }
        // After the grant it is too late to move.
        if self.context.assignment.may_move {
            self.limits.bound(&None, Cancel::Graceful, self.executor.confirm_start()).await?;
        }
        Ok(())
    }

    async fn get_sources(&mut self) -> Result<(), Fault> {
        let _section = self.log.section(JobStage::GetSources, "Getting source from Git repository");
        let context = self.context.clone();
        let job = &context.job;
        let (first, later) = (script::get_sources(job, false)?, script::get_sources(job, true)?);
        let limit = self.limits.stage("get_sources_timeout", job.settings.get_sources_timeout);
        let first = match self.caches_to_fetch_ahead().filter(|_| limit.is_none()) {
            Some(caches) => Work::ScriptBesideFetch(first, caches),
            None => Work::Script(first),
        };
        let later = Work::Script(later);
        let mut result = self.attempt("GET_SOURCES_ATTEMPTS", &limit, first, later.clone()).await;
        let Some(url) = script::remote(job).ok().filter(|url| matches!(url.scheme(), "http" | "https")) else {
            return result;
        };
        let deadline = Instant::now() + context.outage;
        while result.as_ref().is_err_and(|fault| fault.exit_code == Some(GIT_FATAL)) {
            let repository = Repository {
                url: url.to_string(),
                token: job.payload.token.clone(),
                tls: context.assignment.builder_tls(),
                patience: deadline - Instant::now(),
                may_move: context.assignment.may_move,
            };
            let awaiting = self.executor.work(Work::AwaitServer(repository));
            result = match u8::try_from(self.limits.bound(&limit, Cancel::Graceful, awaiting).await?) {
                Ok(exit::OUTAGE_IS_OVER) if Instant::now() < deadline + context.outage => {
                    self.attempt("GET_SOURCES_ATTEMPTS", &limit, later.clone(), later.clone()).await
                }
                // Something answers, so the builder is not at fault.
                Ok(exit::OUTAGE | exit::OUTAGE_IS_OVER) => Err(Fault { is_jobs_own: true, ..transfers::outage() }),
                Ok(exit::UNREACHABLE) => Err(transfers::outage()),
                _ => break,
            };
        }
        result
    }

    async fn run_scripts(&mut self) -> Result<(), Fault> {
        let context = self.context.clone();
        let job = &context.job;
        self.limits.bound(&None, Cancel::Graceful, self.orders.permission(Grant::Script)).await?;
        self.script_began = true;
        context.meter.set_in_script(true);
        if job.payload.policy_options.execution_policy_job {
            self.log.line(format_args!("This job comes from the policy {:?}", job.payload.policy_options.policy_name));
        }

        let limit = self.limits.by_variable(job, "RUNNER_SCRIPT_TIMEOUT", None, &self.log);
        let mut result = Ok(());
        for step in job.payload.main_steps() {
            let name = format!("step_{}", step.name.to_lowercase());
            let _section = self.log.named_section(
                JobStage::StepScript,
                &name,
                &format!("Executing \"{name}\" stage of the job script"),
            );
            result = self.script(&script::main_step(job, step), &limit, Cancel::Graceful).await;
            if result.is_err() {
                break;
            }
        }

        let status = match result.as_ref().map_err(|fault| fault.reason) {
            Ok(()) => "success",

            Err(Failure::Canceled) => "canceled",
            Err(Failure::Timeout) => "timedout",
            Err(_) => "failed",
        };
        context.status.get_or_init(|| status);
        let Some(step) = job.payload.after_script() else { return result };
        if result.is_err() && (self.is_over() || self.notice.is_going_down().await) {
            return result;
        }
        let _section = self.log.section(JobStage::AfterScript, "Running after_script");
        let limit = self.limits.by_variable(job, "RUNNER_AFTER_SCRIPT_TIMEOUT", Some(AFTER_SCRIPT_LIMIT), &self.log);
        match self.script(&script::after_script(job, step, status), &limit, Cancel::Abort).await {
            Err(fault) if !self.is_over() && job.variables.boolean("AFTER_SCRIPT_IGNORE_ERRORS") != Some(false) => {
                self.log.warning(format_args!("after_script failed, which does not affect the job: {}", fault.message));
                result
            }
            after => result.and(after),
        }
    }

    async fn clean_up(&mut self) {
        if self.executor.can_work() {
            let _section = self
                .log
                .section(JobStage::CleanupFileVariables, "Cleaning up project directory and file based variables");
            let strategy =
                Some(self.context.job.git_strategy()).filter(|_| self.context.job.flag("FF_ENABLE_JOB_CLEANUP"));
            if strategy == Some(GitStrategy::Fetch) {
                self.chore(Work::Script(script::clean_checkout(&self.context.job))).await;
            }
            let project_too = matches!(strategy, Some(GitStrategy::Clone | GitStrategy::Empty));
            self.chore(Work::CleanUp { project_too }).await;
        }
    }

    /// Runs the author's commands. They are stopped gently, and the cause of that decides the result.
    async fn script(&mut self, text: &str, limit: &limits::Limit, stopped_by: Cancel) -> Result<(), Fault> {
        let stop = Stop::default();
        let mut running = self.executor.script(text, &stop);
        let cause = tokio::select! {
            biased;
            cause = self.limits.interruption(limit, stopped_by) => cause,
            code = &mut running => return Fault::unless_zero(code?),
        };
        if self.docker.lost.is_cancelled() {
            return Err(cause);
        }
        self.log.warning(format_args!("Stopping the script: {}", cause.message));
        stop.asked.cancel();
        let hurry = async {
            self.limits.interruption(&None, Cancel::Abort).await;
            stop.urgent.cancel();
            sleep(CHORE_LIMIT).await;
        };
        tokio::select! {
            _ = running => {}
            () = hurry => {}
            () = self.docker.lost.cancelled() => {}
        }
        Err(cause)
    }

    async fn work(&mut self, work: Work) -> Result<(), Fault> {
        Fault::unless_zero(self.limits.bound(&None, self.ended_by(), self.executor.work(work)).await?)
    }

    /// Does `first`, and then `later` as often as it fails and `variable` allows.
    async fn attempt(&mut self, variable: &str, limit: &limits::Limit, first: Work, later: Work) -> Result<(), Fault> {
        let (pauses, executor, log) = (self.context.job.retry_pauses(variable), &mut self.executor, &self.log);
        let attempts = async {
            let mut code = executor.work(first).await?;
            for pause in pauses {
                if code == 0 {
                    break;
                }
                log.warning(format_args!("That failed. Trying again in {} s, as {variable} allows.", pause.as_secs()));
                sleep(pause).await;
                code = executor.work(later.clone()).await?;
            }
            Fault::unless_zero(code)
        };
        self.limits.bound(limit, Cancel::Graceful, attempts).await
    }

    async fn chore(&mut self, work: Work) {
        let chore = timeout(CHORE_LIMIT, self.executor.work(work));
        if let Some(Ok(Err(fault))) = self.docker.lost.run_until_cancelled(chore).await {
            self.log.warning(fault.message);
        }
    }

    fn ended_by(&self) -> Cancel {
        if self.script_began { Cancel::Abort } else { Cancel::Graceful }
    }

    fn is_over(&self) -> bool {
        self.limits.has_ended(self.ended_by()) || self.orders.breakdown().is_some()
    }
}
