//! `spotrunner register`. All that can be checked is checked before GitLab is called.

mod interview;
mod keys;
mod prompt;

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use clap::ArgAction;
use spotrunner_config as config;
use spotrunner_config::{Document, Draft, Entry, Finding};
use spotrunner_gitlab::{ApiError, IssuedToken, RunnersApi, is_created_token};
use tracing::{info, warn};

use self::{
    interview::Application,
    keys::{KeyFlags, switch},
};
use super::{Files, Roster, hold_signals, life_of, manager};

const NEW_RUNNER: &str = "With a registration token";

#[derive(clap::Args)]
#[command(args_override_self = true, mut_args = as_go_switch)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The token of a runner that was created in GitLab
    #[arg(short, long, env = "CI_SERVER_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// A registration token, with which a runner is made
    #[arg(short, long, env = "REGISTRATION_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    registration_token: Option<String>,
    /// Ask nothing
    #[arg(short, long, env = "REGISTER_NON_INTERACTIVE")]
    non_interactive: bool,
    /// A file with one [[runners]] table, which fills in what the flags leave out
    #[arg(long, env = "TEMPLATE_CONFIG_FILE", value_name = "FILE")]
    template_config: Option<String>,
    /// Leave the runner in GitLab if the file cannot be written
    #[arg(long, env = "REGISTER_LEAVE_RUNNER")]
    leave_runner: bool,
    /// The runner's tags, separated by commas
    #[arg(long, env = "RUNNER_TAG_LIST", value_name = "TAGS", help_heading = NEW_RUNNER)]
    tag_list: Option<String>,
    /// Take jobs without tags too; a runner without tags always does
    #[arg(long, env = "REGISTER_RUN_UNTAGGED", help_heading = NEW_RUNNER)]
    run_untagged: bool,
    /// Keep the runner to its project
    #[arg(long, env = "REGISTER_LOCKED", default_value_t = true, help_heading = NEW_RUNNER)]
    locked: bool,
    /// not_protected, or ref_protected for the jobs of protected refs only
    #[arg(long, env = "REGISTER_ACCESS_LEVEL", value_name = "LEVEL", help_heading = NEW_RUNNER)]
    #[arg(value_parser = ["not_protected", "ref_protected", ""], hide_possible_values = true)]
    access_level: Option<String>,
    /// The longest that a job may take
    #[arg(long, env = "REGISTER_MAXIMUM_TIMEOUT", value_name = "SECONDS", help_heading = NEW_RUNNER)]
    #[arg(value_parser = |text: &str| if text.is_empty() { Ok(0) } else { text.parse::<u32>() })]
    maximum_timeout: Option<u32>,
    /// Make the runner paused
    #[arg(long, env = "REGISTER_PAUSED", help_heading = NEW_RUNNER)]
    paused: bool,
    /// A note on the runner's page
    #[arg(long, env = "REGISTER_MAINTENANCE_NOTE", value_name = "TEXT", help_heading = NEW_RUNNER)]
    maintenance_note: Option<String>,
    #[command(flatten)]
    keys: KeyFlags,
}

/// Lets a switch take a value, as in `--locked=false`.
fn as_go_switch(argument: clap::Arg) -> clap::Arg {
    if !matches!(argument.get_action(), ArgAction::SetTrue) {
        return argument;
    }
    let default = if argument.get_default_values().is_empty() { "false" } else { "true" };
    let argument = argument.action(ArgAction::Set).num_args(0..=1).value_name("BOOL").value_parser(switch);
    argument.default_missing_value("true").default_value(default).hide_default_value(default == "false")
}

pub async fn run(arguments: Box<Arguments>) -> anyhow::Result<()> {
    let path = &arguments.files.config.path;
    let roster = Roster::of(&arguments.files, &Document::read_or_new(path)?)?;
    let Application { mut draft, token, profile } = interview::conduct(&arguments)?;
    draft.set("token", token.expose())?;
    let warnings = examine(&draft, path)?;
    Document::ensure_writable(path)
        .context("nothing was registered; run this as the file's owner, or give --config")?;

    let (runner, system_id) = (roster.kept.current(&draft.entry(path)?), roster.system_id());
    let (api, manager) = (RunnersApi::new(&runner.server)?, manager(&runner, &system_id));
    let is_known = roster.runners.iter().any(|other| other.token == runner.token);
    if is_known {
        warn!("A runner with this token is in the file already, and this adds another");
    }
    hold_signals()?;
    let grant = match &profile {
        Some(profile) => api.register(&token, profile, &manager).await.map_err(|error| match error {
            ApiError::TokenRejected => anyhow!(
                "Registering runner... forbidden. Check the registration token; give a runner's own token with --token"
            ),
            error => anyhow!("Registering runner... failed: {error}"),
        })?,
        None => {
            let answer = api.verify(&runner.token, &manager).await.context("Verifying runner... failed")?;
            IssuedToken { token: runner.token.clone(), ..answer.unwrap_or_default() }
        }
    };
    let runner = Entry { token: grant.token.clone(), ..runner.clone() };
    let done = if profile.is_some() { "Registering runner... succeeded" } else { "Verifying runner... is valid" };
    info!(runner = runner.short_token(), "{done}");

    if let Err(error) = append(draft, &grant, path) {
        let has_changed_gitlab = profile.is_some() || (is_created_token(&runner.token) && !is_known);
        if has_changed_gitlab && !arguments.leave_runner {
            let undoing = api.unregister(&runner.token, &system_id).await;
            undoing.with_context(|| format!("{error:#}\nDelete the runner in GitLab, since taking it back failed"))?;
            bail!("{error:#}\nThe registration has been taken back");
        }
        return Err(error);
    }
    roster.keep_system_id(&system_id);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    report_on_file(path);
    info!("Runner registered successfully. A running spotrunner picks it up by itself");
    info!("Configuration (with the authentication token) was saved in {:?}", path);
    Ok(())
}

/// The warnings. A mistake would make `run` refuse the whole file, other runners and all.
fn examine(draft: &Draft, path: &Path) -> anyhow::Result<Vec<String>> {
    let (mut draft, mut warnings) = (draft.clone(), Vec::new());
    if draft.text("executor").as_deref() == Some("docker+machine") && draft.text("machine.MachineDriver").is_none() {
        let fix = r#"MachineDriver = "google" and MachineOptions = ["google-project=…"]"#;
        warnings.push(format!("The runner takes no job until its [runners.machine] has {fix}"));
        draft.set("executor", "docker")?;
        draft.remove("machine");
    }
    if let Some(executor @ ("docker-autoscaler" | "instance")) = draft.text("executor").as_deref()
        && !draft.has_table("autoscaler")
    {
        let fix = r#"plugin = "googlecloud", and name, project and zone under plugin_config"#;
        warnings.push(format!("The runner takes no job until its [runners.autoscaler] has {fix}"));
        draft.set("executor", if executor == "instance" { "shell" } else { "docker" })?;
    }
    match draft.load(path) {
        Ok(loaded) => Ok(warnings.into_iter().chain(loaded.warnings.iter().map(Finding::unplaced)).collect()),
        Err(error) => {
            let mistakes: Vec<_> = error.mistakes.iter().map(Finding::unplaced).collect();
            bail!("{}\nNothing was registered", mistakes.join("\n"))
        }
    }
}

fn append(mut draft: Draft, grant: &IssuedToken, path: &Path) -> anyhow::Result<()> {
    draft.set_token(&grant.token, life_of(grant));
    if let Some(id) = grant.id {
        draft.set("id", id)?;
    }
    Document::change(path, |document| document.append(&draft))
}

fn report_on_file(path: &Path) {
    let Ok(config::Loaded { settings, .. }) = config::load(path) else {
        return warn!("The file cannot be run yet; `spotrunner check` says why");
    };
    let pool = settings.runners.last().and_then(|runner| runner.pool.as_ref()).filter(|it| !it.shape.has_template());
    if let Some((pool, first)) = pool.and_then(|pool| Some((pool, pool.policy.placements.first()?))) {
        let (disk, keys) = (pool.shape.disk(first).size_gb, "google-zone, google-machine-type and google-disk-size");
        info!(
            "Its builders will be {first}, with a disk of {disk} GB. {keys} in --machine-machine-options decide that"
        );
    }
    let limit = settings.runners.last().and_then(|runner| runner.limit).unwrap_or(0);
    if limit > settings.concurrent {
        let concurrent = settings.concurrent;
        warn!(
            "limit is {limit}, but `concurrent = {concurrent}` at the top of the file holds for all runners together"
        );
    }
}
