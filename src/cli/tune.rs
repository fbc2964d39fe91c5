//! `spotrunner tune`: finds the cheapest idle settings that meet a wait target, and changes nothing.

mod money;
mod progress;
mod report;
mod verdict;

use std::{
    fs::OpenOptions,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use chrono_tz::Tz;
use spotrunner_config as config;
use spotrunner_config::Document;
use spotrunner_pool::Schedule;
use spotrunner_replay::{Advice, Measure, Millis, Question, Target, replay};

use self::{money::Spend, progress::SearchProgress, report::Report};
use super::replaying::{self, Flags, Scenario};
use crate::flags::default_config;

/// Stands in where there is no config: one pool that nothing holds back. It ends where the idle settings go.
const STOCK: &str = r#"concurrent = 100000

[[runners]]
  name = "tuned"
  url = "https://gitlab.example.com/"
  token = "your-token"
  executor = "docker+machine"
  [runners.machine]
    MachineDriver = "google"
    MachineName = "builder-%s"
    MachineOptions = ["google-project=your-project", "google-zone=europe-north1-a", "google-preemptible"]
"#;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("target").required(true)))]
pub struct Arguments {
    /// The mean wait to keep to, such as 20s
    #[arg(long, value_name = "DURATION", value_parser = wait, group = "target", allow_hyphen_values = true)]
    mean_wait: Option<Millis>,
    /// The wait that 95% of the jobs must keep to
    #[arg(long, value_name = "DURATION", value_parser = wait, group = "target", allow_hyphen_values = true)]
    p95_wait: Option<Millis>,
    /// The config whose limits apply [default: with --trace, one pool without limits; else the one that `run` reads]
    #[arg(short = 'c', long, env = "CONFIG_FILE", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The schedule's time zone [default: the config's, or without a config this machine's]
    #[arg(long, visible_alias = "timezone", value_name = "ZONE", value_parser = zone)]
    time_zone: Option<Tz>,
    #[command(flatten)]
    replaying: Flags,
    /// Also write a copy of the config with the settings in it, as a new file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let target = match (arguments.mean_wait, arguments.p95_wait) {
        (Some(wait), _) => Target { measure: Measure::Mean, wait },
        (None, wait) => Target { measure: Measure::P95, wait: wait.context("give --mean-wait or --p95-wait")? },
    };
    if let Some(path) = &arguments.output {
        ensure!(!path.exists(), "{} exists, and tune overwrites nothing; name a new file", path.display());
    }
    let of_manager = || Some(default_config()).filter(|path| arguments.replaying.trace.is_none() && path.exists());
    let path = arguments.config.clone().or_else(of_manager);
    let mut scenario = [path.as_deref().map_or_else(default_scenario, Scenario::load)?];
    let input = arguments.replaying.load(&mut scenario)?;
    let [scenario] = scenario;
    let zone = arguments.time_zone.unwrap_or(scenario.settings.accounting.zone);

    let (trace, setup, conditions, progress) =
        (&input.trace, &scenario.setup, input.conditions, SearchProgress::default());
    let advice = spotrunner_replay::tune(&Question {
        trace,
        setup,
        conditions,
        target,
        zone,
        progress: &|at| progress.step(at),
    });
    progress.end();
    let mut report = Report {
        input: &input,
        scenario: &scenario,
        target,
        zone,
        advice: advice?,
        toml: None,
        present: None,
        now: None,
        after: None,
    };
    if let Advice::Found(finding) = &report.advice {
        let schedule = finding.chosen.candidate.schedule(zone);
        let head = if path.is_some() { "  [runners.machine]\n" } else { STOCK };
        let [machines, autoscalers] = scenario.ids_by_kind();
        let toml = report.toml.insert(String::new());
        if !machines.is_empty() {
            *toml += &format!("{head}{}", config::idle_keys(&schedule));
        }
        if !autoscalers.is_empty() {
            *toml += &config::idle_policies(&schedule)?;
        }
        if let Some(output) = &arguments.output {
            let copy = path.as_deref().map_or(Ok(toml.clone()), |path| copy_with(path, &scenario, &schedule))?;
            // The copy holds the runners' tokens.
            let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(output);
            let written = file.and_then(|mut file| file.write_all(copy.as_bytes()));
            written.with_context(|| format!("cannot write {}", output.display()))?;
        }
        report.after = Some(Spend::of(&finding.outcome, &scenario, trace.span()));
        if path.is_some() {
            report.now = Some(Spend::of(&replay(trace.jobs(), setup, conditions)?, &scenario, trace.span()));
            let later = &trace.jobs()[finding.chosen.figures.jobs..];
            report.present = Some(replay(later, setup, conditions)?.figures());
        }
    }
    if arguments.json {
        writeln!(std::io::stdout(), "{:#}", report.as_json())?;
    } else if report.toml.is_some() {
        report.print()?;
    }
    match report.toml {
        Some(_) => Ok(()),
        None => bail!(report.verdict()),
    }
}

fn default_scenario() -> anyhow::Result<Scenario> {
    let text = format!("{STOCK}[spotrunner]\ntime_zone = \"Local\"\n");
    Scenario::new("one pool without limits".into(), config::parse(&text, Path::new("config.toml"))?.settings)
}

fn copy_with(path: &Path, scenario: &Scenario, schedule: &Schedule) -> anyhow::Result<String> {
    let is_tuned = |runner: &&config::Runner| scenario.setup.pools.iter().any(|pool| pool.id == *runner.id);
    let runners: Vec<_> = scenario.settings.runners.iter().filter(is_tuned).collect();
    Document::read(path)?.with_schedule(&runners, schedule)
}

fn wait(text: &str) -> Result<Millis, &'static str> {
    replaying::seconds(text).ok_or("write a duration such as 20s or 2m")
}

fn zone(text: &str) -> Result<Tz, &'static str> {
    text.parse().map_err(|_| "write an IANA time zone name, such as Europe/Helsinki")
}
