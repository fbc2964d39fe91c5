//! Pulls a job's images, starts its services and makes its container, each as soon as it can be done.

use std::sync::Arc;

use bollard::models::ImageInspect;
use futures::future::try_join_all;
use spotrunner_job::{DockerSettings, PullPolicy};
use tokio_util::sync::CancellationToken;

use super::{
    Admitted, Blueprint, Context, Engine, JobContainer, Pull, Reader, Running, overlap, pull_and_keep,
    services::{self, Service},
    volumes::NewVolume,
};
use crate::fault::Fault;

pub struct Provision {
    pub engine: Arc<Engine>,
    pub context: Arc<Context>,
    pub settings: DockerSettings,
    pub binds: Vec<String>,
    pub image: Admitted,
    pub services: Vec<Service>,
    /// Otherwise the containers wait. A volume over one of an image's own folders takes that folder's mode only if the
    /// helper has been there first.
    pub may_precede_helper: bool,
    pub helper_is_set_up: CancellationToken,
    /// Those that the helper is writing to meanwhile.
    pub new_volumes: Vec<NewVolume>,
}

pub struct Provided {
    pub container: JobContainer,
    pub image: ImageInspect,
    pub running: Vec<Running>,
    /// An image has files that Docker would have copied into one of the `new_volumes`, had it been empty.
    pub is_unseeded: bool,
}

impl Provision {
    pub async fn run(self) -> Result<Provided, Fault> {
        let Self { engine, context, settings, image, services, .. } = &self;
        let blueprint = Blueprint { context, settings, binds: self.binds.clone() };
        let start_services = async {
            let images = self.pull_each_once(&Vec::from_iter(services.iter().map(|it| &it.admitted))).await?;
            if !self.may_precede_helper {
                self.helper_is_set_up.cancelled().await;
            }
            let running = services::start(engine, &blueprint, services, &images).await?;
            let has_files = overlap::has_files_for(engine, &images, &self.new_volumes).await?;
            Ok::<_, Fault>((images, running, has_files))
        };
        let twin = services.iter().position(|service| identity(&service.admitted) == identity(image));
        let unless_twin = Vec::from_iter(Some(image).filter(|_| twin.is_none()));
        let ((images, running, service_has_files), pulled) =
            tokio::try_join!(start_services, self.pull_each_once(&unless_twin))?;
        let inspected = twin.map_or_else(|| pulled[0].clone(), |place| images[place].clone());
        let spec = blueprint.job(image, &inspected, services::host_entries(&context.job, &running))?;
        let (container, has_files) = tokio::try_join!(
            JobContainer::create(engine, &context.job, spec, &inspected, image.image.docker_option("platform")),
            overlap::has_files_for(engine, &pulled, &self.new_volumes)
        )?;
        Ok(Provided { container, image: inspected, running, is_unseeded: has_files || service_has_files })
    }

    /// One image for each of `wanted`, pulled side by side.
    async fn pull_each_once(&self, wanted: &[&Admitted]) -> Result<Vec<ImageInspect>, Fault> {
        let mut distinct: Vec<_> = Vec::new();
        for identity in wanted.iter().map(|it| identity(it)) {
            if !distinct.contains(&identity) {
                distinct.push(identity);
            }
        }
        let project = self.context.job.payload.job_info.project_id;
        let reader = self.context.private_images.as_ref().map(|images| Reader { images, project });
        let pulls = distinct.iter().map(|(name, platform, policies)| async move {
            let login = self.context.assignment.registry_logins.get(name);
            let pull = Pull { name, policies, platform: platform.as_deref(), login };
            pull_and_keep(&self.engine, &self.context, pull, reader).await
        });
        let images = try_join_all(pulls).await?;
        let image_of =
            |it: &&Admitted| distinct.iter().position(|known| *known == identity(it)).map(|at| images[at].clone());
        Ok(wanted.iter().filter_map(image_of).collect())
    }
}

fn identity(it: &Admitted) -> (String, Option<String>, Vec<PullPolicy>) {
    (it.image.name.clone(), it.image.docker_option("platform"), it.policies.clone())
}
