//! `spotrunner doctor`: goes online and tries what `check` cannot.

mod permission_list;

use std::process::ExitCode;

use super::ConfigPath;
use crate::config;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigPath,
    /// List the IAM permissions that the file needs, without going online
    #[arg(long, required = true)]
    permissions: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> ExitCode {
    let listed = config::load(&arguments.config.path).map_err(anyhow::Error::from);
    match listed.and_then(|loaded| Ok(permission_list::print(&loaded.settings.runners, arguments.json)?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
