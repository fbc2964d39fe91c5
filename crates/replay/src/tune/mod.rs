//! Searches the earlier part of a history for the cheapest idle settings, and tries them on the later part.

mod candidate;
mod forecast;
mod pairs;
mod target;
mod trials;
mod week;

use std::sync::Arc;

pub use candidate::{Candidate, Pair};
use chrono_tz::Tz;
pub use forecast::Forecast;
pub use target::{Measure, TOLERANCE, Target};
pub use trials::Trial;
pub use week::Cycle;

use self::trials::Trials;
use crate::{
    Conditions, DAY, Figures, HOUR, Millis, Outcome, ReplayError, Setup, Trace, TracedJob, replay, trace::span,
};

/// Jobs and time without which there is no search.
const LEAST_HISTORY: (usize, Millis) = (60, 6 * HOUR);
/// Jobs and time without which the result is only a guess.
const TELLING_HISTORY: (usize, Millis) = (300, 3 * DAY);

pub struct Question<'a> {
    pub trace: &'a Trace,
    /// Each of its pools is given the same idle settings.
    pub setup: &'a Setup,
    pub conditions: Conditions,
    pub target: Target,
    pub zone: Tz,
    /// Called after each replay, from any thread.
    pub progress: &'a (dyn Fn(Stage) + Sync),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Pairs,
    Schedule,
    Hindsight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// On the later part, within the tolerance.
    Met,
    Missed,
    /// No idle settings meet it on the earlier part.
    Unreachable,
    TooShort,
}

#[derive(Debug)]
pub enum Advice {
    TooShort,
    /// With the shortest waits that there can be.
    Unreachable(Arc<Trial>),
    Found(Box<Finding>),
}

#[derive(Debug)]
pub struct Finding {
    pub verdict: Verdict,
    /// When the later part begins.
    pub split_at: Millis,
    /// The settings to use, with their figures on the earlier part.
    pub chosen: Arc<Trial>,
    pub later: Figures,
    pub whole: Figures,
    pub forecast: Forecast,
    /// Of the whole history under the settings.
    pub outcome: Outcome,
    /// The kind of schedule that was looked for, if the history allowed any.
    pub cycle: Option<Cycle>,
    /// The cheapest fixed pair that waits no longer on the later part, searched for on that part itself.
    pub hindsight: Option<Arc<Trial>>,
    /// The fixed pairs that no other beat in both wait and cost on the earlier part, the cheapest first.
    pub curve: Vec<Arc<Trial>>,
}

impl Advice {
    pub const NEEDED_JOBS: usize = TELLING_HISTORY.0;
    pub const NEEDED_DAYS: Millis = TELLING_HISTORY.1 / DAY;

    pub fn verdict(&self) -> Verdict {
        match self {
            Self::TooShort => Verdict::TooShort,
            Self::Unreachable(_) => Verdict::Unreachable,
            Self::Found(finding) => finding.verdict,
        }
    }
}

pub fn tune(question: &Question<'_>) -> Result<Advice, ReplayError> {
    let Question { trace, setup, conditions, target, zone, .. } = *question;
    let has = |(jobs, time)| trace.jobs().len() >= jobs && span(trace.jobs()) >= time;
    let (earlier, later) = split(trace.jobs());
    if !has(LEAST_HISTORY) || earlier.is_empty() {
        return Ok(Advice::TooShort);
    }
    let fitting = Trials::new(earlier, question, Stage::Pairs);
    let generous = fitting.most_generous()?;
    if generous.penalty > target.allowed() {
        return Ok(Advice::Unreachable(generous));
    }
    let cycle = Cycle::shown_by(span(earlier)).filter(|_| trace.is_dated);
    let chosen = fit(&fitting, generous, cycle)?;

    let checking = Trials::new(later, question, Stage::Hindsight);
    let later_figures = checking.run(chosen.candidate.clone())?.figures.clone();
    let wait = target.wait_of(&later_figures);
    let verdict = match wait <= target.seconds() * (1.0 + TOLERANCE) {
        _ if !has(TELLING_HISTORY) => Verdict::TooShort,
        true => Verdict::Met,
        false => Verdict::Missed,
    };
    let (hindsight, whole) = rayon::join(
        || checking.cheapest_pair(&|trial| target.wait_of(&trial.figures) <= wait),
        || replay(trace.jobs(), &setup.with_schedule(&chosen.candidate.schedule(zone)), conditions),
    );
    let outcome = whole?;
    Ok(Advice::Found(Box::new(Finding {
        verdict,
        split_at: later[0].queued_at,
        chosen,
        later: later_figures,
        whole: outcome.figures(),
        forecast: Forecast::of(trace.jobs(), &outcome),
        outcome,
        cycle,
        hindsight: hindsight?,
        curve: curve(fitting.fixed(), target),
    })))
}

/// After two thirds of the time, unless that leaves either part with few of the jobs. No moment is split.
fn split(jobs: &[TracedJob]) -> (&[TracedJob], &[TracedJob]) {
    let before = |moment: Millis| jobs.partition_point(|job| job.queued_at < moment);
    let by_time = before(jobs[0].queued_at + span(jobs) * 2 / 3);
    jobs.split_at(before(jobs[by_time.clamp(jobs.len() / 2, jobs.len() * 5 / 6)].queued_at))
}

/// `generous` meets the target.
fn fit(trials: &Trials<'_>, generous: Arc<Trial>, cycle: Option<Cycle>) -> Result<Arc<Trial>, ReplayError> {
    let allowed = trials.question.target.allowed();
    // Where `concurrent` or `limit` makes most of the wait, a margin for chance is dear or not to be had.
    let enough = generous.penalty.midpoint(allowed);
    let passes = |trial: &Trial| trial.outlook <= allowed || trial.penalty <= enough;
    trials.survey(&passes)?;
    let fixed = trials.cheapest_pair(&passes)?.unwrap_or(generous);
    let Some(cycle) = cycle else { return Ok(fixed) };
    trials.enter(Stage::Schedule);
    // Under a schedule days differ by design, so it takes the fixed pair's margin and not one of its own.
    let aim = fixed.penalty.max(allowed * fixed.penalty / fixed.outlook.max(f64::MIN_POSITIVE));
    Ok(trials.cheapest_schedule(&fixed, cycle, aim)?.unwrap_or(fixed))
}

fn curve(mut trials: Vec<Arc<Trial>>, target: Target) -> Vec<Arc<Trial>> {
    // The most generous pair would dwarf the rest.
    trials.retain(|trial| trial.candidate.otherwise.rung() < Pair::top_rung());
    trials.sort_by(|one, other| one.cost().total_cmp(&other.cost()));
    let mut shortest = f64::INFINITY;
    trials.retain(|trial| {
        let wait = target.wait_of(&trial.figures);
        let is_shorter = wait < shortest;
        shortest = shortest.min(wait);
        is_shorter
    });
    trials
}
