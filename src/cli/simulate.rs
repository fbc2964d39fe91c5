//! `spotrunner simulate`: replays jobs through one or more configs, and compares their waits and VM-hours.

mod chart;
mod page;

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use rayon::prelude::*;
use serde_json::{Value, json};
use spotrunner_link::printable;
use spotrunner_replay::{Figures, HOUR, Millis, Outcome, Rules, replay};
use spotrunner_status::word;

use super::replaying::{Flags, Input, Scenario, is_same_file};
use crate::{flags::default_config, terminal::table};

const HEADS: [&str; 9] =
    ["Config", "Rules", "Mean wait", "P95 wait", "Longest", "Busy VM-hours", "Spare VM-hours", "Peak VMs", "VMs made"];
/// A setting that adds this much to the mean wait is named.
const LONG_WAIT_SECONDS: f64 = 10.0;

#[derive(clap::Args)]
pub struct Arguments {
    /// A config to replay; repeat it to compare several [default: the one that `run` reads]
    #[arg(short = 'c', long = "config", env = "CONFIG_FILE", value_name = "FILE", num_args = 1..)]
    configs: Vec<PathBuf>,
    /// Whose rules scale the pool: spotrunner, docker-machine, or both with a comma between
    #[arg(long, value_delimiter = ',', default_value = "spotrunner", hide_possible_values = true)]
    rules: Vec<Rules>,
    #[command(flatten)]
    replaying: Flags,
    /// Also write a page with charts, which needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Replayed {
    scenario: Scenario,
    outcome: Outcome,
    figures: Figures,
    cost: Option<f64>,
}

pub fn run(mut arguments: Arguments) -> anyhow::Result<()> {
    if arguments.configs.is_empty() {
        arguments.configs.push(default_config());
    }
    let Arguments { configs, rules, replaying, html, json } = arguments;
    if let Some(page) = &html {
        let is_input = configs.iter().chain(&replaying.trace).any(|input| is_same_file(input, page));
        ensure!(!is_input, "--html would overwrite {}; name another file", page.display());
    }
    let mut scenarios = configs.iter().map(|path| Scenario::load(path)).collect::<Result<Vec<_>, _>>()?;
    let input = replaying.load(&mut scenarios)?;
    let scenarios: Vec<_> = scenarios.iter().flat_map(|it| rules.iter().map(|rules| it.under(*rules))).collect();
    let results = scenarios.into_par_iter().map(|it| Replayed::new(it, &input)).collect::<Result<Vec<_>, _>>()?;
    let notes = notes(&input, &results);
    if let Some(path) = html {
        let page = page::render(&input, &results, &notes).into_string();
        fs::write(&path, page).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let mut out = io::stdout();
    if json {
        let mut report = input.as_json();
        report["results"] = results.iter().map(Replayed::as_json).collect();
        report["notes"] = notes.into();
        return Ok(writeln!(out, "{report:#}")?);
    }
    writeln!(out, "{}\n", printable(&input.summary()))?;
    let heads = HEADS.map(str::to_uppercase);
    table::print(heads.each_ref().map(String::as_str), results.iter().map(Replayed::cells))?;
    let remarks: Vec<_> = results.iter().flat_map(Replayed::remarks).chain(notes).collect();
    writeln!(out, "\nSpare VM-hours are those spent booting or idle.")?;
    Ok(remarks.iter().try_for_each(|remark| writeln!(out, "{}.", printable(remark)))?)
}

fn notes(input: &Input, results: &[Replayed]) -> Vec<String> {
    let mut notes = input.trace.notes.clone();
    let has_one_config = results.iter().all(|result| result.scenario.name == results[0].scenario.name);
    for Replayed { scenario, .. } in results {
        for note in scenario.notes(input) {
            let note = if has_one_config { note } else { format!("{}: {note}", scenario.name) };
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
    }
    notes
}

impl Replayed {
    fn new(scenario: Scenario, input: &Input) -> anyhow::Result<Self> {
        let outcome = replay(input.trace.jobs(), &scenario.setup, input.conditions);
        let outcome = outcome.with_context(|| format!("cannot replay {}", scenario.name))?;
        let figures = outcome.figures();
        let cost = outcome.cost(|machine_type, spot| scenario.price(machine_type, spot));
        let cost = cost.map(|cost| (cost * 100.0).round() / 100.0);
        Ok(Self { scenario, outcome, figures, cost })
    }

    fn title(&self) -> String {
        format!("{} under {}'s rules", self.scenario.name, word(self.scenario.setup.rules))
    }

    fn cells(&self) -> [String; HEADS.len()] {
        let figures = &self.figures;
        [
            self.scenario.name.clone(),
            word(self.scenario.setup.rules),
            wait(figures.wait_mean_seconds),
            wait(figures.wait_p95_seconds),
            wait(figures.wait_max_seconds),
            hours(figures.busy_vm_hours),
            hours(figures.spare_vm_hours),
            figures.peak_vms.to_string(),
            figures.vms_created.to_string(),
        ]
    }

    fn remarks(&self) -> impl Iterator<Item = String> {
        let Figures { preempted_attempts, lost_vm_hours, jobs_given_up, out_of_memory_attempts, .. } = self.figures;
        let currency = &self.scenario.settings.accounting.prices.currency;
        let cost = self.cost.map(|cost| format!("the VMs cost {cost:.2} {currency} at the config's price"));
        let lost = (preempted_attempts > 0).then(|| {
            let lost = hours(lost_vm_hours);
            format!("preemptions cut short {preempted_attempts} attempts, and lost {lost} more VM-hours")
        });
        let given_up =
            (jobs_given_up > 0).then(|| format!("jobs that were preempted three times, and failed: {jobs_given_up}"));
        let killed =
            (out_of_memory_attempts > 0).then(|| format!("attempts that ran out of memory: {out_of_memory_attempts}"));
        let by_type = self.hours_by_type();
        let split = Vec::from_iter(by_type.iter().map(|(name, time)| format!("{} of {name}", hours(*time)))).join(", ");
        let split = (by_type.len() > 1).then(|| format!("the VM-hours are {split}"));
        let unpriced = self.outcome.vm_time.keys().filter(|(name, spot)| self.scenario.price(name, *spot).is_none());
        let unpriced = Vec::from_iter(unpriced.map(|(name, _)| name.as_str())).join(", ");
        let unpriced = (by_type.len() > 1 && cost.is_none()).then(|| {
            format!("hours of different types do not compare; for a cost, add [spotrunner.prices] for {unpriced}")
        });
        let long = self.waits_by_limit().into_iter().filter(|(_, seconds)| *seconds >= LONG_WAIT_SECONDS);
        let long =
            Vec::from_iter(long.map(|(setting, seconds)| format!("{} behind {setting}", wait(seconds)))).join(", and ");
        let long = (!long.is_empty()).then(|| format!("of the mean wait, jobs spend {long}"));
        [long, cost, split, unpriced, lost, given_up, killed]
            .into_iter()
            .flatten()
            .map(|remark| format!("{}: {remark}", self.title()))
    }

    /// The seconds that each setting adds to the mean wait.
    fn waits_by_limit(&self) -> BTreeMap<String, f64> {
        let mut times = BTreeMap::<String, Millis>::new();
        self.outcome
            .queued_behind
            .iter()
            .for_each(|(bound, time)| *times.entry(self.scenario.setting(*bound)).or_default() += time);
        times
            .into_iter()
            .map(|(setting, time)| (setting, (time / self.figures.jobs as Millis) as f64 / 1000.0))
            .collect()
    }

    fn hours_by_type(&self) -> BTreeMap<&str, f64> {
        let mut times = BTreeMap::<&str, Millis>::new();
        self.outcome.vm_time.iter().for_each(|((name, _), time)| *times.entry(name).or_default() += time);
        times.into_iter().map(|(name, time)| (name, (time as f64 / HOUR as f64 * 1e6).round() / 1e6)).collect()
    }

    fn as_json(&self) -> Value {
        let mut result = json!(self.figures);
        result["config"] = self.scenario.name.as_str().into();
        result["rules"] = json!(self.scenario.setup.rules);
        result["vm_hours_by_machine_type"] = json!(self.hours_by_type());
        result["wait_seconds_by_limit"] = json!(self.waits_by_limit());
        result["cost"] = self.cost.into();
        result["currency"] = self.cost.map(|_| self.scenario.settings.accounting.prices.currency.as_str()).into();
        result
    }
}

pub fn wait(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{seconds:.1} s"),
        ..600.0 => format!("{seconds:.0} s"),
        _ => spotrunner_status::span(seconds as i64),
    }
}

pub fn hours(hours: f64) -> String {
    format!("{hours:.*}", if hours < 10.0 { 2 } else { usize::from(hours < 100.0) })
}
