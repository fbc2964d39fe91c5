//! `spotrunner verify`.

use anyhow::ensure;
use spotrunner_config::Entry;
use spotrunner_gitlab::{ApiError, RunnersApi, is_created_token};
use tracing::{error, info};

use super::{Files, Roster, ensure_reachable, manager};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// Only the runners of this name
    #[arg(short, long)]
    name: Option<String>,
    /// Only the runners of this GitLab
    #[arg(short, long)]
    url: Option<String>,
    /// Only the runners with this token
    #[arg(short, long)]
    token: Option<String>,
    /// Remove the runners that GitLab rejects from the file
    #[arg(long)]
    delete: bool,
}

/// As with gitlab-runner, only a rejected token is a failure: probes must not restart a runner because GitLab is down.
pub async fn run(Arguments { files, name, url, token, delete }: Arguments) -> anyhow::Result<()> {
    let roster = Roster::read(&files)?;
    let is_chosen = |runner: &&Entry| {
        name.as_ref().is_none_or(|name| runner.name == *name)
            && url.as_ref().is_none_or(|url| runner.server.is_at(url))
            && token.as_ref().is_none_or(|token| roster.has_token(runner, token))
    };
    let chosen: Vec<_> = roster.runners.iter().filter(is_chosen).collect();
    let chooses = name.is_some() || url.is_some() || token.is_some();
    ensure!(!chooses || !chosen.is_empty(), "no runner matches the filtering parameters; `spotrunner list` shows them");
    let (system_id, mut rejected) = (roster.system_id(), Vec::new());
    for entry in chosen {
        let (runner, name, is_created) = (entry.short_token(), &entry.name, is_created_token(&entry.token));
        match verify(entry, &system_id).await {
            Ok(()) => info!(runner, name, "Verifying runner... is {}", if is_created { "valid" } else { "alive" }),
            Err(error) if matches!(error.downcast_ref(), Some(ApiError::TokenRejected)) => {
                error!(runner, name, "Verifying runner... is {}", if is_created { "not valid" } else { "removed" });
                rejected.push(entry.clone());
            }
            Err(error) => error!(runner, name, %error, "Verifying runner... failed"),
        }
    }
    ensure!(
        delete || rejected.is_empty(),
        "Failed to verify runners. Give each rejected one a new token, or remove them with --delete"
    );
    roster.remove(&rejected)
}

async fn verify(runner: &Entry, system_id: &str) -> anyhow::Result<()> {
    ensure_reachable(runner)?;
    RunnersApi::new(&runner.server)?.verify(&runner.token, &manager(runner, system_id)).await?;
    Ok(())
}
