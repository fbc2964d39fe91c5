//! Keeps room on a builder's disk between jobs.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use bollard::{
    Docker,
    query_parameters::{
        ListImagesOptions, ListVolumesOptions, PruneBuildOptions, PruneContainersOptions, RemoveImageOptions,
        RemoveVolumeOptions,
    },
};
use nix::sys::statvfs::statvfs;

use super::{OwnHost, Unfit};
use crate::{agent::executor::docker::connect, protocol::DockerSettings};

/// A disk is filling when less than a fifth of it is free, and also less than this.
const AMPLE_BYTES: u64 = 10 << 30;

impl OwnHost {
    /// Drops what is cheapest to lose first, and stops as soon as there is room.
    pub async fn make_room(&self, settings: &DockerSettings) -> Result<(), Unfit> {
        prune(settings).await.map_err(|error| Unfit::new("making room on the disk", error))
    }

    /// Whether an image that no job has asked for may take up space: half of the disk is free, or plenty.
    pub async fn has_room_to_spare(&self, docker: &Docker) -> anyhow::Result<bool> {
        let disk = statvfs(root(docker).await?.as_str())?;
        let free = disk.blocks_available();
        Ok(free >= disk.blocks() / 2 || free * disk.fragment_size() >= 2 * AMPLE_BYTES)
    }

    pub async fn give_back(&self, docker: &Docker, image: &str) -> anyhow::Result<()> {
        eprintln!("removing {image} again, since it leaves jobs too little disk");
        Ok(docker.remove_image(image, None::<RemoveImageOptions>, None).await.map(drop)?)
    }
}

async fn root(docker: &Docker) -> anyhow::Result<String> {
    docker.info().await?.docker_root_dir.context("Docker does not say where its files are")
}

async fn prune(settings: &DockerSettings) -> anyhow::Result<()> {
    let docker = connect(settings).await?;
    let root = root(&docker).await?;
    let is_filling = || {
        statvfs(root.as_str()).is_ok_and(|disk| {
            let free = disk.blocks_available();
            free < disk.blocks() / 5 && free * disk.fragment_size() < AMPLE_BYTES
                || disk.files_available() < disk.files() / 10
        })
    };
    if is_filling() {
        eprintln!("the disk is filling: removing stopped containers, build caches and images");
        docker.prune_containers(None::<PruneContainersOptions>).await?;
        // An engine without BuildKit refuses this.
        docker.prune_build(Some(PruneBuildOptions { all: Some(true), ..Default::default() })).await.ok();
        remove_images(&docker, &settings.helper_image_name(), is_filling).await?;
    }
    if is_filling() {
        eprintln!("the disk is still filling: removing checkouts and local caches");
        let filters = Some(HashMap::from([("dangling".into(), vec!["true".into()])]));
        for volume in docker.list_volumes(Some(ListVolumesOptions { filters })).await?.volumes.unwrap_or_default() {
            docker.remove_volume(&volume.name, None::<RemoveVolumeOptions>).await.ok();
        }
    }
    ensure!(!is_filling(), "it is still nearly full after pruning. If this recurs, raise google-disk-size");
    Ok(())
}

/// Largest first, and never the helper, which every job needs.
async fn remove_images(docker: &Docker, helper: &str, is_filling: impl Fn() -> bool) -> anyhow::Result<()> {
    let helper = docker.inspect_image(helper).await.ok().and_then(|image| image.id);
    let mut images = docker.list_images(None::<ListImagesOptions>).await?;
    images.retain(|image| Some(&image.id) != helper.as_ref());
    images.sort_by_key(|image| image.size);
    while let Some(image) = images.pop().filter(|_| is_filling()) {
        // One that a running container or another image needs is refused.
        docker.remove_image(&image.id, Some(RemoveImageOptions { force: true, ..Default::default() }), None).await.ok();
    }
    Ok(())
}
