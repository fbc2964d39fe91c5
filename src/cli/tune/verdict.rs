//! What the search found, in sentences.

use spotrunner_replay::{Advice, Cycle, Finding, Measure, SECOND, TOLERANCE, Verdict};
use spotrunner_status::span;

use super::report::Report;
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
            span((jobs[jobs.len() - 1].queued_at - jobs[0].queued_at) / SECOND),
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
