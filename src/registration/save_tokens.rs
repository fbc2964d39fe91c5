//! `spotrunner save-tokens`.

use tracing::info;

use super::{Files, Roster};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Roster { config, kept, .. } = Roster::read(&arguments.files)?;
    match kept.save_to(&config)? {
        0 => info!("{} already has every token that is in force", config.display()),
        runners => info!(runners, "Updated {}", config.display()),
    }
    Ok(())
}
