//! `machine ls`.

use std::{io::Write, time::Duration};

use anyhow::{Context, bail};
use futures::{StreamExt, stream};
use regex::Regex;
use serde_json::{Value, json};
use spotrunner_link::printable;
use tabwriter::TabWriter;
use tokio::time::Instant;

use super::{
    fleet::{Fleet, Machine, Origin, PATIENCE, Source, State},
    template::Template,
};

const DEFAULT_FORMAT: &str =
    r"table {{.Name}}\t{{.Active}}\t{{.DriverName}}\t{{.State}}\t{{.URL}}\t{{.Swarm}}\t{{.DockerVersion}}\t{{.Error}}";
const ALL_MANAGERS_FORMAT: &str =
    r"table {{.Name}}\t{{.Manager}}\t{{.Pool}}\t{{.Zone}}\t{{.State}}\t{{.Created}}\t{{.Error}}";
const CALLS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// List the VMs that docker-machine made from this config, in place of the builders
    #[arg(long)]
    legacy: bool,
    /// List the builders of every manager in this config's projects, and say which are abandoned
    #[arg(long, conflicts_with = "legacy")]
    all_managers: bool,
    /// Print only names
    #[arg(short, long)]
    quiet: bool,
    /// name=REGEX, state=, driver=, label=KEY=VALUE, pool=, manager=, busy=true|false or token=current|other. Repeat a key for either value
    #[arg(long = "filter", value_name = "KEY=VALUE", value_parser = Filter::parse)]
    filters: Vec<Filter>,
    /// A Go template for each row; begin it with "table" for aligned columns under headings
    #[arg(short, long, value_name = "TEMPLATE")]
    format: Option<String>,
    /// How long to wait for Compute Engine
    #[arg(short, long, value_name = "SECONDS", default_value_t = PATIENCE.as_secs() as u32)]
    timeout: u32,
}

#[derive(Clone)]
enum Filter {
    Name(Regex),
    State(String),
    Driver(String),
    /// One of Docker's own labels, from `engine-label`.
    Label(String),
    Swarm,
    Pool(String),
    Manager(String),
    Busy(bool),
    HasCurrentToken(bool),
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let usual = if arguments.all_managers { ALL_MANAGERS_FORMAT } else { DEFAULT_FORMAT };
    let format = arguments.format.as_deref().filter(|format| !format.is_empty()).unwrap_or(usual);
    let (row_format, is_table) = format.strip_prefix("table").map_or((format, false), |rest| (rest, true));
    let template = Template::parse(&row_format.trim_matches(' ').replace(r"\t", "\t").replace(r"\n", "\n"))?;
    let (fleet, patience) = (Fleet::new(arguments.source), Duration::from_secs(arguments.timeout.into()));
    let mut machines = if arguments.legacy {
        fleet.legacy(patience).await?.clone()
    } else if arguments.all_managers {
        fleet.of_all_managers(patience).await?
    } else {
        fleet.builders()?
    };
    let needs_state = |filter: &Filter| {
        matches!(filter, Filter::State(_)) || arguments.all_managers && matches!(filter, Filter::Busy(_))
    };
    if !arguments.quiet || arguments.filters.iter().any(needs_state) {
        let deadline = Instant::now() + patience;
        let observed = stream::iter(machines).map(|machine| fleet.observe(machine, deadline - Instant::now()));
        machines = observed.buffered(CALLS_AT_ONCE).collect().await;
    }
    let mut listed = Vec::new();
    for machine in &machines {
        if passes(&arguments.filters, machine, &fleet)? {
            listed.push(machine);
        }
    }
    warn_of_other_tokens(&listed);
    if arguments.quiet {
        return Ok(listed.iter().try_for_each(|machine| writeln!(std::io::stdout(), "{}", machine.name.name))?);
    }
    let mut text = String::new();
    for row in is_table.then(headings).into_iter().chain(listed.into_iter().map(row)) {
        text += &(template.render(&row)? + "\n");
    }
    if !is_table {
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    }
    let mut table = TabWriter::new(std::io::stdout()).minwidth(2).padding(3);
    table.write_all(text.as_bytes())?;
    Ok(table.flush()?)
}

fn headings() -> Value {
    json!({
        "Name": "NAME", "Active": "ACTIVE", "ActiveHost": "ACTIVE_HOST", "ActiveSwarm": "ACTIVE_SWARM",
        "DriverName": "DRIVER", "State": "STATE", "URL": "URL", "Swarm": "SWARM", "DockerVersion": "DOCKER",
        "Error": "ERRORS", "IP": "IP", "Pool": "POOL", "Zone": "ZONE", "MachineType": "TYPE", "Busy": "BUSY",
        "Manager": "MANAGER", "Created": "CREATED",
    })
}

fn row(machine: &Machine) -> Value {
    let address = machine.address.as_deref().filter(|_| machine.state == State::Running);
    let error = match (&machine.state, machine.record()) {
        (State::Error(cause), _) => Some(cause.clone()),
        (_, Some(record)) => {
            let end = record.end.as_ref().map(|end| format!("being deleted: it {}", end.cause));
            end.or_else(|| record.unfit.clone())
        }
        _ if matches!(machine.origin, Origin::Labelled { is_abandoned: true }) => Some("abandoned".into()),
        (State::Stopped, None) if machine.manager_id.is_some() => Some("stopped, so it has no run limit".into()),
        _ => None,
    };
    let created = machine.vm.as_ref().and_then(|vm| vm.created_at);
    json!({
        "Name": machine.name.name,
        "Active": "-",
        "ActiveHost": false,
        "ActiveSwarm": false,
        "DriverName": "google",
        "State": machine.state.name(),
        "URL": address.map(|address| format!("tcp://{address}:2376")).unwrap_or_default(),
        "Swarm": "",
        // Clean-up scripts delete the machines whose version is "Unknown".
        "DockerVersion": if matches!(machine.state, State::Stopped | State::Gone) { "Unknown" } else { "-" },
        "Error": printable(&error.unwrap_or_default()),
        "IP": address.unwrap_or_default(),
        "Pool": machine.pool,
        "Zone": machine.name.zone,
        "MachineType": machine.placement.machine_type,
        "Busy": machine.is_busy().map_or(json!("unknown"), Value::from),
        "Manager": machine.manager_id.as_deref().unwrap_or_default(),
        "Created": created.map(|at| at.format("%Y-%m-%dT%H:%M:%SZ").to_string()).unwrap_or_default(),
    })
}

fn warn_of_other_tokens(machines: &[&Machine]) {
    let count = machines.iter().filter(|machine| !has_current_token(machine)).count();
    if count > 0 {
        eprintln!(
            "warning: {count} of these are named after a token that is not in the config: an earlier one, or that of \
             another gitlab-runner with the same MachineName. `--filter token=current` leaves them out"
        );
    }
}

fn has_current_token(machine: &Machine) -> bool {
    !matches!(machine.origin, Origin::Legacy { has_current_token: false })
}

/// Some filter of each kind must match.
fn passes(filters: &[Filter], machine: &Machine, fleet: &Fleet) -> anyhow::Result<bool> {
    let mut matched = Vec::new();
    for filter in filters {
        if filter.matches(machine, fleet)? {
            matched.push(std::mem::discriminant(filter));
        }
    }
    Ok(filters.iter().all(|filter| matched.contains(&std::mem::discriminant(filter))))
}

impl Filter {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let (key, value) = text.split_once('=').context("write KEY=VALUE, as in state=Running")?;
        Ok(match (key.to_lowercase().as_str(), value) {
            ("name", _) => Self::Name(Regex::new(value)?),
            ("state", _) => Self::State(value.into()),
            ("driver", _) => Self::Driver(value.into()),
            ("label", _) if value.contains('=') => Self::Label(format!("--label={value}")),
            ("label", _) => bail!("write label=KEY=VALUE"),
            ("swarm", _) => Self::Swarm,
            ("pool", _) => Self::Pool(value.into()),
            ("manager", _) => Self::Manager(value.into()),
            ("busy", _) => Self::Busy(value.parse().ok().context("write busy=true or busy=false")?),
            ("token", "current" | "other") => Self::HasCurrentToken(value == "current"),
            ("token", _) => bail!("write token=current or token=other"),
            _ => bail!("the keys are name, state, driver, label, swarm, pool, manager, busy and token"),
        })
    }

    fn matches(&self, machine: &Machine, fleet: &Fleet) -> anyhow::Result<bool> {
        Ok(match self {
            Self::Name(pattern) => pattern.is_match(&machine.name.name),
            Self::State(name) => name.eq_ignore_ascii_case(machine.state.name()),
            Self::Driver(name) => name.eq_ignore_ascii_case("google"),
            Self::Label(wanted) => fleet
                .pool_of(machine)?
                .is_some_and(|pool| pool.engine.flags.iter().any(|flag| flag.eq_ignore_ascii_case(wanted))),
            Self::Swarm => false,
            Self::Pool(id) => *id == machine.pool,
            Self::Manager(id) => Some(id) == machine.manager_id.as_ref(),
            Self::Busy(is_busy) => Some(*is_busy) == machine.is_busy(),
            Self::HasCurrentToken(is_current) => *is_current == has_current_token(machine),
        })
    }
}
