//! `spotrunner reset-token`.

use anyhow::{Context, anyhow, bail, ensure};
use spotrunner_config::{Document, Entry, KeptTokens};
use spotrunner_gitlab::{ApiError, IssuedToken, RunnersApi};
use spotrunner_job::Secret;
use tracing::{error, info, warn};

use super::{Files, Roster, ensure_reachable, hold_signals, life_of};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The runner's name
    #[arg(short, long)]
    name: Option<String>,
    /// The runner's GitLab, with --id
    #[arg(short, long)]
    url: Option<String>,
    /// GitLab's number for the runner
    #[arg(short, long)]
    id: Option<i64>,
    /// Every runner of the file
    #[arg(long)]
    all_runners: bool,
    /// A personal access token to ask with, where the runner's own no longer works
    #[arg(long, value_name = "TOKEN")]
    pat: Option<String>,
}

pub async fn run(Arguments { files, name, url, id, all_runners, pat }: Arguments) -> anyhow::Result<()> {
    let roster = Roster::read(&files)?;
    ensure!(all_runners || name.is_some() || id.is_some(), "say which runner, with --name, --id or --all-runners");
    let fits = |runner: &Entry| {
        name.as_ref().is_none_or(|name| runner.name == *name)
            && url.as_ref().is_none_or(|url| runner.server.is_at(url))
            // A file older than gitlab-runner 15 has no ids, so there --id supplies one.
            && id.is_none_or(|id| runner.id == Some(id) || (runner.id.is_none() && name.is_some()))
    };
    let mut chosen = if all_runners { roster.runners.clone() } else { roster.one(fits, "--id")? };
    chosen.sort_by(|one, other| one.token.expose().cmp(other.token.expose()));
    chosen.dedup_by(|one, other| one.token == other.token);
    hold_signals()?;
    let (pat, mut failures) = (pat.map(Secret::from), 0);
    for runner in &chosen {
        let runner = Entry { id: runner.id.or(id.filter(|_| !all_runners)), ..runner.clone() };
        if let Err(error) = reset(&roster, &runner, pat.as_ref()).await {
            error!(runner = runner.short_token(), name = runner.name, "{error:#}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "Failed to reset {failures} of {} runner authentication tokens", chosen.len());
    Ok(())
}

async fn reset(roster: &Roster, runner: &Entry, pat: Option<&Secret>) -> anyhow::Result<()> {
    ensure_reachable(runner)?;
    // The old token dies with the call, so the place for the new one is tried first.
    let file_takes_it = !runner.token_is_variable && Document::ensure_writable(&roster.config).is_ok();
    let uses_state = !file_takes_it || roster.state_folder.exists();
    if !file_takes_it {
        KeptTokens::change(&roster.state_folder, |_| ()).with_context(|| {
            format!("neither {} nor the state folder could take a new token", roster.config.display())
        })?;
    }
    let grant = ask(runner, pat).await?;
    info!(runner = runner.short_token(), name = runner.name, "Resetting runner authentication token... succeeded");
    let replace = |kept: &mut KeptTokens| kept.replace(&runner.token, grant.token.clone(), life_of(&grant));
    let is_stored = uses_state && KeptTokens::change(&roster.state_folder, replace).is_ok();
    let mut kept = roster.kept.clone();
    replace(&mut kept);
    let file = KeptTokens::file(&roster.state_folder);
    match kept.save_to(&roster.config) {
        Ok(0) if !is_stored => bail!("the runner left the file meanwhile. {}", rescue(&grant.token)?),
        Ok(_) => info!("Updated {}", roster.config.display()),
        Err(error) if is_stored => {
            warn!("The new token is kept in {}, where `run` finds it: {error:#}", file.display())
        }
        Err(error) => bail!("{error:#}. {}", rescue(&grant.token)?),
    }
    Ok(())
}

async fn ask(runner: &Entry, pat: Option<&Secret>) -> anyhow::Result<IssuedToken> {
    let api = RunnersApi::new(&runner.server)?;
    let answer = match pat {
        None => api.reset_token(&runner.token).await,
        Some(pat) => {
            let id = runner.id.context("the file has no `id` for it; give GitLab's number for the runner with --id")?;
            api.reset_token_as_user(id, pat).await
        }
    };
    answer.map_err(|error| match (error, pat) {
        (ApiError::TokenRejected, None) => anyhow!("GitLab rejected the old token. Ask as its owner, with --pat"),
        (ApiError::TokenRejected | ApiError::NotFound, Some(_)) => {
            anyhow!("GitLab has no such runner for this --pat, which must be its owner's, with the scope manage_runner")
        }
        (error, _) => error.into(),
    })
}

fn rescue(token: &Secret) -> anyhow::Result<String> {
    let (_, path) = tempfile::Builder::new().prefix("spotrunner-token-").tempfile()?.keep()?;
    std::fs::write(&path, token.expose())?;
    Ok(format!("The new token is in {}; put it in the config", path.display()))
}
