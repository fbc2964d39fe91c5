//! `machine rm`. A builder goes through its manager if that runs, and through the store if not.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use chrono::Utc;
use futures::{StreamExt, stream};
use spotrunner_cloud::{Cloud, CloudError, OperationState, VmName};
use spotrunner_pacing::Backoff;
use spotrunner_store::{BuilderEnd, BuilderRecord, EndKind, FaultHook, Store, StoreError, Table};
use tokio::time::{sleep, timeout};

use super::fleet::{Fleet, PATIENCE, Source};
use crate::admin_client::{Client, Failure, Method};

const DEADLINE: Duration = Duration::from_secs(300);
const AT_ONCE: usize = 32;
const BUSY: &str =
    "it is running a job, or holds a failed one. Wait for that, or give --force, which fails a running job";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Do not ask first
    #[arg(short = 'y', long)]
    yes: bool,
    /// Do not ask, delete a builder even in mid-job, and exit with 0 whatever happens
    #[arg(short, long)]
    force: bool,
    /// Builders of any manager, or VMs that docker-machine left behind
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
}

pub async fn run(Arguments { source, yes, force, mut names }: Arguments) -> anyhow::Result<ExitCode> {
    let fleet = &Fleet::new(source);
    let mut seen = std::collections::BTreeSet::new();
    names.retain(|name| seen.insert(name.clone()));
    writeln!(io::stdout(), "About to remove {}", names.join(", "))?;
    if !(yes || force || is_confirmed()?) {
        eprintln!("Nothing was removed");
        return Ok(ExitCode::SUCCESS);
    }
    let removals = stream::iter(&names).map(async |name| (name, timeout(DEADLINE, remove(fleet, name, force)).await));
    let (mut removals, mut has_failed) = (removals.buffered(AT_ONCE), false);
    while let Some((name, result)) = removals.next().await {
        match result.with_context(|| format!("it is not gone after {} s", DEADLINE.as_secs())).flatten() {
            // A closed pipe must not stop the removals that are under way.
            Ok(()) => drop(writeln!(io::stdout(), "Successfully removed {name}")),
            Err(error) => {
                eprintln!("Error removing host {name:?}: {error:#}");
                has_failed = true;
            }
        }
    }
    Ok(if has_failed && !force { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn is_confirmed() -> io::Result<bool> {
    write!(io::stdout(), "WARNING: This deletes the VMs and their disks.\nAre you sure? (y/n): ")?;
    io::stdout().flush()?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim_start().starts_with(['y', 'Y']))
}

async fn remove(fleet: &Fleet, name: &str, force: bool) -> anyhow::Result<()> {
    let machine = fleet.named(name).await?;
    if machine.record().is_none() {
        let machine = fleet.observe(machine, PATIENCE).await;
        if let Some(id) = machine.manager_id.as_ref().filter(|_| machine.is_busy().is_none()) {
            eprintln!("warning: {name} is a builder of the manager {id} and is not abandoned, so it may have a job");
        }
        return Ok(delete(fleet, &machine.name).await?);
    }
    // The lock may be another `rm`'s, or that of a manager which is about to listen or to exit.
    for _ in 0..50 {
        if let Some(store) = unlocked_store(fleet)? {
            condemn(store, name, force)?;
            delete(fleet, &machine.name).await.context("the manager will try again when it next runs")?;
            return forget(fleet, name).await;
        }
        if ask_manager(fleet, name, force).await? {
            while is_recorded(fleet, name)? {
                sleep(Duration::from_millis(250)).await;
            }
            return Ok(());
        }
        sleep(Duration::from_millis(100)).await;
    }
    bail!("a manager holds the state folder, but does not answer on its admin.sock. Restart or stop it")
}

/// False if no manager is listening.
async fn ask_manager(fleet: &Fleet, name: &str, force: bool) -> anyhow::Result<bool> {
    let ask = async {
        let client = Client::at(&fleet.folder)?;
        client.send(Method::DELETE, &["builders", name], |request| request.query(&[("force", force)])).await
    };
    match ask.await {
        Ok(_) | Err(Failure::Refused { status: 404, .. }) => Ok(true),
        Err(Failure::Refused { status: 409, .. }) => bail!(BUSY),
        Err(Failure::NotRunning(_)) => Ok(false),
        Err(other) => Err(other.into()),
    }
}

/// Held only for a moment, so that a manager can start while a VM is being deleted.
fn unlocked_store(fleet: &Fleet) -> anyhow::Result<Option<Store>> {
    match Store::open(&fleet.folder, FaultHook::default()) {
        Err(StoreError::InUse) => Ok(None),
        opened => opened.map(Some).with_context(|| format!("cannot use the state folder {}", fleet.folder.display())),
    }
}

/// Stores the intent, which a manager that starts meanwhile carries out too.
fn condemn(store: Store, name: &str, force: bool) -> anyhow::Result<()> {
    let Some(mut record) = store.get::<BuilderRecord>(Table::Builders, name)? else { return Ok(()) };
    ensure!(force || record.occupants.is_empty() || record.end.is_some(), BUSY);
    let cause = "was deleted with `spotrunner machine rm`";
    record.end.get_or_insert(BuilderEnd::new(EndKind::Retired, cause, Utc::now()));
    Ok(store.put_builder(&record, Utc::now())?)
}

/// Whoever holds the lock either forgets the builder too, or soon lets go.
async fn forget(fleet: &Fleet, name: &str) -> anyhow::Result<()> {
    while is_recorded(fleet, name)? {
        match unlocked_store(fleet)? {
            Some(store) => {
                let record = store.get(Table::Builders, name)?;
                record.map_or(Ok(()), |record| store.remove_builder(&record, Utc::now()))?;
            }
            None => sleep(Duration::from_millis(250)).await,
        }
    }
    Ok(())
}

fn is_recorded(fleet: &Fleet, name: &str) -> anyhow::Result<bool> {
    Ok(fleet.builders()?.iter().any(|builder| builder.name.name == name))
}

async fn delete(fleet: &Fleet, vm: &VmName) -> Result<(), CloudError> {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10), fastrand::Rng::new());
    let try_once = async || {
        let Some(operation) = fleet.cloud.delete(vm).await? else { return Ok(()) };
        loop {
            match fleet.cloud.outcome(&operation).await? {
                OperationState::Done => return Ok(()),
                OperationState::Failed(error) => return Err(error),
                OperationState::Pending => sleep(Duration::from_secs(1)).await,
            }
        }
    };
    loop {
        match try_once().await {
            Err(CloudError::RateLimited(_) | CloudError::Unanswered(_)) => backoff.wait().await,
            result => return result,
        }
    }
}
