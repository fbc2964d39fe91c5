//! Chooses the registry login for each image. A builder gets no login that its job has no use for.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
};

use anyhow::anyhow;
use spotrunner_job::{
    DockerSettings, ImageName, Job, JobSettings, Refusal, RegistryLogin, payload::Credential, quoted, registry_scope,
};

use crate::docker_config::{DockerConfig, ask_helper};

const VARIABLE: &str = "DOCKER_AUTH_CONFIG";
const MANAGER: &str = "the manager's Docker config";
const LONGEST_VARIABLE: usize = 1024 * 1024;
/// Each is a process on the manager.
const MOST_HELPER_RUNS: usize = 20;

/// Read once for all of a job's images.
struct Sources {
    variable: Source,
    manager: Source,
    gitlab: Source,
    /// Those that the operator has named, and so may run.
    trusted_helpers: BTreeSet<String>,
    /// Then not even a helper's name is taken from it for a warning.
    variable_is_secret: bool,
    /// By source and registry.
    answers: BTreeMap<(&'static str, String), Option<RegistryLogin>>,
    helper_runs: usize,
    warned: BTreeSet<String>,
}

#[derive(Default)]
struct Source {
    name: &'static str,
    config: DockerConfig,
    helpers: BTreeMap<String, (String, String)>,
    /// By scope.
    logins: BTreeMap<String, RegistryLogin>,
}

pub async fn for_job(
    job: &Job,
    docker: &DockerSettings,
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<String, RegistryLogin>, Refusal> {
    let variable = job.variables.content(VARIABLE);
    if variable.len() > LONGEST_VARIABLE {
        return Err(Refusal::configuration(format!(
            "{VARIABLE} is over the limit of 1 MiB. Keep only the registries that the job uses."
        )));
    }
    let mut sources = Sources::new(variable, DockerConfig::of_this_user(), &job.payload.credentials, warnings);
    sources.trusted_helpers.extend(runners_helpers(&job.settings));
    sources.variable_is_secret = job.redactor().finds_in(variable);
    let names = job.images().into_iter().map(|image| image.name);
    let (mut logins, mut budget) = (BTreeMap::new(), job.budget.clone());
    for name in names.chain([job.helper_image(docker)]).collect::<BTreeSet<_>>() {
        if let Some(login) = sources.login(&name, warnings).await? {
            let secrets = [&login.password].into_iter().chain(&login.identity_token);
            let bytes = login.username.len() + secrets.map(|secret| secret.expose().len()).sum::<usize>();
            budget.spend(bytes).map_err(|over| over.at("its images' registry credentials"))?;
            logins.insert(name, login);
        }
    }
    Ok(logins)
}

/// The login that the runner has without any job.
pub async fn of_runner(settings: &JobSettings, image: &str) -> Option<RegistryLogin> {
    let (login, warnings) = runners_login(settings, image).await;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    login
}

/// The same, with a line for each source that failed.
pub async fn runners_login(settings: &JobSettings, image: &str) -> (Option<RegistryLogin>, Vec<String>) {
    let mut warnings = Vec::new();
    let mut sources = Sources::new(runners_variable(settings), DockerConfig::of_this_user(), &[], &mut warnings);
    sources.trusted_helpers.extend(runners_helpers(settings));
    (sources.login(image, &mut warnings).await.ok().flatten(), warnings)
}

pub fn is_the_runners(login: &RegistryLogin, job: &Job) -> bool {
    login.source == MANAGER
        || login.source == VARIABLE && job.variables.content(VARIABLE) == runners_variable(&job.settings)
}

/// The credential helpers that the runner's own `environment` names.
pub fn runners_helpers(settings: &JobSettings) -> BTreeSet<String> {
    helpers_named_in(runners_variable(settings))
}

pub fn helpers_named_in(docker_config: &str) -> BTreeSet<String> {
    DockerConfig::parse(docker_config).unwrap_or_default().helper_names()
}

fn runners_variable(settings: &JobSettings) -> &str {
    settings.environment.iter().rfind(|(key, _)| key == VARIABLE).map_or("", |(_, value)| value)
}

impl Sources {
    fn new(
        variable: &str,
        manager: anyhow::Result<DockerConfig>,
        payload: &[Credential],
        warnings: &mut Vec<String>,
    ) -> Self {
        let variable =
            if variable.trim().is_empty() { Ok(DockerConfig::default()) } else { DockerConfig::parse(variable) };
        let mut source = |config: anyhow::Result<DockerConfig>, name| {
            let config =
                config.inspect_err(|error| warnings.push(format!("Ignoring {name}: {error}"))).unwrap_or_default();
            Source { name, helpers: config.helpers(), logins: by_scope(config.logins()), config }
        };
        let logins = payload.iter().filter(|credential| credential.kind == "registry").map(|credential| {
            let (username, password) = (credential.username.clone(), credential.password.clone());
            (registry_scope(&credential.url), RegistryLogin { username, password, ..RegistryLogin::default() })
        });
        let (variable, manager) = (source(variable, VARIABLE), source(manager, MANAGER));
        Self {
            trusted_helpers: manager.config.helper_names(),
            variable,
            manager,
            gitlab: Source { name: "GitLab", logins: by_scope(logins), ..Source::default() },
            variable_is_secret: false,
            answers: BTreeMap::new(),
            helper_runs: 0,
            warned: BTreeSet::new(),
        }
    }

    /// The longest scope that covers the image wins, and among equals the first source.
    async fn login(&mut self, image: &str, warnings: &mut Vec<String>) -> Result<Option<RegistryLogin>, Refusal> {
        let (location, registry) = (ImageName::new(image).location(), ImageName::new(image).registry());
        if !self.ask(VARIABLE, &registry, warnings).await? && !self.variable.logins.contains_key(&registry) {
            self.ask(MANAGER, &registry, warnings).await?;
        }
        let find = |source: &Source, scope: &str| {
            let helped = (scope == registry).then(|| self.answers.get(&(source.name, registry.clone()))?.as_ref());
            let login = helped.flatten().or(source.logins.get(scope))?;
            Some(RegistryLogin { source: source.name.into(), ..login.clone() })
        };
        let mut scopes = successors(Some(location.as_str()), |scope| Some(scope.rsplit_once('/')?.0));
        let sources = [&self.variable, &self.manager, &self.gitlab];
        Ok(scopes.find_map(|scope| sources.iter().find_map(|source| find(source, scope))))
    }

    /// Whether the source's helper has a login for `registry`. It runs once for each.
    async fn ask(&mut self, name: &'static str, registry: &str, warnings: &mut Vec<String>) -> Result<bool, Refusal> {
        let (source, key) = (if name == VARIABLE { &self.variable } else { &self.manager }, (name, registry.into()));
        if let Some(answer) = self.answers.get(&key) {
            return Ok(answer.is_some());
        }
        let own = source.helpers.get(registry).map(|(helper, address)| (helper.as_str(), address.clone()));
        let helper = own.or_else(|| source.config.store_for(registry)).filter(|(helper, _)| !helper.is_empty());
        let Some((helper, address)) = helper else { return Ok(false) };
        let may_run = self.trusted_helpers.contains(helper);
        self.helper_runs += usize::from(may_run);
        if self.helper_runs > MOST_HELPER_RUNS {
            return Err(Refusal::configuration(format!(
                "the job's images need more than the limit of {MOST_HELPER_RUNS} runs of a credential helper. \
                 Take them from fewer registries."
            )));
        }
        let answer = match may_run {
            true => ask_helper(helper, &address).await,
            false => Err(anyhow!(
                "only helpers that {MANAGER} or the runner's `environment` names may run. Ask the runner's owner to add it there"
            )),
        };
        let answer = answer.unwrap_or_else(|error| {
            let helper = if may_run || !self.variable_is_secret { quoted(helper) } else { "[MASKED]" };
            let warning = format!("Not using the credential helper \"{helper}\" from {name}: {error:#}");
            if self.warned.insert(warning.clone()) {
                warnings.push(warning);
            }
            None
        });
        Ok(self.answers.entry(key).or_insert(answer).is_some())
    }
}

/// The first of each scope.
fn by_scope(logins: impl Iterator<Item = (String, RegistryLogin)>) -> BTreeMap<String, RegistryLogin> {
    let mut first = BTreeMap::new();
    logins.for_each(|(scope, login)| _ = first.entry(scope).or_insert(login));
    first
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
        let mut sources = Sources::new(&variable, DockerConfig::parse(&manager), &payload, &mut Vec::new());
        for (image, user) in [
            ("redis", Some("job-hub")),
            ("r.example/team/app:1", Some("team")),
            ("r.example/teamster", Some("job")),
            ("m.example/app", Some("manager")),
            ("g.example:5050/app", Some("gitlab")),
            ("r.example.evil/app", None),
        ] {
            let login = sources.login(image, &mut Vec::new()).await.unwrap();
            assert_eq!(login.map(|login| login.username).as_deref(), user, "{image}");
        }
    }

    #[tokio::test]
    async fn a_helper_runs_once_for_each_of_a_few_registries() {
        let (manager, mut warnings) = (DockerConfig::parse(r#"{"credsStore": "spotrunner-absent"}"#), Vec::new());
        let mut sources = Sources::new("", manager, &[], &mut warnings);
        for image in 0..5 * MOST_HELPER_RUNS {
            let name = format!("r{}.example/{image}", image % MOST_HELPER_RUNS);
            assert_eq!(sources.login(&name, &mut warnings).await, Ok(None));
        }
        assert_eq!((sources.helper_runs, warnings.len()), (MOST_HELPER_RUNS, 1));
        let refusal = sources.login("another.example/app", &mut warnings).await.unwrap_err();
        assert!(refusal.message.contains("limit of 20 runs of a credential helper"), "{refusal}");
    }

    #[tokio::test]
    async fn null_reads_as_empty() {
        let nulls = r#"{"auths": {"a.example": null, "r.example": {"auth": "dTpw", "username": null}},
            "credHelpers": null, "credsStore": null}"#;
        for (variable, user) in [(nulls, Some("u")), (r#"{"auths": null}"#, None), ("null", None)] {
            let mut warnings = Vec::new();
            let mut sources = Sources::new(variable, Ok(DockerConfig::default()), &[], &mut warnings);
            let login = sources.login("r.example/app", &mut warnings).await.unwrap();
            assert_eq!((login.map(|login| login.username).as_deref(), warnings), (user, Vec::new()));
        }
    }

    #[test]
    fn an_unreadable_variable_is_a_warning_that_quotes_nothing() {
        let mut warnings = Vec::new();
        Sources::new(r#"{"auths": "hunter2"}"#, Ok(DockerConfig::default()), &[], &mut warnings);
        assert_eq!(warnings, ["Ignoring DOCKER_AUTH_CONFIG: line 1, column 19 is wrong"]);
    }
}
