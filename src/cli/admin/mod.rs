//! The commands that look at a running manager and steer it, through the admin API.

mod drain;
mod events;
mod job;
mod listings;
mod patience;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::ensure;
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use spotrunner_config as config;
use spotrunner_link::printable;
use spotrunner_status::{Configuration, Override, Status};

use crate::admin_client::{Client, Destination, Method, read};

#[derive(Subcommand)]
pub enum Command {
    /// Say whether the running manager is healthy, and how to fix what is not
    Status(Shared),
    /// List the pools: their builders, their targets, and what holds them back
    Pools(Shared),
    /// List the builders
    Builders(Shared),
    /// List the jobs in flight and why each waiting one waits, or tell one job's story
    Jobs(job::Arguments),
    /// Show decisions, faults and changes
    Events(events::Arguments),
    /// Override how many idle builders a pool keeps
    Scale(Scale),
    /// Take no new jobs, let running ones finish, and delete the builders
    Drain(drain::Arguments),
    /// End a drain
    Resume(drain::Subject),
    /// Make the manager read its config again, and show the file's errors
    Reload(Shared),
}

#[derive(Args)]
pub struct Shared {
    /// Print the API's answer
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    destination: Destination,
}

#[derive(Args)]
pub struct Scale {
    /// The pool's id, as `spotrunner pools` shows it
    pool: String,
    /// How many idle builders to keep; free slots for a docker-autoscaler or instance runner
    #[arg(required_unless_present = "clear")]
    count: Option<u32>,
    /// End the override after this long, such as 2h or 90m
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    lasts: Option<Duration>,
    /// End the override now
    #[arg(long, conflicts_with_all = ["count", "lasts"])]
    clear: bool,
    #[command(flatten)]
    shared: Shared,
}

pub fn run(command: Command) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    conclude(runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(perform(command))))
}

/// A reader that has seen enough, such as `head`, is no failure.
pub fn conclude(result: anyhow::Result<()>) -> ExitCode {
    match result {
        Err(error) if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

async fn perform(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Status(shared) => shared.list("status", listings::status).await,
        Command::Pools(shared) => shared.list("pools", listings::pools).await,
        Command::Builders(shared) => shared.list("builders", listings::builders).await,
        Command::Jobs(arguments) => job::show(arguments).await,
        Command::Events(arguments) => events::show(arguments).await,
        Command::Scale(arguments) => scale(arguments).await,
        Command::Drain(arguments) => drain::begin(arguments).await,
        Command::Resume(subject) => drain::end(subject).await,
        Command::Reload(shared) => reload(shared).await,
    }
}

impl Shared {
    fn client(&self) -> anyhow::Result<Client> {
        Ok(self.destination.client()?)
    }

    async fn list(
        &self,
        route: &str,
        show: impl AsyncFnOnce(&Client, Value) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let client = self.client()?;
        let answer = client.get(&[route]).await?;
        if self.json { print_json(&answer) } else { show(&client, answer).await }
    }
}

async fn scale(Scale { pool, count, lasts, shared, .. }: Scale) -> anyhow::Result<()> {
    ensure!(count <= Some(Override::MOST_IDLE), "a pool can keep at most {} idle builders", Override::MOST_IDLE);
    ensure!(
        lasts.is_none_or(|lasts| (1..=u64::from(Override::MOST_SECONDS)).contains(&lasts.as_secs())),
        "--for takes a second to {} days. Without it, the override lasts until --clear",
        Override::MOST_DAYS
    );
    let (client, route) = (shared.client()?, ["pools", &pool, "scale"]);
    let body = json!({ "idle_count": count, "expires_in_seconds": lasts.map(|lasts| lasts.as_secs()) });
    let answer = match count {
        Some(_) => client.send(Method::PUT, &route, |request| request.json(&body)).await?,
        None => client.send(Method::DELETE, &route, |request| request).await?,
    };
    if shared.json { print_json(&answer) } else { listings::target(&client, &read(answer)?).await }
}

async fn reload(shared: Shared) -> anyhow::Result<()> {
    let client = shared.client()?;
    // A reload may be the cure for what keeps the status from being had.
    let known = client.get::<Status>(&["status"]).await.map(|status| status.config.warnings).unwrap_or_default();
    let answer = client.send(Method::POST, &["reload"], |request| request).await?;
    if shared.json {
        return print_json(&answer);
    }
    let config: Configuration = read(answer)?;
    let (old, new): (Vec<_>, Vec<_>) = config.warnings.iter().partition(|warning| known.contains(warning));
    new.iter().try_for_each(|warning| say(format!("warning: {warning}")))?;
    if !old.is_empty() {
        say(format!("`spotrunner check` shows the warnings that it had before ({})", old.len()))?;
    }
    Ok(say(format!("Reloaded {}. Its pools: {}", config.path, config.pools.join(", ")))?)
}

fn duration(text: &str) -> Result<Duration, String> {
    let span = config::duration(text).filter(|span| span.as_secs() > 0);
    span.ok_or("write a second or more, with a unit of h, m or s, such as 2h or 1h30m".into())
}

/// Much of the text is from jobs' authors, and must not steer the terminal.
fn say(line: String) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(&line))
}

fn print_json(answer: &Value) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{answer:#}")?)
}
