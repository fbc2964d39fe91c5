//! The volumes that all of a job's containers share.

use std::{collections::HashMap, path::PathBuf};

use anyhow::Context as _;
use bollard::{models::VolumeCreateRequest, query_parameters::RemoveVolumeOptions};
use futures::future::try_join_all;
use sha2::{Digest, Sha256};
use spotrunner_job::{
    DockerSettings, GitStrategy, Job, VolumeSpec,
    lexical_path::{absolute, within},
};

use super::{
    Context, Engine,
    engine::{is_missing, unless_missing},
};
use crate::fault::Fault;

pub const KEPT_VOLUME_PREFIX: &str = "spotrunner-project-";

#[derive(Default)]
pub struct Volumes {
    pub binds: Vec<String>,
    /// Where the runner, and not the config, provides the storage.
    pub provided: Vec<PathBuf>,
    /// Of those, the ones that were made just now, if that was asked for.
    pub new: Vec<NewVolume>,
}

#[derive(Clone)]
pub struct NewVolume {
    name: String,
    pub path: String,
}

pub async fn create(
    engine: &Engine,
    context: &Context,
    settings: &DockerSettings,
    notes_new: bool,
) -> Result<Volumes, Fault> {
    let job = &context.job;
    let specs = settings.volumes.iter().map(|text| VolumeSpec::parse(text));
    let destination = |spec: &VolumeSpec| absolute(&job.folders.project, &job.variables.expand(spec.destination));
    let mut mounts: Vec<_> = specs.map(|spec| (spec.source, destination(&spec), spec.mode, true)).collect();
    if !mounts.iter().any(|(_, destination, ..)| within(destination, &job.folders.builds).is_some()) {
        mounts.push((None, job.folders.builds.clone(), None, job.git_strategy() == GitStrategy::Fetch));
    }

    let (mut volumes, mut creations) = (Volumes::default(), Vec::new());
    for (source, destination, mode, worth_keeping) in mounts {
        if destination.contains(':') {
            let message = format!("the volume destination \"{destination}\" holds a colon. Check the variables in it.");
            return Err(spotrunner_job::Refusal::configuration(message).into());
        }
        let kept = worth_keeping && !settings.disable_cache;
        let source = match (source, &settings.cache_dir) {
            (Some(source), _) => source.to_owned(),
            (None, cache_dir) => {
                volumes.provided.push(destination.clone().into());
                let name = volume_name(job, &destination, kept);
                match cache_dir.as_ref().filter(|_| kept) {
                    Some(folder) => {
                        absolute(&job.identity.working_directory.to_string_lossy(), &format!("{folder}/{name}"))
                    }
                    None => {
                        context.claim(&name).await;
                        if notes_new && engine.docker.inspect_volume(&name).await.is_err_and(|it| is_missing(&it)) {
                            volumes.new.push(NewVolume { name: name.clone(), path: destination.clone() });
                        }
                        creations.push(engine.create_volume(request(job, settings, &name), !kept));
                        name
                    }
                }
            }
        };
        volumes
            .binds
            .push(format!("{source}:{destination}{}", mode.map(|mode| format!(":{mode}")).unwrap_or_default()));
    }
    try_join_all(creations).await?;
    Ok(volumes)
}

pub async fn remove(engine: &Engine, volumes: &[NewVolume]) -> anyhow::Result<()> {
    for NewVolume { name, .. } in volumes {
        let removed = engine.docker.remove_volume(name, None::<RemoveVolumeOptions>).await;
        unless_missing(removed).context("removing a volume")?;
    }
    Ok(())
}

/// A kept volume serves one runner, project and slot, and never both protected and unprotected refs.
fn volume_name(job: &Job, destination: &str, kept: bool) -> String {
    let hash = |text: &str| hex::encode(&Sha256::digest(text)[..12]);
    if !kept {
        return format!("{}-{}", job.unique_name(), hash(destination));
    }
    let (identity, project) = (&job.identity, job.payload.job_info.project_id);
    let user =
        format!("{} {} {} {}", identity.manager_id, identity.short_token, identity.folder_slot(), job.is_protected());
    format!("{KEPT_VOLUME_PREFIX}{project}-{}", hash(&format!("{user} {destination}")))
}

fn request(job: &Job, settings: &DockerSettings, name: &str) -> VolumeCreateRequest {
    VolumeCreateRequest {
        name: Some(name.into()),
        driver: settings.volume_driver.clone(),
        driver_opts: Some(settings.volume_driver_ops.clone().into_iter().collect()),
        labels: Some(HashMap::from([("spotrunner.manager".into(), job.identity.manager_id.clone())])),
        ..Default::default()
    }
}
