//! `spotrunner list`.

use tracing::info;

use super::{Files, Roster};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// Print whole tokens, and not only their beginnings
    #[arg(long)]
    show_tokens: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let roster = Roster::read(&arguments.files)?;
    info!(ConfigFile = %roster.config.display(), "Listing configured runners");
    for runner in &roster.runners {
        let token = if arguments.show_tokens { runner.token.expose().into() } else { runner.short_token() + "..." };
        info!(Executor = runner.executor, Token = token, URL = runner.server.public_url(), "{}", runner.name);
    }
    Ok(())
}
