//! What a baked image is made of. A pool boots only from a bake of its present recipe.

use serde_json::json;
use sha2::{Digest, Sha256};
use spotrunner_cloud::{DEFAULT_DISK_GB, Survey, Template};
use spotrunner_job::DockerSettings;

use crate::Runner;

impl Runner {
    /// Fits a label, and is the same in every release. The error says why the pool cannot be baked.
    pub fn recipe(&self, survey: &Survey) -> Result<String, &'static str> {
        let (pool, docker) = self.pool.as_ref().zip(self.job.docker.as_ref()).ok_or("its builders run no Docker")?;
        let template = survey.template.as_ref();
        if template.is_some_and(Template::restores_snapshot) {
            return Err("its template boots from a snapshot. Make one that boots from an image");
        }
        if template.is_some_and(Template::encrypts_boot_disk) {
            return Err("its template encrypts the boot disk with a key of yours, which the image would lack");
        }
        if template.and_then(Template::exclusive_part).is_some() {
            return Err("its template has a fixed address or a writable disk, which the pool's builder needs");
        }
        let image = survey.image.as_ref().ok_or(
            "its base image cannot be read, so a newer one would go unnoticed. Grant compute.images.get and \
             compute.images.getFromFamily on that",
        )?;
        // A list, since the order of an object's keys is not fixed.
        let parts = json!([
            // Another runner's logins may pull what this one's cannot.
            (&self.server.url, self.id.as_str(), self.gitlab_id),
            image,
            template.map(|template| template.id),
            survey.group.as_ref().map(|group| &group.metadata),
            pool.shape.metadata,
            pool.shape.disk_size_gb.unwrap_or(DEFAULT_DISK_GB),
            [json!(pool.engine.install_url), json!(pool.engine.flags)],
            [&pool.setup.first_command, &pool.setup.ready_command],
            DockerSettings::common_helper_image(docker),
        ]);
        Ok(hex::encode(&Sha256::digest(parts.to_string())[..12]))
    }
}
