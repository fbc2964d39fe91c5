//! Gets an image under a list of pull policies.

use std::time::Duration;

use bollard::{
    Docker,
    auth::DockerCredentials,
    errors::Error,
    models::{CreateImageInfo, ImageInspect},
    query_parameters::CreateImageOptions,
};
use futures::{Stream, StreamExt};
use spotrunner_job::{DockerSettings, Failure, ImageName, PullPolicy, RegistryLogin};
use tokio::time::{sleep, timeout};

use super::{platform::suits, private_images::Reader};
use crate::{
    fault::{DISK_ADVICE, Fault},
    log::warning,
};

/// Docker reports progress many times a second while it downloads or unpacks.
const LONGEST_SILENCE: Duration = Duration::from_secs(300);
const RETRY_PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(4)];
const STALLED: &str = "the pull stalled: there was no progress for 5 minutes";

pub struct Pull<'a> {
    pub name: &'a str,
    pub policies: &'a [PullPolicy],
    pub platform: Option<&'a str>,
    pub login: Option<&'a RegistryLogin>,
}

type Say<'a> = &'a (dyn Fn(String) + Sync);

pub fn runner_policies(settings: &DockerSettings) -> Vec<PullPolicy> {
    if settings.pull_policy.is_empty() { vec![PullPolicy::Always] } else { settings.pull_policy.clone() }
}

pub(super) fn policy_name(policy: PullPolicy) -> &'static str {
    match policy {
        PullPolicy::Always => "always",
        PullPolicy::IfNotPresent => "if-not-present",
        PullPolicy::Never => "never",
    }
}

impl Pull<'_> {
    pub async fn run(&self, docker: &Docker, say: Say<'_>) -> Result<ImageInspect, Fault> {
        self.run_for(None, docker, say).await
    }

    /// An image that is here, but that the `reader` may not use, counts as absent.
    pub(super) async fn run_for(
        &self,
        reader: Option<Reader<'_>>,
        docker: &Docker,
        say: Say<'_>,
    ) -> Result<ImageInspect, Fault> {
        let name = self.name;
        if !ImageName::new(name).is_plain() {
            return Err(Fault::new(Failure::Configuration, format!("\"{name}\" is not a valid image name")));
        }
        let mut result = Err(Fault::new(Failure::Configuration, format!("no pull policy applies to {name}")));
        for (index, policy) in self.policies.iter().enumerate() {
            if let (Err(fault), 1..) = (&result, index) {
                say(warning(format_args!("{} Trying the pull policy {}.", fault.message, policy_name(*policy))));
            }
            result = self.under(*policy, reader, docker, say).await;
            if let Ok(image) = &result {
                let digest = image.repo_digests.iter().flatten().next().map(|digest| format!(" with digest {digest}"));
                let id = image.id.as_deref().unwrap_or_default();
                say(format!("Using docker image {id} for {name}{} ...", digest.unwrap_or_default()));
                break;
            }
        }
        result
    }

    async fn under(
        &self,
        policy: PullPolicy,
        reader: Option<Reader<'_>>,
        docker: &Docker,
        say: Say<'_>,
    ) -> Result<ImageInspect, Fault> {
        let name = self.name;
        if policy != PullPolicy::Always {
            let will_do = |image: &ImageInspect| {
                self.platform.is_none_or(|platform| suits(image, platform))
                    && reader.is_none_or(|it| it.may_use(name, image))
            };
            match docker.inspect_image(name).await {
                Ok(image) if will_do(&image) => return Ok(image),
                Err(error) if !super::engine::is_missing(&error) => return Err(self.explain(&describe(error))),
                _ if policy == PullPolicy::Never => {
                    let message = format!("the image {name} is not on this builder, and its pull policy is `never`.");
                    return Err(Fault { is_jobs_own: false, ..Fault::new(Failure::Configuration, message) });
                }
                _ => {}
            }
        }
        let source = self.login.map(|login| format!(" with credentials from {}", login.source));
        say(format!("Pulling docker image {name}{} ...", source.unwrap_or_default()));
        if let Some((reader, _)) = reader.zip(self.login) {
            reader.logs_in_for(name);
        }
        let mut pauses = RETRY_PAUSES.into_iter();
        while let Err(cause) = self.download(docker).await {
            let fault = self.explain(&cause);
            let Some(pause) = pauses.next().filter(|_| fault.reason == Failure::ExternalDependency) else {
                return Err(fault);
            };
            say(warning(format_args!("Pulling {name} failed: {cause}. Trying again.")));
            sleep(pause).await;
        }
        reader.iter().for_each(|reader| reader.was_served(name));
        docker.inspect_image(name).await.map_err(|error| self.explain(&describe(error)))
    }

    async fn download(&self, docker: &Docker) -> Result<(), String> {
        let name = ImageName::new(self.name);
        let options = CreateImageOptions {
            from_image: Some(name.with_default_tag()),
            platform: self.platform.unwrap_or_default().into(),
            ..Default::default()
        };
        let credentials = self.login.map(|login| DockerCredentials {
            username: Some(login.username.clone()),
            password: Some(login.password.expose().into()),
            identitytoken: login.identity_token.as_ref().map(|token| token.expose().into()),
            serveraddress: Some(name.registry()),
            ..Default::default()
        });
        follow(docker.create_image(Some(options), None, credentials)).await
    }

    fn explain(&self, cause: &str) -> Fault {
        // The cause quotes the name, which may hold any of these words.
        let location = ImageName::new(self.name).location();
        let lower = cause.to_lowercase().replace(&location[location.rfind('/').unwrap_or(0)..], "");
        let says = |phrases: &str| phrases.split('|').any(|phrase| lower.contains(phrase));
        let (reason, advice) = if says("toomanyrequests|too many requests|pull rate limit") {
            let hub = "Docker Hub limits pulls by address, and builders may share one. Log in to it with \
                DOCKER_AUTH_CONFIG, or pull through a mirror such as mirror.gcr.io or GitLab's dependency proxy.";
            let is_hub = ImageName::new(self.name).registry() == "docker.io";
            (Failure::ImagePull, if is_hub { hub } else { "The registry is limiting pulls. Try again later." })
        } else if says("no space left") {
            (Failure::System, DISK_ADVICE)
        } else if says("x509|certificate") {
            (Failure::ImagePull, "Docker on the builder must trust the registry's certificate.")
        } else if says(
            "stalled|timeout|timed out|deadline exceeded|connection re|no such host|unreachable|no route|: eof|unexpected eof|dial tcp|\
             temporary failure|bad gateway|service unavailable|internal server error",
        ) {
            (Failure::ExternalDependency, "Check that builders can reach the registry.")
        } else if says(
            "denied|unauthorized|unauthenticated|not have permission|no basic auth|authentication required|forbidden|\
             authorization failed",
        ) {
            (Failure::Configuration, "Check the image's name, and give its registry credentials in DOCKER_AUTH_CONFIG.")
        } else if says("not found|manifest unknown|no matching manifest|invalid reference|does not match the specified")
        {
            (Failure::Configuration, "Check the image's name, tag and platform.")
        } else {
            (Failure::ImagePull, "")
        };
        let message =
            format!("the image {} cannot be pulled: {}. {advice}", self.name, cause.trim_end_matches(['.', '\n']));
        Fault::new(reason, message.trim_end())
    }
}

async fn follow(progress: impl Stream<Item = Result<CreateImageInfo, Error>>) -> Result<(), String> {
    let mut progress = std::pin::pin!(progress);
    while let Some(step) = timeout(LONGEST_SILENCE, progress.next()).await.map_err(|_| STALLED)? {
        if let Some(error) = step.map_err(describe)?.error_detail {
            return Err(error.message.unwrap_or_default());
        }
    }
    Ok(())
}

fn describe(error: Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => message,
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;

    use super::*;

    fn explain(name: &str, cause: &str) -> Fault {
        Pull { name, policies: &[], platform: None, login: None }.explain(cause)
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_pull_goes_on_and_a_stalled_one_ends() {
        let slow = || {
            stream::iter(0..10).then(async |_| {
                sleep(LONGEST_SILENCE / 2).await;
                Ok(CreateImageInfo::default())
            })
        };
        assert_eq!(follow(slow()).await, Ok(()));
        let cause = follow(slow().chain(stream::pending())).await.unwrap_err();
        assert_eq!(explain("redis", &cause).reason, Failure::ExternalDependency);
    }

    #[test]
    fn a_refused_login_is_the_jobs_to_fix() {
        let fault =
            explain("r.example/timeout", "Head https://r.example/v2/timeout/manifests/1: no basic auth credentials");
        assert_eq!(fault.reason, Failure::Configuration);
        assert!(fault.message.contains("DOCKER_AUTH_CONFIG"));
        // Artifact Registry, through containerd's image store.
        let fault = explain("europe-docker.pkg.dev/p/r/i", "error from registry: Unauthenticated request.");
        assert_eq!(fault.reason, Failure::Configuration);
    }

    #[test]
    fn docker_hubs_limit_is_explained() {
        let cause = "toomanyrequests: You have reached your unauthenticated pull rate limit.";
        assert!(explain("redis", cause).message.contains("Docker Hub limits pulls"));
        assert!(!explain("r.example/redis", cause).message.contains("Docker Hub"));
    }
}
