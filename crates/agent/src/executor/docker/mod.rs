//! The Docker executor. A job has one helper container, one container of its own image that is
//! started once for each script, and its services.

mod admission;
mod container_spec;
mod deaths;
mod engine;
mod helper;
mod job_container;
mod network;
mod platform;
mod private_images;
mod pull;
mod services;
mod volumes;

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
};

use admission::{Admitted, Role};
use anyhow::Context as _;
use async_trait::async_trait;
use bollard::models::ImageInspect;
use container_spec::Blueprint;
use deaths::Deaths;
use engine::Engine;
pub use engine::{connect, sweep};
use futures::future::try_join_all;
use helper::Helper;
use job_container::JobContainer;
pub use network::MTU_OPTION;
pub use private_images::PrivateImages;
use private_images::Reader;
pub use pull::{Pull, runner_policies};
use services::Running;
use spotrunner_job::{DockerSettings, Failure, ImageName, PullPolicy};
use tokio::task::JoinSet;
pub use volumes::KEPT_VOLUME_PREFIX;

use super::{Context, Executor, Lifeline, Stop};
use crate::{fault::Fault, log::LogWriter, task::Work};

const KILLED: &str = "its services were killed before its script began";
const RESTARTED: &str = "Docker was restarted, or the job's containers were stopped from outside";

pub struct Containers {
    context: Arc<Context>,
    settings: DockerSettings,
    engine: Option<Engine>,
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

    async fn prepare(&mut self) -> Result<(), Fault> {
        let (context, settings) = (&*self.context, &self.settings);
        let (job, log) = (&context.job, &context.log);
        let image = admission::admit(job, settings, job.image(settings), Role::Job, log)?;
        let services = services::plan(job, settings, log)?;
        log.line(format_args!("Using Docker executor with image {} ...", image.image.name));
        let engine = &*self.engine.insert(Engine::new(connect(settings).await?, job, settings, context.meter.clone()));
        engine.remove_leftovers().await?;
        if settings.mac_address.is_some() && engine.docker.client_version().minor_version < 44 {
            log.warning("The runner's `mac_address` is ignored, since it needs Docker 25 or later");
        }

        let (volumes, ()) =
            tokio::try_join!(volumes::create(engine, context, settings), network::create(engine, context, settings))?;
        let blueprint = Blueprint { context, settings, binds: volumes.binds };
        let start_helper = async {
            let image = helper_image(engine, context, settings).await?;
            Ok::<_, Fault>(Helper::start(engine, blueprint.helper(&image)).await?)
        };
        let create = async |images: &[ImageInspect], hosts| {
            let inspected = &images[images.len() - 1];
            let spec = blueprint.job(&image, inspected, hosts)?;
            JobContainer::create(engine, job, spec, inspected, image.image.docker_option("platform")).await
        };
        let wanted: Vec<_> = services.iter().map(|service| &service.admitted).chain([&image]).collect();
        // The job's container must be told its services' addresses. And a volume over one of its image's own
        // folders takes that folder's mode only if the helper has been there first.
        let is_runners_own =
            |path: &PathBuf| [job.folders.builds.as_str(), "/cache"].map(Path::new).contains(&path.as_path());
        let need_not_wait = services.is_empty() && volumes.provided.iter().all(is_runners_own);
        let pull_and_create = async {
            let images = pull_each_once(engine, context, &wanted).await?;
            let container = if need_not_wait { Some(create(&images, Vec::new()).await?) } else { None };
            Ok((images, container))
        };
        let (helper, (images, container)) = tokio::try_join!(start_helper, pull_and_create)?;
        let helper = self.helper.insert(helper);
        helper.remember(context.task_line(Work::SetUp(volumes.provided.clone())));
        helper.run(context, Work::SetUp(volumes.provided)).await?;

        let container = match container {
            Some(container) => container,
            None => {
                let running = services::start(engine, &blueprint, &services, &images).await?;
                if job.debugs("CI_DEBUG_SERVICES") {
                    running.iter().for_each(|service| drop(self.service_logs.spawn(service.follow_log(engine, log))));
                }
                let ports = services::await_ports(engine, context, settings, helper, &running);
                let (container, ()) = tokio::try_join!(create(&images, services::host_entries(job, &running)), ports)?;
                // The wait for their ports has named those that exited at once.
                let is_unnamed =
                    |service: &Running| service.address.is_some() || settings.wait_for_services_timeout < 0;
                running.into_iter().filter(is_unnamed).for_each(|it| self.deaths.watch(it, engine, &self.context));
                container
            }
        };
        if job.flag("FF_DISABLE_UMASK_FOR_DOCKER_EXECUTOR") {
            self.files_owner = Some(container.user_ids(engine, &images[images.len() - 1]).await?);
        }
        (self.job, self.awaits_services) = (Some(container), !services.is_empty());
        Ok(())
    }

    async fn work(&mut self, work: Work) -> Result<i32, Fault> {
        let (engine, helper) = self.engine.as_ref().zip(self.helper.as_mut()).context("the job has no helper")?;
        match helper.run(&self.context, work.clone()).await {
            Ok(code) => return Ok(code),
            Err(error) => self.context.log.warning(format_args!("{error:#}")),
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
        self.deaths.end().await;
    }

    fn can_work(&self) -> bool {
        self.helper.is_some()
    }

    async fn tear_down(&mut self) -> anyhow::Result<()> {
        self.service_logs.shutdown().await;
        self.helper = None;
        if let Some(engine) = &self.engine {
            engine.remove_all().await?;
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

/// One image for each of `wanted`, pulled side by side.
async fn pull_each_once(engine: &Engine, context: &Context, wanted: &[&Admitted]) -> Result<Vec<ImageInspect>, Fault> {
    let identity = |it: &Admitted| (it.image.name.clone(), it.image.docker_option("platform"), it.policies.clone());
    let mut distinct: Vec<_> = Vec::new();
    for identity in wanted.iter().map(|it| identity(it)) {
        if !distinct.contains(&identity) {
            distinct.push(identity);
        }
    }
    let project = context.job.payload.job_info.project_id;
    let reader = context.private_images.as_ref().map(|images| Reader { images, project });
    let pulls = distinct.iter().map(|(name, platform, policies)| async move {
        let login = context.assignment.registry_logins.get(name);
        let pull = Pull { name, policies, platform: platform.as_deref(), login };
        pull_and_keep(engine, context, pull, reader).await
    });
    let images = try_join_all(pulls).await?;
    let image_of =
        |it: &&Admitted| distinct.iter().position(|known| *known == identity(it)).map(|at| images[at].clone());
    Ok(wanted.iter().filter_map(image_of).collect())
}
