//! `spotrunner machine`: docker-machine's daily commands, with its arguments and output.

mod container;
mod fleet;
mod inspection;
mod labelled;
mod legacy;
mod listing;
mod removal;
mod ssh;
mod template;

use std::{io::Write, process::ExitCode};

use anyhow::bail;
use fleet::{Fleet, Source, State};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List this manager's builders, every manager's, or the VMs that docker-machine left behind
    Ls(listing::Arguments),
    /// Log in to a builder or a job's container, or run a command there
    Ssh(ssh::Arguments),
    /// Print each machine's address
    Ip {
        #[command(flatten)]
        source: Source,
        /// Builders, or VMs that docker-machine left behind
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Print a machine's state
    Status {
        #[command(flatten)]
        source: Source,
        /// A builder, or a VM that docker-machine left behind
        name: String,
    },
    /// Print what is known of a machine, as JSON
    Inspect(inspection::Arguments),
    /// Delete machines
    Rm(removal::Arguments),
}

pub fn run(command: Command) -> ExitCode {
    crate::terminal::online::run(async {
        match command {
            Command::Ls(arguments) => listing::run(arguments).await?,
            Command::Ssh(arguments) => return ssh::run(arguments).await,
            Command::Ip { source, names } => print_addresses(&Fleet::new(source), &names).await?,
            Command::Status { source, name } => print_state(&Fleet::new(source), &name).await?,
            Command::Inspect(arguments) => inspection::run(arguments).await?,
            Command::Rm(arguments) => return removal::run(arguments).await,
        }
        Ok(ExitCode::SUCCESS)
    })
}

async fn print_addresses(fleet: &Fleet, names: &[String]) -> anyhow::Result<()> {
    let machines = futures::future::try_join_all(names.iter().map(|name| fleet.observed(name))).await?;
    let addresses = machines.iter().map(|machine| machine.running_address()).collect::<anyhow::Result<Vec<_>>>()?;
    Ok(writeln!(std::io::stdout(), "{}", addresses.join("\n"))?)
}

async fn print_state(fleet: &Fleet, name: &str) -> anyhow::Result<()> {
    match fleet.observed(name).await?.state {
        State::Error(cause) => bail!("cannot learn the state of {name}: {cause}"),
        State::Timeout => bail!("cannot learn the state of {name}: Compute Engine did not answer in time"),
        state => Ok(writeln!(std::io::stdout(), "{}", state.name())?),
    }
}
