//! Chooses the registry login for each image. A builder gets no login that its job has no use for.

use std::collections::{BTreeMap, BTreeSet};

use super::docker_config::{DockerConfig, ask_helper};
use crate::{
    job::{ImageName, lexical_path::within, payload::Credential, registry_scope},
    protocol::{DockerSettings, Job, JobSettings, RegistryLogin},
};

const VARIABLE: &str = "DOCKER_AUTH_CONFIG";
const MANAGER: &str = "the manager's Docker config";

struct Sources<'a> {
    variable: DockerConfig,
    manager: DockerConfig,
    payload: &'a [Credential],
}

pub async fn for_job(
    job: &Job,
    docker: &DockerSettings,
    warnings: &mut Vec<String>,
) -> BTreeMap<String, RegistryLogin> {
    let manager = DockerConfig::of_this_user();
    let sources = Sources::new(job.variables.content(VARIABLE), manager, &job.payload.credentials, warnings);
    let names = job.images().into_iter().map(|image| image.name);
    let mut logins = BTreeMap::new();
    for name in names.chain([docker.helper_image_name()]).collect::<BTreeSet<_>>() {
        if let Some(login) = sources.login(&name, warnings).await {
            logins.insert(name, login);
        }
    }
    logins
}

/// The login that the runner has without any job.
pub async fn of_runner(settings: &JobSettings, image: &str) -> Option<RegistryLogin> {
    let mut warnings = Vec::new();
    let sources = Sources::new(runners_variable(settings), DockerConfig::of_this_user(), &[], &mut warnings);
    let login = sources.login(image, &mut warnings).await;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    login
}

pub fn is_the_runners(login: &RegistryLogin, job: &Job) -> bool {
    login.source == MANAGER
        || login.source == VARIABLE && job.variables.content(VARIABLE) == runners_variable(&job.settings)
}

fn runners_variable(settings: &JobSettings) -> &str {
    settings.environment.iter().rfind(|(key, _)| key == VARIABLE).map_or("", |(_, value)| value)
}

impl<'a> Sources<'a> {
    fn new(
        variable: &str,
        manager: anyhow::Result<DockerConfig>,
        payload: &'a [Credential],
        warnings: &mut Vec<String>,
    ) -> Self {
        let variable =
            if variable.trim().is_empty() { Ok(DockerConfig::default()) } else { DockerConfig::parse(variable) };
        let mut or_empty = |config: anyhow::Result<DockerConfig>, name| {
            config.inspect_err(|error| warnings.push(format!("Ignoring {name}: {error}"))).unwrap_or_default()
        };
        Self { variable: or_empty(variable, VARIABLE), manager: or_empty(manager, MANAGER), payload }
    }

    /// The longest scope that covers the image wins, and among equals the first source.
    async fn login(&self, image: &str, warnings: &mut Vec<String>) -> Option<RegistryLogin> {
        let (location, registry) = (ImageName::new(image).location(), ImageName::new(image).registry());
        let mut found: Vec<(String, RegistryLogin)> = Vec::new();
        for (config, source) in [(&self.variable, VARIABLE), (&self.manager, MANAGER)] {
            let answered = found.iter().any(|(scope, _)| *scope == registry);
            let helped = if answered { None } else { self.ask(config, source, &registry, warnings).await };
            let logins = helped.map(|login| (registry.clone(), login)).into_iter().chain(config.logins());
            found.extend(logins.map(|(scope, login)| (scope, RegistryLogin { source: source.into(), ..login })));
        }
        found.extend(self.payload.iter().filter(|credential| credential.kind == "registry").map(|credential| {
            let (username, password) = (credential.username.clone(), credential.password.clone());
            let login = RegistryLogin { username, password, identity_token: None, source: "GitLab".into() };
            (registry_scope(&credential.url), login)
        }));
        let covering = found.into_iter().filter(|(scope, _)| within(scope, &location).is_some());
        covering.rev().max_by_key(|(scope, _)| scope.len()).map(|(_, login)| login)
    }

    async fn ask(
        &self,
        config: &DockerConfig,
        source: &str,
        registry: &str,
        warnings: &mut Vec<String>,
    ) -> Option<RegistryLogin> {
        let (helper, address) = config.helper_for(registry)?;
        let problem = if self.manager.names_helper(helper) {
            match ask_helper(helper, address).await {
                Ok(login) => return login,
                Err(error) => format!("{error:#}"),
            }
        } else {
            format!("only helpers that {MANAGER} names may run. Ask the runner's owner to add it there")
        };
        let warning = format!("Not using the credential helper {helper:?} from {source}: {problem}");
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config(logins: &[(&str, &str)]) -> String {
        let auths: BTreeMap<_, _> = logins.iter().map(|(scope, user)| (*scope, json!({"username": user}))).collect();
        json!({"auths": auths}).to_string()
    }

    #[tokio::test]
    async fn the_longest_scope_wins_and_then_the_first_source() {
        let variable = config(&[("https://index.docker.io/v1/", "job-hub"), ("r.example", "job")]);
        let manager = config(&[("docker.io", "manager-hub"), ("r.example/team", "team"), ("m.example", "manager")]);
        let payload = ["m.example", "g.example:5050"].map(|url| Credential {
            kind: "registry".into(),
            url: url.into(),
            username: "gitlab".into(),
            ..Credential::default()
        });
        let sources = Sources::new(&variable, DockerConfig::parse(&manager), &payload, &mut Vec::new());
        for (image, user) in [
            ("redis", Some("job-hub")),
            ("r.example/team/app:1", Some("team")),
            ("r.example/teamster", Some("job")),
            ("m.example/app", Some("manager")),
            ("g.example:5050/app", Some("gitlab")),
            ("r.example.evil/app", None),
        ] {
            let login = sources.login(image, &mut Vec::new()).await;
            assert_eq!(login.map(|login| login.username).as_deref(), user, "{image}");
        }
    }

    #[test]
    fn an_unreadable_variable_is_a_warning_that_quotes_nothing() {
        let mut warnings = Vec::new();
        Sources::new(r#"{"auths": "hunter2"}"#, Ok(DockerConfig::default()), &[], &mut warnings);
        assert_eq!(warnings, ["Ignoring DOCKER_AUTH_CONFIG: line 1, column 19 is wrong"]);
    }
}
