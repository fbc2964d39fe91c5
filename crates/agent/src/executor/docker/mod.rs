//! The Docker executor. A job has one helper container, one container of its own image that is
//! started once for each script, and its services.

mod admission;
mod container_spec;
mod deaths;
mod engine;
mod helper;
mod job_container;
mod network;
mod overlap;
mod platform;
mod private_images;
mod provision;
mod pull;
mod services;
mod volumes;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use admission::Admitted;
use anyhow::Context as _;
use async_trait::async_trait;
use bollard::models::ImageInspect;
use container_spec::Blueprint;
use deaths::Deaths;
use engine::Engine;
pub use engine::{connect, sweep};
use helper::Helper;
use job_container::JobContainer;
pub use network::MTU_OPTION;
pub use private_images::PrivateImages;
use private_images::Reader;
use provision::{Provided, Provision};
pub use pull::{Pull, runner_policies};
use services::Running;
use spotrunner_job::{DockerSettings, Failure, ImageName, ImageRole, PullPolicy};
use tokio::task::JoinSet;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
pub use volumes::KEPT_VOLUME_PREFIX;

use super::{Context, Executor, Lifeline, Stop};
use crate::{fault::Fault, log::LogWriter, task::Work};

const KILLED: &str = "its services were killed before its script began";
const RESTARTED: &str = "Docker was restarted, or the job's containers were stopped from outside";

pub struct Containers {
    context: Arc<Context>,
    settings: DockerSettings,
    engine: Option<Arc<Engine>>,
    has_failed_providing: CancellationToken,
    providing: Option<AbortOnDropHandle<Result<Provided, Fault>>>,
    /// Written to before the images were known. Docker seeds only an empty volume, so these go unless no image would.
    unproven_volumes: Vec<volumes::NewVolume>,
    helper: Option<Helper>,
    job: Option<JobContainer>,
    files_owner: Option<(u32, u32)>,
    service_logs: JoinSet<()>,
    deaths: Deaths,
    /// The job has services that a script may yet need.
    awaits_services: bool,
    lifeline: Option<Lifeline>,
}

impl Containers {
    pub fn new(context: Arc<Context>, settings: DockerSettings) -> Self {
        let service_logs = JoinSet::new();
        Self {
            context,
            settings,
            engine: None,
            has_failed_providing: CancellationToken::new(),
            providing: None,
            unproven_volumes: Vec::new(),
            helper: None,
            job: None,
            files_owner: None,
            service_logs,
            deaths: Deaths::default(),
            awaits_services: false,
            lifeline: None,
        }
    }

    /// Not before the script: until then the job may get a new agent, whose containers have the same label.
    fn tie_to_agent(&mut self) -> anyhow::Result<()> {
        if self.lifeline.is_none() {
            let (program, settings) = (&self.context.program, &self.settings);
            let mut command = vec![OsString::from(&program.path)];
            command.extend(program.prefix.iter().cloned());
            command.extend(["sweep".into(), self.context.job.unique_name().into()]);
            command.extend(settings.host.iter().map(|host| format!("--host={host}").into()));
            command.extend(settings.volume_keep.then(|| "--keep-volumes".into()));
            self.lifeline = Some(Lifeline::new(command).context("starting /bin/sh")?);
        }
        Ok(())
    }
}

#[async_trait]
impl Executor for Containers {
    fn name(&self) -> &'static str {
        "docker"
    }

    async fn prepare(&mut self, may_overlap: bool) -> Result<(), Fault> {
        let (context, settings) = (&self.context, &self.settings);
        let (job, log) = (&context.job, &context.log);
        let image = admission::admit(job, settings, job.image(settings), ImageRole::Job, log)?;
        let services = services::plan(job, settings, log)?;
        log.line(format_args!("Using Docker executor with image {} ...", image.image.name));
        let engine = Engine::new(connect(settings).await?, job, settings, context.meter.clone());
        let engine = &*self.engine.insert(Arc::new(engine));
        let overlaps = async { Ok(may_overlap && overlap::is_worthwhile(engine, job, &image, &services).await) };
        let (overlaps, ()) = tokio::try_join!(overlaps, engine.remove_leftovers())?;
        if settings.mac_address.is_some() && engine.docker.client_version().minor_version < 44 {
            log.warning("The runner's `mac_address` is ignored, since it needs Docker 25 or later");
        }

        let making = volumes::create(engine, context, settings, overlaps);
        let (volumes, ()) = tokio::try_join!(making, network::create(engine, context, settings))?;
        let is_runners_own =
            |path: &PathBuf| [job.folders.builds.as_str(), "/cache"].map(Path::new).contains(&path.as_path());
        let has_only_runners_own = volumes.provided.iter().all(is_runners_own);
        let (overlaps, helper_is_set_up) = (overlaps && has_only_runners_own, CancellationToken::new());
        self.unproven_volumes = if overlaps { volumes.new } else { Vec::new() };
        let provision = Provision {
            engine: engine.clone(),
            context: context.clone(),
            settings: settings.clone(),
            binds: volumes.binds.clone(),
            may_precede_helper: services.is_empty() && has_only_runners_own,
            helper_is_set_up: helper_is_set_up.clone(),
            new_volumes: self.unproven_volumes.clone(),
            image,
            services,
        };
        let failure = self.has_failed_providing.clone();
        let providing = async move { provision.run().await.inspect_err(|_| failure.cancel()) };
        let providing = AbortOnDropHandle::new(tokio::spawn(providing));

        let blueprint = Blueprint { context, settings, binds: volumes.binds };
        let spec = blueprint.helper(&helper_image(engine, context, settings).await?);
        let helper = self.helper.insert(Helper::start(engine, spec).await?);
        helper.remember(context.task_line(Work::SetUp(volumes.provided.clone())));
        helper.run(context, Work::SetUp(volumes.provided)).await?;
        helper_is_set_up.cancel();
        self.providing = Some(providing);
        if overlaps {
            log.line("Getting the job's files while its images are pulled");
            return Ok(());
        }
        self.finish_preparing().await.map(drop)
    }

    fn failure_in_background(&self) -> CancellationToken {
        self.has_failed_providing.clone()
    }

    fn is_preparing(&self) -> bool {
        self.providing.is_some()
    }

    async fn finish_preparing(&mut self) -> Result<bool, Fault> {
        let Some(providing) = self.providing.take() else { return Ok(true) };
        let Provided { container, image, running, is_unseeded } =
            providing.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
        let engine = self.engine.clone().context("the job has no Docker")?;
        if is_unseeded {
            return Ok(self.tear_down().await.map(|()| false)?);
        }
        self.unproven_volumes.clear();
        let (context, settings) = (&self.context, &self.settings);
        if context.job.debugs("CI_DEBUG_SERVICES") {
            running.iter().for_each(|it| drop(self.service_logs.spawn(it.follow_log(&engine, &context.log))));
        }
        let helper = self.helper.as_mut().context("the job has no helper")?;
        services::await_ports(&engine, context, settings, helper, &running).await?;
        self.awaits_services = !running.is_empty();
        // The wait for their ports has named those that exited at once.
        let is_unnamed = |service: &Running| service.address.is_some() || settings.wait_for_services_timeout < 0;
        running.into_iter().filter(is_unnamed).for_each(|service| self.deaths.watch(service, &engine, context));
        if context.job.flag("FF_DISABLE_UMASK_FOR_DOCKER_EXECUTOR") {
            self.files_owner = Some(container.user_ids(&engine, &image).await?);
        }
        self.job = Some(container);
        Ok(true)
    }

    async fn work(&mut self, work: Work) -> Result<i32, Fault> {
        let (engine, helper) = self.engine.as_ref().zip(self.helper.as_mut()).context("the job has no helper")?;
        match helper.run(&self.context, work.clone()).await {
            Ok(code) => return Ok(code),
            Err(error) => self.context.log.warning(format_args!("{error:#}")),
        }
        if self.providing.is_some() {
            return Err(Fault { is_jobs_own: self.context.explain_kill(), ..Fault::new(Failure::System, RESTARTED) });
        }
        helper.replace(engine).await?;
        if std::mem::take(&mut self.awaits_services) {
            if self.context.explain_kill() {
                return Err(Fault { is_jobs_own: true, ..Fault::new(Failure::System, KILLED) });
            }
            if !engine.restores_live().await {
                return Err(Fault::new(Failure::System, RESTARTED));
            }
        }
        self.context.log.line("Going on in a new helper container");
        Ok(helper.run(&self.context, work).await?)
    }

    async fn confirm_start(&mut self) -> Result<(), Fault> {
        self.job.as_mut().context("the job has no container")?.confirm_start().await
    }

    fn files_owner(&self) -> Option<(u32, u32)> {
        self.files_owner
    }

    async fn script(&mut self, text: &str, stop: &Stop) -> Result<i32, Fault> {
        self.tie_to_agent()?;
        self.awaits_services = false;
        let (engine, container) = self.engine.as_ref().zip(self.job.as_mut()).context("the job has no container")?;
        let code = container.run(engine, &self.context, text, stop).await?;
        // A script that Docker's restart has killed exits as any other, but the helper does not end by itself.
        if let Some(helper) = self.helper.as_mut().filter(|_| code != 0 && !stop.asked.is_cancelled())
            && !self.context.explain_kill()
            && !helper.is_running(engine).await
            && !engine.restores_live().await
        {
            return Err(Fault::new(Failure::System, RESTARTED));
        }
        Ok(code)
    }

    async fn end_services(&mut self) {
        self.providing = None;
        self.deaths.end().await;
    }

    async fn hold(&mut self) -> anyhow::Result<()> {
        let (engine, container) = self.engine.as_ref().zip(self.job.as_ref()).context("the job has no container")?;
        container.hold(engine).await
    }

    fn can_work(&self) -> bool {
        self.helper.is_some()
    }

    async fn tear_down(&mut self) -> anyhow::Result<()> {
        self.service_logs.shutdown().await;
        (self.helper, self.providing) = (None, None);
        if let Some(engine) = &self.engine {
            engine.remove_all().await?;
            volumes::remove(engine, &self.unproven_volumes).await?;
            self.unproven_volumes.clear();
        }
        self.lifeline.take().into_iter().for_each(Lifeline::dismiss);
        Ok(())
    }
}

async fn helper_image(engine: &Engine, context: &Context, settings: &DockerSettings) -> Result<ImageInspect, Fault> {
    let (name, mut policies) = (context.job.helper_image(settings), runner_policies(settings));
    // The default is a release, which never changes.
    if (context.helper_is_fresh || settings.helper_image.is_none()) && policies != [PullPolicy::Never] {
        policies = vec![PullPolicy::IfNotPresent];
    }
    let login = context.assignment.registry_logins.get(&name);
    pull_and_keep(engine, context, Pull { name: &name, policies: &policies, platform: None, login }, None).await
}

/// Docker would let an image be pruned until it has a container.
async fn pull_and_keep(
    engine: &Engine,
    context: &Context,
    pull: Pull<'_>,
    reader: Option<Reader<'_>>,
) -> Result<ImageInspect, Fault> {
    let repository = ImageName::new(pull.name).location();
    context.claim(&repository).await;
    let image = pull.run_for(reader, &engine.docker, &|line| context.log.line(line)).await?;
    if let Some((lease, id)) = context.lease.as_ref().zip(image.id.as_ref()) {
        lease.claim.narrow(&repository, id).await;
    }
    Ok(image)
}
