//! `spotrunner unregister`.

use anyhow::{anyhow, ensure};
use spotrunner_config::{Document, Draft, Entry};
use spotrunner_gitlab::{ApiError, RunnersApi, is_created_token};
use tracing::{error, info};

use super::{Files, Roster, ensure_reachable};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The runner's name
    #[arg(short, long)]
    name: Option<String>,
    /// The runner's token
    #[arg(short, long, env = "CI_SERVER_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// GitLab's address, for a token that is not in the file
    #[arg(short, long, env = "CI_SERVER_URL", hide_env_values = true)]
    url: Option<String>,
    /// GitLab's CA certificate, for a token that is not in the file
    #[arg(long, env = "CI_SERVER_TLS_CA_FILE", value_name = "FILE")]
    tls_ca_file: Option<String>,
    /// Every runner of the file
    #[arg(long)]
    all_runners: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let roster = Roster::of(&arguments.files, &Document::read_or_new(&arguments.files.config.path)?)?;
    let (name, token) = (&arguments.name, arguments.token.as_ref().filter(|token| !token.is_empty()));
    let system_id = roster.system_id();
    let chosen = match (token, &arguments.url) {
        _ if arguments.all_runners => roster.runners.clone(),
        (Some(token), Some(url)) if name.is_none() && !roster.runners.iter().any(|it| roster.has_token(it, token)) => {
            let mut draft = Draft::default();
            draft.set("url", url)?;
            draft.set("token", token)?;
            draft.set("tls-ca-file", arguments.tls_ca_file.unwrap_or_default())?;
            return unregister(&draft.entry(&roster.config)?, &system_id).await;
        }
        _ => {
            ensure!(name.is_some() || token.is_some(), "say which runner, with --name, --token or --all-runners");
            let fits = |runner: &Entry| {
                name.as_ref().is_none_or(|name| runner.name == *name)
                    && token.is_none_or(|token| roster.has_token(runner, token))
            };
            roster.one(fits, "--token")?
        }
    };
    if chosen.is_empty() {
        info!("{} has no runner", roster.config.display());
        return Ok(());
    }
    Document::ensure_writable(&roster.config)?;
    let mut gone: Vec<Entry> = Vec::new();
    for runner in &chosen {
        let shares = |other: &&Entry| (&other.token, &other.server.url) == (&runner.token, &runner.server.url);
        if let Some(other) = roster.runners.iter().filter(shares).find(|other| !chosen.contains(other)) {
            info!("GitLab is left as it is, since the runner {:?} has the same token", other.name);
        } else if !gone.iter().any(|other| shares(&other))
            && let Err(error) = unregister(runner, &system_id).await
        {
            error!(runner = runner.short_token(), name = runner.name, "{error:#}");
            continue;
        }
        gone.push(runner.clone());
    }
    roster.remove(&gone)?;
    ensure!(gone.len() == chosen.len(), "Failed to unregister runners; those named above stay in the file");
    Ok(())
}

async fn unregister(runner: &Entry, system_id: &str) -> anyhow::Result<()> {
    ensure_reachable(runner)?;
    let what = if is_created_token(&runner.token) { "runner manager" } else { "runner" };
    RunnersApi::new(&runner.server)?.unregister(&runner.token, system_id).await.map_err(|error| match error {
        ApiError::TokenRejected => anyhow!(
            "Unregistering {what} from GitLab forbidden. If it is gone there, `spotrunner verify --delete` removes it here"
        ),
        error => anyhow!("Unregistering {what} from GitLab failed: {error}"),
    })?;
    info!(runner = runner.short_token(), "Unregistering {what} from GitLab succeeded");
    if is_created_token(&runner.token) {
        info!("The runner itself stays in GitLab until it is deleted there");
    }
    Ok(())
}
