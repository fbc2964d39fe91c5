//! `spotrunner prices`: asks Google what the config's machine types cost today, and prints that as TOML.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use chrono::Utc;
use spotrunner_cloud::{
    Cloud, Gce, PriceList, includes_gpus,
    inquiry::{Api, Inquiry, InquiryError},
    region_of,
};
use spotrunner_config::{self as config, Pool};
use spotrunner_link::printable;
use spotrunner_sizing::Machine;
use tokio::time::timeout;

use crate::{flags::ConfigPath, terminal::online};

const DEADLINE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    config: ConfigPath,
    /// A code such as EUR [default: the config's currency, else USD]
    #[arg(long, value_name = "CODE")]
    currency: Option<String>,
}

/// Cores and GiB, by region and machine type.
type Machines = BTreeMap<(String, String), (f64, f64)>;

pub fn run(arguments: Arguments) -> ExitCode {
    online::run(async { timeout(DEADLINE, print(arguments)).await.context("Google did not answer in five minutes")? })
}

async fn print(Arguments { config, currency }: Arguments) -> anyhow::Result<ExitCode> {
    let settings = config::load(&config.path)?.settings;
    let currency = currency.unwrap_or(settings.accounting.prices.currency).to_uppercase();
    ensure!(
        currency.len() == 3 && currency.bytes().all(|letter| letter.is_ascii_uppercase()),
        "Google knows a currency by a code of three letters; give one such as --currency EUR"
    );
    let pools = Vec::from_iter(settings.runners.iter().flat_map(|runner| &runner.pool));
    let first = pools.first().context("no runner of the config makes VMs, so there is nothing to price")?;
    let mut machines = Machines::new();
    for pool in &pools {
        add_machines(pool, &mut machines).await?;
    }
    let regions = BTreeSet::from_iter(machines.keys().map(|(region, _)| region.as_str()));
    let list = PriceList::fetch(&Inquiry::new(first.shape.key_file.as_deref())?, &currency, &regions).await;
    let list = list.map_err(explain).context("cannot read Google's price list")?;

    let mut toml = format!("# Google's list prices of {}, for one VM and hour.\n", Utc::now().date_naive());
    toml += &format!("[spotrunner.prices]\n  currency = \"{currency}\"\n");
    let mut is_whole = true;
    for (region, (table, spot)) in regions.iter().flat_map(|it| [(it, ("spot", true)), (it, ("standard", false))]) {
        toml += &format!("  [spotrunner.prices.regions.{region}.{table}]\n");
        for ((_, name), (cores, memory_gib)) in machines.iter().filter(|((own, _), _)| own == region) {
            let Some(price) = list.hourly(region, name, spot, *cores, *memory_gib) else {
                eprintln!("warning: Google's list has no {table} price that fits {name} in {region}; add one yourself");
                is_whole = false;
                continue;
            };
            let has_more = includes_gpus(name) || name.contains("lssd");
            toml += &format!(
                "    {name} = {price:.6}{}\n",
                if has_more { " # without its GPUs or local SSDs" } else { "" }
            );
        }
    }
    io::stdout().write_all(toml.as_bytes())?;
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::from(3) })
}

/// Only the cloud knows a template's machine type and a region's zones.
async fn add_machines(pool: &Pool, machines: &mut Machines) -> anyhow::Result<()> {
    let (shape, inquiry) = (&pool.shape, Inquiry::new(pool.shape.key_file.as_deref())?);
    inquiry.caller().await.map_err(explain)?;
    let survey =
        Gce::for_shapes([shape]).survey(shape).await.context("cannot look up a pool; try `spotrunner doctor`")?;
    let mut lacking = BTreeSet::new();
    for placement in &survey.placements {
        let (zone, name) = (&placement.zone, &placement.machine_type);
        let key = (printable(region_of(zone)), printable(name));
        if machines.contains_key(&key) {
            continue;
        }
        let path = format!("projects/{}/zones/{zone}/machineTypes/{name}", shape.project);
        let found = match inquiry.get(Api::Compute, &path).await {
            // Another zone of the region may have it.
            Err(InquiryError::NotFound(_)) => {
                lacking.insert(key);
                continue;
            }
            found => found.map_err(explain).with_context(|| format!("cannot look up {name}"))?,
        };
        let (vcpus, mib) =
            found["guestCpus"].as_f64().zip(found["memoryMb"].as_f64()).context("Google's answer lacks its size")?;
        // A shared core is billed for its share.
        machines.insert(key, (Machine::of(name).map_or(vcpus, |machine| machine.cores.min(vcpus)), mib / 1024.0));
    }
    for (region, name) in lacking.iter().filter(|key| !machines.contains_key(key)) {
        eprintln!("warning: the config's zones in {region} have no machine type {name}, so it gets no price there");
    }
    Ok(())
}

fn explain(error: InquiryError) -> anyhow::Error {
    match &error {
        InquiryError::Disabled { api, project } => {
            let project = project.as_ref().map(|project| format!(" --project {project}")).unwrap_or_default();
            anyhow!("{error}. Run: gcloud services enable {api}{project}")
        }
        InquiryError::Scope(_) => anyhow!("{error}. Run this where the credentials have the scope cloud-platform"),
        InquiryError::NoCredentials(_) => anyhow!("{error}. Set GOOGLE_APPLICATION_CREDENTIALS as the service has it"),
        _ => error.into(),
    }
}
