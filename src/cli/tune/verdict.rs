//! What the search found, in sentences.

use spotrunner_replay::{Advice, Cycle, Finding, Measure, SECOND, TOLERANCE, Verdict};
use spotrunner_status::span;

use super::{
    money::{Spend, cost_range_per_day},
    report::Report,
};
use crate::{
    cli::simulate::{hours, wait},
    terminal::counted,
};

impl Report<'_> {
    pub fn verdict(&self) -> String {
        let measure = if self.target.measure == Measure::Mean { "mean wait" } else { "p95 wait" };
        let (target, jobs) = (wait(self.target.seconds()), self.input.trace.jobs());
        let too_short = format!(
            "The history is too short to tell: it has {} over {}, and needs {} over {} days",
            counted(jobs.len() as u64, "job"),
            span(self.input.trace.span() / SECOND),
            Advice::NEEDED_JOBS,
            Advice::NEEDED_DAYS,
        );
        let finding = match &self.advice {
            Advice::TooShort => return format!("{too_short}. `spotrunner simulate` can still replay it."),
            Advice::Unreachable(best) => {
                let (least, count) = (wait(self.target.wait_of(&best.figures)), best.candidate.otherwise.count);
                return format!(
                    "The target of {target} cannot be met: even with IdleCount = {count}, the {measure} is {least}. {}",
                    self.bottleneck()
                );
            }
            Advice::Found(finding) => finding,
        };
        let reached = self.target.wait_of(&finding.later);
        let result = format!("On the later part, which the search did not see, the {measure} is {}", wait(reached));
        match finding.verdict {
            Verdict::TooShort => {
                format!("{too_short}. Take these settings as a guess. {result}, for a target of {target}.")
            }
            Verdict::Met if reached <= self.target.seconds() => format!("The target of {target} is met. {result}."),
            Verdict::Met => format!("The target of {target} is met to within {:.0}%. {result}.", TOLERANCE * 100.0),
            Verdict::Missed | Verdict::Unreachable => format!(
                "The target of {target} is missed. {result}, so the load has changed or varies too much. Ask for a \
                 shorter wait, or fit to recent jobs with --from."
            ),
        }
    }

    pub fn currency(&self) -> &str {
        &self.scenario.settings.accounting.prices.currency
    }

    fn a_day(&self, spend: Spend) -> String {
        let money = spend.cost_per_day.map(|cost| format!("{cost:.2} {} and ", self.currency()));
        let (hours, wait) = (hours(spend.vm_hours_per_day), wait(spend.wait_mean_seconds));
        format!("{}{hours} VM-hours a day, with a mean wait of {wait}", money.unwrap_or_default())
    }

    pub fn dearer(&self) -> Option<String> {
        let (now, after) = self.now.zip(self.after)?;
        let percent = Some((after.rise_over(now)? * 100.0).round()).filter(|percent| *percent >= 1.0)?;
        let is_needless = self.present.as_ref().is_some_and(|it| self.target.wait_of(it) <= self.target.seconds());
        let advice =
            if is_needless { " The present ones met the target on the later part; you may keep them." } else { "" };
        Some(format!("These settings cost {percent}% more than the present ones.{advice}"))
    }

    /// Over the whole history.
    pub fn spending(&self) -> Vec<String> {
        let spends = [("Now", self.now), ("After", self.after)].into_iter();
        let mut lines: Vec<_> =
            spends.filter_map(|(when, spend)| Some(format!("{when}: {}.", self.a_day(spend?)))).collect();
        if self.now.is_some() && self.after.is_some_and(|it| it.cost_per_day.is_none()) {
            lines.push("To see money, add what `spotrunner prices` prints to the config.".into());
        }
        lines
    }

    pub fn forecast(&self, finding: &Finding) -> String {
        let ([shortest, longest], [fewest, most]) =
            (finding.forecast.mean_wait_seconds.map(wait), finding.forecast.vm_hours_per_day.map(hours));
        let money = cost_range_per_day(finding, self.scenario)
            .map(|[low, high]| format!("{low:.2} to {high:.2} {} and ", self.currency()));
        format!(
            "In the following days, expect a mean wait of {shortest} to {longest}, and {}{fewest} to {most} VM-hours a \
             day. That should hold five times in six, judged by {} cuts of the history.",
            money.unwrap_or_default(),
            finding.forecast.cuts,
        )
    }

    fn bottleneck(&self) -> String {
        let setup = &self.scenario.setup;
        let mut bounds = vec![format!("concurrent = {}", setup.concurrent)];
        for pool in &setup.pools {
            let [vms, builds] = match pool.policy.idle_counts_slots {
                true if pool.policy.limit != pool.most_jobs => ["max_instances", "max_use_count"],
                true => ["limit", "max_use_count"],
                false => ["limit", "MaxBuilds"],
            };
            bounds.extend(pool.policy.limit.map(|limit| format!("{vms} = {limit}")));
            bounds.extend(pool.policy.max_growth_rate.map(|rate| format!("MaxGrowthRate = {rate}")));
            bounds.extend(pool.policy.max_builds.filter(|most| *most == 1).map(|_| format!("{builds} = 1")));
            bounds.extend((pool.gap > 0).then(|| "strict_check_interval".into()));
        }
        bounds.sort();
        bounds.dedup();
        format!("Ask for a longer wait, or loosen what holds the jobs back: {}.", bounds.join(", "))
    }

    /// The share of the spare hours that the settings save beside the best fixed pair. It may be negative.
    pub fn gain(finding: &Finding) -> Option<f64> {
        let fixed = finding.hindsight.as_ref()?.figures.spare_vm_hours;
        (fixed > 0.0).then(|| ((1.0 - finding.later.spare_vm_hours / fixed) * 1000.0).round() / 1000.0)
    }

    pub fn comparison(&self, finding: &Finding) -> Vec<String> {
        let has_schedule = !finding.chosen.candidate.periods.is_empty();
        let mut lines = Vec::new();
        if let Some((gain, fixed)) = Self::gain(finding).zip(finding.hindsight.as_ref()) {
            let (pair, what) = (fixed.candidate.otherwise, if has_schedule { "This schedule" } else { "This pair" });
            lines.push(format!(
                "In hindsight, the cheapest fixed pair for that wait is IdleCount = {}, IdleTime = {}, with {} spare VM-hours.",
                pair.count,
                pair.seconds,
                hours(fixed.figures.spare_vm_hours),
            ));
            lines.push(match (gain * 100.0).round() as i64 {
                0 => format!("{what} needs as many."),
                percent @ 1.. => format!("{what} needs {percent}% fewer."),
                percent => format!("{what} needs {}% more.", -percent),
            });
        }
        lines.extend(
            match finding.cycle {
                None if !self.input.trace.is_dated => {
                    Some("The trace has no dates, so no schedule was tried; give --origin.")
                }
                None => Some("The history is too short for a schedule: a daily one needs 5 days, and a weekly one 11."),
                Some(Cycle::Daily) => {
                    Some("The history is too short to tell weekdays from weekends; that needs 11 days.")
                }
                Some(Cycle::Weekly) => None,
            }
            .map(String::from),
        );
        if finding.cycle.is_some() && !has_schedule {
            lines.push("No schedule gained enough over a fixed pair to be trusted.".into());
        }
        lines
    }
}
