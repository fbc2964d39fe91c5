//! What the manager works out for a job before a builder sees it: whether it can run at all, its
//! secrets, and its registry logins.
//!
//! All text about a job leaves through [`screen`] and [`complete`], which mask it.

mod docker_config;
mod logins;
mod screening;
mod secrets;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use futures::future::join_all;
pub use logins::{helpers_named_in, runners_helpers, runners_login};
pub use screening::{REFUSED_SECRET_PROVIDERS, is_known_option};
pub use secrets::{ReadSecrets, SecretServer, names_the_managers_own};
use serde_json::Value;
pub use spotrunner_job::Refusal;
use spotrunner_job::{
    Assignment, DockerSettings, EngineSettings, ImageName, ImageRole, Job, JobSettings, LogStyle, Preparation,
    PullPolicy, Redactor, WantedImage, payload::Image,
};

/// `vault_secrets` stands for all kinds of `secrets:`.
const FEATURES: &str = "artifacts artifacts_exclude cache cancel_gracefully cancelable fallback_cache_keys \
    job_inputs masking multi_build_steps raw_variables refspecs return_exit_code trace_checksum trace_reset \
    trace_size upload_multiple_artifacts upload_raw_artifacts variables vault_secrets";
const DOCKER_FEATURES: &str =
    "image image_executor_opts service_executor_opts service_multiple_aliases service_variables services";

const MOST_OPEN_IMAGES: usize = 8;
/// Docker's own limit is 255 for the name, and a digest adds 72.
const LONGEST_IMAGE_NAME: usize = 400;

/// The `info.features` map to advertise.
pub fn features(settings: &JobSettings) -> Value {
    let docker = settings.docker.is_some();
    let always = FEATURES.split_whitespace().map(|name| (name, true));
    always.chain(DOCKER_FEATURES.split_whitespace().map(|name| (name, docker))).chain([("shared", !docker)]).collect()
}

/// Whether the job can run at all, and how its log looks either way. For one that can, gives the images that a builder
/// may try to pull before it has the job.
pub fn screen(payload: &str, settings: &JobSettings) -> (Result<Vec<String>, Refusal>, LogStyle) {
    match Job::new(&Assignment { payload: payload.into(), settings: settings.clone(), ..Assignment::default() }) {
        Ok(job) => {
            let debug_trace = job.debugs("CI_DEBUG_TRACE") || job.debugs("CI_DEBUG_SERVICES");
            let verdict = screening::check(&job).map_err(|refusal| job.redactor().mask_refusal(refusal));
            (verdict.map(|()| open_images(&job)), LogStyle { timestamps: job.flag("FF_TIMESTAMPS"), debug_trace })
        }
        Err(refusal) => {
            let timestamps = settings.feature_flags.get("FF_TIMESTAMPS") != Some(&false);
            (Err(refusal), LogStyle { timestamps, debug_trace: false })
        }
    }
}

fn open_images(job: &Job) -> Vec<String> {
    let Some(docker) = job.settings.docker.as_ref().filter(|it| it.pull_policy != [PullPolicy::Never]) else {
        return Vec::new();
    };
    let (redactor, services) = (job.redactor(), job.services.iter().map(|image| (image.clone(), ImageRole::Service)));
    let images = [(job.image(docker), ImageRole::Job)].into_iter().chain(services);
    let open = images.filter(|(image, role)| is_open(image, &redactor) && job.may_use(docker, &image.name, *role));
    open.map(|(image, _)| image.name).take(MOST_OPEN_IMAGES).collect()
}

/// Whether its name may be known outside the job, and is all that a pull needs.
fn is_open(image: &Image, redactor: &Redactor) -> bool {
    image.name.len() <= LONGEST_IMAGE_NAME
        && ImageName::new(&image.name).is_plain()
        && image.docker_option("platform").is_none()
        && !image.pull_policy.iter().any(|policy| policy == "never")
        && !redactor.finds_in(&image.name)
}

/// What the manager needs to know of a job that it has completed.
#[derive(Debug)]
pub struct Needs {
    /// Those that a builder could have pulled without the job, unless their names hold a secret.
    pub images: Vec<String>,
    /// Each with whether the job may save it.
    pub cache_keys: BTreeMap<String, bool>,
    /// For the job's next attempt, if they were read just now.
    pub new_secrets: Option<ReadSecrets>,
}

/// How a job comes by its secrets.
#[derive(Default)]
pub struct SecretSource {
    /// `[spotrunner] secret_servers`.
    pub servers: Option<Vec<SecretServer>>,
    pub read_earlier: Option<ReadSecrets>,
}

/// Adds all that only the manager can provide, but for the cache's URLs. Safe to repeat.
pub async fn complete(assignment: &mut Assignment, source: SecretSource) -> Result<Needs, Refusal> {
    assignment.secrets.clear();
    assignment.warnings.clear();
    let mut job = Job::new(assignment)?;
    let completed = add_to(assignment, &mut job, source).await;
    let redactor = job.redactor_with(&assignment.secrets);
    assignment.warnings.iter_mut().for_each(|warning| *warning = redactor.mask(warning));
    let new_secrets = completed.map_err(|refusal| redactor.mask_refusal(refusal))?;
    let is_for_anyone = |image: &Image| {
        is_open(image, &redactor)
            && assignment.registry_logins.get(&image.name).is_none_or(|login| logins::is_the_runners(login, &job))
    };
    let images = job.images().into_iter().filter(is_for_anyone).map(|image| image.name).collect();
    Ok(Needs { images, cache_keys: job.cache_keys(), new_secrets })
}

async fn add_to(
    assignment: &mut Assignment,
    job: &mut Job,
    source: SecretSource,
) -> Result<Option<ReadSecrets>, Refusal> {
    screening::check(job)?;
    let mut new_secrets = None;
    if !job.payload.secrets.is_empty() {
        let is_new = source.read_earlier.is_none();
        let mut read = source.read_earlier.unwrap_or_default();
        let result = if is_new { secrets::read_all(job, source.servers.as_deref(), &mut read).await } else { Ok(()) };
        (assignment.secrets, assignment.warnings) = (read.variables.clone(), read.warnings.clone());
        result?;
        new_secrets = is_new.then_some(read);
        *job = Job::with_payload(job.payload.clone(), assignment)?;
        screening::check(job)?;
    }
    assignment.warnings.extend(job.unheeded());
    if let Some(docker) = &job.settings.docker {
        assignment.registry_logins = logins::for_job(job, docker, &mut assignment.warnings).await?;
    }
    if !spotrunner_protocol::fits_a_frame(assignment) {
        return Err(Refusal::configuration(
            "with its secrets and registry credentials, the job is over the 60 MiB that a builder takes. Shorten its variables.",
        ));
    }
    Ok(new_secrets)
}

pub async fn wanted_images(settings: &JobSettings, names: &[String]) -> Vec<WantedImage> {
    let wanted =
        async |name: &String| WantedImage { name: name.clone(), login: logins::of_runner(settings, name).await };
    join_all(names.iter().map(wanted)).await
}

pub async fn preparation(settings: &JobSettings, engine: &EngineSettings) -> Preparation {
    let helper_login = match settings.docker.as_ref().and_then(DockerSettings::common_helper_image) {
        Some(image) => logins::of_runner(settings, &image).await,
        None => None,
    };
    Preparation { docker: settings.docker.clone(), engine: engine.clone(), helper_login, ..Preparation::default() }
}
