//! `spotrunner cost`: VM-hours and money, from the state folder or from other managers.

use std::{
    io::{self, Write},
    num::NonZeroU16,
    path::PathBuf,
};

use anyhow::{Context, bail, ensure};
use chrono::{NaiveDate, Utc};
use clap::Args;
use serde_json::Value;
use spotrunner_config as config;
use spotrunner_link::printable;
use spotrunner_status::{Cost, CostFilter, Grouping, Status, Usage, first_projects, word};

use super::history;
use crate::{
    admin_client::{Client, Destination},
    terminal::{sheet, table},
};

const MOST_PROJECTS: usize = 25;
const COLUMNS: [&str; 14] = [
    "busy_vm_hours",
    "booting_vm_hours",
    "idle_vm_hours",
    "lost_vm_hours",
    "vm_hours",
    "spot_vm_hours",
    "standard_vm_hours",
    "unpriced_vm_hours",
    "spot_cost",
    "standard_cost",
    "cost",
    "currency",
    "from",
    "until",
];

#[derive(Args)]
pub struct Arguments {
    /// How many days to add up [default: 30]
    #[arg(long, value_name = "COUNT", value_parser = history::days)]
    days: Option<NonZeroU16>,
    /// The last of them, such as 2027-01-31 [default: today]
    #[arg(long, value_name = "DATE", value_parser = date)]
    until: Option<NaiveDate>,
    /// Use this config's prices, and not those that the manager last ran with
    #[arg(short, long, value_name = "FILE", conflicts_with = "url")]
    config: Option<PathBuf>,
    /// One table, with a row for each project, group, job, pool or day
    #[arg(long, value_name = "WHAT", value_parser = grouping)]
    by: Option<Grouping>,
    /// Divide each pool's booting and idle time among those who used it
    #[arg(long)]
    share_idle: bool,
    /// Print that table as CSV; by project unless --by says otherwise
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print the API's answer
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    destination: Destination,
}

pub fn run(Arguments { days, until, config, by, share_idle, csv, json, destination }: Arguments) -> anyhow::Result<()> {
    let filter =
        CostFilter { days, until, by: by.or(csv.then_some(Grouping::Project)), share_idle: share_idle.then_some(true) };
    let cost = match destination.local_folder() {
        Some(folder) => {
            let prices = config.map(|path| config::load(&path)).transpose()?.map(|it| it.settings.accounting.prices);
            let cost = history::open(&folder)?.cost(&filter, prices.as_ref(), Utc::now());
            cost.with_context(|| history::unreadable(&folder))?
        }
        None => sum_of(&destination.clients()?, filter)?,
    };
    if json {
        return Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&cost)?)?);
    }
    if csv { export(&cost) } else { Ok(print(&cost)?) }
}

/// All of them or none, since a sum that lacks one would pass for the whole.
fn sum_of(managers: &[Client], mut filter: CostFilter) -> anyhow::Result<Cost> {
    let (mut sum, mut ids): (Option<Cost>, Vec<String>) = (None, Vec::new());
    for manager @ Client { place, .. } in managers {
        if managers.len() > 1 {
            let id = manager.ask::<Status>("status", &())?.manager_id;
            ensure!(!ids.contains(&id), "{place} is a manager that another --url names too; give each once");
            ids.push(id);
        }
        let cost: Cost = manager.ask("cost", &filter).with_context(|| format!("cannot get the cost from {place}"))?;
        let Some(sum) = &mut sum else {
            // It may be another day already in another manager's zone.
            (filter.until, sum) = (Some(cost.until), Some(cost));
            continue;
        };
        if let Some((own, other)) =
            sum.currency.as_ref().zip(cost.currency.as_ref()).filter(|(own, other)| own != other)
        {
            bail!(
                "{place} has its prices in {}, and another in {}; give all one currency",
                printable(other),
                printable(own)
            );
        }
        if cost.time_zone != sum.time_zone {
            eprintln!("warning: the days of {place} are those of {}", printable(&cost.time_zone));
        }
        sum.add(&cost);
    }
    sum.context("no manager was named")
}

fn export(cost: &Cost) -> anyhow::Result<()> {
    let by = cost.by.map(word).unwrap_or_default();
    let is_by_job = cost.by == Some(Grouping::Job);
    let heads = is_by_job.then_some("project").into_iter().chain([by.as_str()]).chain(COLUMNS);
    let row = |usage: &Usage| {
        let (project, job) = usage.name.split_once(": ").unwrap_or((&usage.name, ""));
        let names = if is_by_job { vec![project, job] } else { vec![usage.name.as_str()] };
        let (Usage { vm_hours, spot, standard, unpriced_vm_hours, .. }, priced) =
            (usage, |sum: f64| usage.money.map(|_| sum));
        let hours =
            vm_hours.parts().into_iter().chain([vm_hours.total, spot.vm_hours, standard.vm_hours, *unpriced_vm_hours]);
        let figures =
            hours.map(Some).chain([priced(spot.money), priced(standard.money), usage.money.map(|it| it.total)]);
        // A spreadsheet should not meet an exponent.
        let figures = figures.map(|figure| Value::from(figure.map(|figure| (figure * 1e4).round() / 1e4)));
        let rest = [cost.currency.clone(), Some(cost.from.to_string()), Some(cost.until.to_string())].map(Value::from);
        Ok(names.into_iter().map(Value::from).chain(figures).chain(rest).collect())
    };
    sheet::write(io::stdout().lock(), heads, cost.rows.iter().map(row))
}

fn print(cost: &Cost) -> io::Result<()> {
    let mut out = io::stdout();
    if cost.days.is_empty() {
        return writeln!(out, "No builder has run from {}.", printable(&cost.period()));
    }
    writeln!(out, "VM-hours from {}", printable(&cost.period()))?;
    let pools = [cost.pools.as_slice(), std::slice::from_ref(&cost.total)].concat();
    let projects = first_projects(&cost.projects, MOST_PROJECTS);
    for (subject, rows) in [("DAY", &cost.days), ("PROJECT", &projects), ("POOL", &pools)] {
        if cost.by.is_none() {
            writeln!(out)?;
            print_table(cost, subject, rows)?;
        }
    }
    if let Some(by) = cost.by {
        writeln!(out)?;
        print_rows(cost, &word(by).to_uppercase())?;
    }
    writeln!(out)?;
    cost.notes().iter().try_for_each(|note| writeln!(out, "{}", printable(note)))
}

fn print_table(cost: &Cost, subject: &str, rows: &[Usage]) -> io::Result<()> {
    let rows = rows.iter().map(|usage| {
        let [busy, booting, idle, lost] = usage.vm_hours.parts().map(|hours| cost.hours(hours));
        [usage.name.clone(), busy, booting, idle, lost, cost.hours(usage.vm_hours.total), cost.money(usage)]
    });
    let currency = printable(cost.currency.as_deref().unwrap_or("MONEY"));
    table::print([subject, "BUSY", "BOOTING", "IDLE", "LOST", "TOTAL", &currency], rows)
}

fn print_rows(cost: &Cost, subject: &str) -> io::Result<()> {
    let rows = cost.rows.iter().chain([&cost.total]).map(|usage| {
        let [busy, booting, idle, lost] = usage.vm_hours.parts().map(|hours| cost.hours(hours));
        let [total, spot, standard] =
            [usage.vm_hours.total, usage.spot.vm_hours, usage.standard.vm_hours].map(|it| cost.hours(it));
        [usage.name.clone(), busy, booting, idle, lost, total, spot, standard, cost.money(usage)]
    });
    let currency = printable(cost.currency.as_deref().unwrap_or("MONEY"));
    table::print([subject, "BUSY", "BOOTING", "IDLE", "LOST", "TOTAL", "SPOT", "STANDARD", &currency], rows)
}

fn grouping(text: &str) -> Result<Grouping, &'static str> {
    serde_json::from_value(text.to_lowercase().into()).map_err(|_| "write project, group, job, pool or day")
}

fn date(text: &str) -> Result<NaiveDate, &'static str> {
    let has_whole_year = text.split('-').next().is_some_and(|year| year.len() == 4);
    text.parse().ok().filter(|_| has_whole_year).ok_or("write a year, month and day, such as 2027-01-31")
}
