//! The search's result as JSON, or as TOML in which all but the settings is a comment.

use std::io::{self, Write};

use chrono_tz::Tz;
use serde_json::{Value, json};
use spotrunner_link::printable;
use spotrunner_replay::{Advice, Figures, Finding, Pair, Target, Trial};

use super::money::{Spend, cost_range_per_day};
use crate::{
    cli::{
        replaying::{Input, Scenario, rfc3339},
        simulate::{hours, wait},
    },
    terminal::table,
};

const MOST_CURVE_ROWS: usize = 12;
const LONGEST_BAR: f64 = 30.0;

pub struct Report<'a> {
    pub input: &'a Input,
    pub scenario: &'a Scenario,
    pub target: Target,
    pub zone: Tz,
    pub advice: Advice,
    pub toml: Option<String>,
    /// What the config's own settings do on the later part.
    pub present: Option<Figures>,
    /// Under the config's own settings.
    pub now: Option<Spend>,
    /// Under the advice.
    pub after: Option<Spend>,
}

impl Report<'_> {
    pub fn print(&self) -> io::Result<()> {
        let (Advice::Found(finding), Some(toml)) = (&self.advice, &self.toml) else { return Ok(()) };
        if let Some(warning) = self.dearer() {
            comment([warning].into_iter())?;
        }
        comment([self.input.summary()].into_iter().chain(self.notes().into_iter().map(|note| note + ".")))?;
        self.print_curve(finding)?;
        self.print_parts(finding)?;
        comment([self.verdict()].into_iter().chain(self.comparison(finding)))?;
        comment(self.spending().into_iter().chain([self.forecast(finding)]))?;
        let [machines, autoscalers] = self.scenario.ids_by_kind().map(|ids| ids.join(", "));
        let mut advice = Vec::new();
        if self.present.is_none() {
            advice.push(
                "This is a whole config, for `check` and `simulate`. For your own, take IdleCount and all below it."
                    .into(),
            );
        } else if !machines.is_empty() {
            let what = if autoscalers.is_empty() { "this" } else { "the first part" };
            advice.push(format!(
                "In [runners.machine] of {machines}, put {what} in place of every Idle* and OffPeak* key and autoscaling table."
            ));
        }
        if !autoscalers.is_empty() {
            advice.push(format!(
                "In {autoscalers}, put these policies in place of all others. There, IdleCount is idle_count, and counts jobs."
            ));
        }
        advice.iter().try_for_each(|line| writeln!(io::stdout(), "# {}", printable(line)))?;
        write!(io::stdout(), "{toml}")
    }

    fn print_curve(&self, finding: &Finding) -> io::Result<()> {
        writeln!(io::stdout(), "# Wait against cost, for fixed pairs on the earlier part:")?;
        // The search tries most pairs near the target, so the rows are spread by cost.
        let dearest = finding.curve.last().map_or(0.0, |trial| trial.figures.spare_vm_hours).max(f64::MIN_POSITIVE);
        let mut rows: Vec<_> = finding.curve.iter().collect();
        let share = |trial: &Trial| trial.figures.spare_vm_hours / dearest;
        rows.dedup_by_key(|trial| (share(trial).sqrt() * (MOST_CURVE_ROWS - 1) as f64) as usize);
        let row = |trial: &std::sync::Arc<Trial>| {
            let (Pair { count, seconds }, figures) = (trial.candidate.otherwise, &trial.figures);
            let bar = "█".repeat((share(trial) * LONGEST_BAR).ceil().max(1.0) as usize);
            let [mean, p95, spare] = cells(figures);
            [format!("# {count}"), seconds.to_string(), mean, p95, spare, bar]
        };
        table::print(
            ["# IDLECOUNT", "IDLETIME", "MEAN WAIT", "P95 WAIT", "SPARE VM-HOURS", ""],
            rows.into_iter().map(row),
        )?;
        writeln!(io::stdout(), "#")
    }

    fn print_parts(&self, finding: &Finding) -> io::Result<()> {
        let split = rfc3339(finding.split_at);
        let parts = [
            ("tuned", format!("--until {split}"), Some(&finding.chosen.figures)),
            ("tuned", format!("--from {split}"), Some(&finding.later)),
            ("present", format!("--from {split}"), self.present.as_ref()),
            ("tuned", "all".into(), Some(&finding.whole)),
        ];
        let rows = parts.into_iter().filter_map(|(settings, part, figures)| {
            let [mean, p95, spare] = cells(figures?);
            Some([format!("# {settings}"), part, figures?.jobs.to_string(), mean, p95, spare])
        });
        table::print(["# SETTINGS", "PART", "JOBS", "MEAN WAIT", "P95 WAIT", "SPARE VM-HOURS"], rows)?;
        writeln!(io::stdout(), "#")
    }

    fn notes(&self) -> Vec<String> {
        let has_several = self.scenario.setup.pools.len() > 1;
        let shared = has_several.then(|| "Every pool is given the same settings; --pool tunes one by itself".into());
        self.input.trace.notes.iter().cloned().chain(self.scenario.notes(self.input)).chain(shared).collect()
    }

    pub fn as_json(&self) -> Value {
        let mut report = self.input.as_json();
        report["verdict"] = json!(self.advice.verdict());
        report["message"] = self.dearer().into_iter().chain([self.verdict()]).collect::<Vec<_>>().join(" ").into();
        report["target"] = json!({ "measure": self.target.measure, "seconds": self.target.seconds() });
        report["toml"] = self.toml.clone().into();
        report["notes"] = self.notes().into();
        match &self.advice {
            Advice::TooShort => {}
            Advice::Unreachable(best) => report["shortest_waits"] = fixed_pair(best),
            Advice::Found(finding) => {
                let candidate = &finding.chosen.candidate;
                let section = |(period, pair): &(String, Pair)| {
                    with_pair(json!({ "periods": [period], "timezone": self.zone.name() }), *pair)
                };
                let sections: Value = candidate.periods.iter().map(section).collect();
                report["settings"] = with_pair(json!({ "autoscaling": sections }), candidate.otherwise);
                report["schedule_tried"] = json!(finding.cycle);
                report["split_at"] = rfc3339(finding.split_at).into();
                report["earlier"] = json!(finding.chosen.figures);
                report["later"] = json!(finding.later);
                report["whole"] = json!(finding.whole);
                report["present_on_later"] = json!(self.present);
                report["now"] = json!(self.now);
                report["after"] = json!(self.after);
                report["costs_more"] = self.dearer().is_some().into();
                report["currency"] = json!(self.after.and_then(|it| it.cost_per_day).map(|_| self.currency()));
                report["cuts"] = finding.forecast.cuts.into();
                report["wait_range_seconds"] = json!(finding.forecast.mean_wait_seconds);
                report["vm_hours_range_per_day"] = json!(finding.forecast.vm_hours_per_day);
                report["cost_range_per_day"] = json!(cost_range_per_day(finding, self.scenario));
                report["best_fixed_on_later"] = finding.hindsight.as_deref().map(fixed_pair).into();
                report["gain_over_best_fixed"] = Self::gain(finding).into();
                report["curve"] = finding.curve.iter().map(|trial| fixed_pair(trial)).collect();
            }
        }
        report
    }
}

fn cells(figures: &Figures) -> [String; 3] {
    [wait(figures.wait_mean_seconds), wait(figures.wait_p95_seconds), hours(figures.spare_vm_hours)]
}

/// A paragraph, a sentence to a line.
fn comment(lines: impl Iterator<Item = String>) -> io::Result<()> {
    for line in lines {
        writeln!(io::stdout(), "# {}", printable(&line).replace(". ", ".\n# "))?;
    }
    writeln!(io::stdout(), "#")
}

fn fixed_pair(trial: &Trial) -> Value {
    with_pair(json!(trial.figures), trial.candidate.otherwise)
}

fn with_pair(mut object: Value, pair: Pair) -> Value {
    object["idle_count"] = pair.count.into();
    object["idle_time_seconds"] = pair.seconds.into();
    object
}
