//! Finds a weekly schedule that is cheaper than a fixed pair, if there is one to be trusted.
//!
//! A schedule has at most three parts: some hours of the working days, their other hours, and the days off. Each part
//! takes the fixed pair that did best in its hours, at one price for waiting. A replay then corrects that estimate.

use std::{ops::Range, sync::Arc};

use chrono::{Datelike, Timelike};
use rayon::prelude::*;

use super::{
    Candidate, Pair, Trial,
    pairs::{Test, cheapest},
    trials::{Toll, Trials},
};
use crate::{DAY, HOUR, Millis, ReplayError, date_of};

/// Working days and days off, as `Periods` writes them, and which days from Monday on are off.
const WEEKS: [(&str, &str, &[usize]); 3] =
    [("*", "", &[]), ("mon-fri", "sat,sun", &[5, 6]), ("sun-thu", "fri,sat", &[4, 5])];
/// Narrower parts fit the hours in which bursts happened to come.
const SHORTEST_PART_HOURS: usize = 8;
/// A correction may halve or double the counts and times.
const MOST_STEPS: isize = 15;
/// A schedule is more to maintain and easier to fit to chance, so it must save this share.
const LEAST_GAIN: f64 = 0.04;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cycle {
    /// Every day is a working day.
    Daily,
    Weekly,
}

type Week = [[Toll; 24]; 7];

struct Estimate {
    week: usize,
    hours: Range<usize>,
    /// The trial that each part takes its pair from: within the hours, outside them, and on days off.
    choices: [usize; 3],
}

/// One trial's tolls for one entry of [`WEEKS`].
struct Sums {
    /// On working days, before each hour.
    before: [Toll; 25],
    days_off: Toll,
}

/// Every fixed trial's tolls on some of the days.
struct Evidence(Vec<Vec<Sums>>);

impl Cycle {
    pub(super) fn shown_by(history: Millis) -> Option<Self> {
        [(7 * DAY, Self::Weekly), (3 * DAY, Self::Daily)]
            .into_iter()
            .find(|(least, _)| history >= *least)
            .map(|it| it.1)
    }
}

impl Trials<'_> {
    /// `fixed` is the pair to beat, and `aim` the highest mean penalty.
    pub fn cheapest_schedule(&self, fixed: &Trial, cycle: Cycle, aim: f64) -> Result<Option<Arc<Trial>>, ReplayError> {
        let (trials, passes) = (self.fixed(), &|trial: &Trial| trial.penalty <= aim);
        let all = self.evidence(&trials, cycle, |_| true);
        let price = all.lowest_price(aim);
        let halves = [0, 1].map(|parity| self.evidence(&trials, cycle, |day| day % 2 == parity));
        if halves[0].gain_on(&halves[1], aim) + halves[1].gain_on(&halves[0], aim) <= LEAST_GAIN * fixed.cost() {
            return Ok(None);
        }
        let pairs: Vec<_> = trials.iter().map(|trial| trial.candidate.otherwise).collect();
        // The estimate leaps from too long a wait to too short, so the schedules on both sides are corrected.
        let mut candidates = [0.95, 1.0].map(|factor| all.best(price * factor).candidate(&pairs)).to_vec();
        candidates.dedup();
        let corrected = candidates.par_iter().map(|candidate| self.correct(candidate, passes));
        let corrected = corrected.collect::<Result<Vec<_>, _>>()?.concat();
        Ok(cheapest(&corrected, passes).filter(|trial| trial.cost() < fixed.cost() * (1.0 - LEAST_GAIN)))
    }

    /// Makes it just pass: by its counts and then its times, and by its times alone.
    fn correct(&self, candidate: &Candidate, passes: Test<'_>) -> Result<Vec<Arc<Trial>>, ReplayError> {
        let mut tried = Vec::new();
        let mut least = |vary: &dyn Fn(isize) -> Candidate| {
            let (mut low, mut high) = (-MOST_STEPS, MOST_STEPS + 1);
            while low < high {
                let middle = (low + high).div_euclid(2);
                let trial = self.run(vary(middle))?;
                (low, high) = if passes(&trial) { (low, middle) } else { (middle + 1, high) };
                tried.push(trial);
            }
            Ok(low)
        };
        let steps = least(&|steps| candidate.with_higher_counts(steps))?;
        least(&|rungs| candidate.with_higher_counts(steps).with_longer_times(rungs))?;
        if !self.is_large() {
            least(&|rungs| candidate.with_higher_counts(steps - 1).with_longer_times(rungs))?;
            least(&|rungs| candidate.with_longer_times(rungs))?;
        }
        Ok(tried)
    }

    fn evidence(&self, trials: &[Arc<Trial>], cycle: Cycle, counts: impl Fn(i32) -> bool) -> Evidence {
        let weeks = if cycle == Cycle::Weekly { &WEEKS[..] } else { &WEEKS[..1] };
        let place = |hour: usize| {
            let local =
                date_of(self.first_hour() + hour as Millis * HOUR + HOUR / 2).with_timezone(&self.question.zone);
            let weekday = local.weekday().num_days_from_monday() as usize;
            counts(local.num_days_from_ce()).then_some((weekday, local.hour() as usize))
        };
        let places: Vec<_> = (0..trials[0].hours.len()).map(place).collect();
        let sums = |trial: &Arc<Trial>| {
            let mut week = Week::default();
            for (place, toll) in places.iter().zip(&trial.hours) {
                place.iter().for_each(|(day, hour)| week[*day][*hour] += *toll);
            }
            weeks.iter().map(|(.., days_off)| Sums::new(&week, days_off)).collect()
        };
        Evidence(trials.iter().map(sums).collect())
    }
}

impl Sums {
    fn new(week: &Week, days_off: &[usize]) -> Self {
        let mut sums = Self { before: Default::default(), days_off: Toll::default() };
        for (day, hours) in week.iter().enumerate() {
            for (hour, toll) in hours.iter().enumerate() {
                match days_off.contains(&day) {
                    true => sums.days_off += *toll,
                    false => sums.before[hour + 1..].iter_mut().for_each(|sum| *sum += *toll),
                }
            }
        }
        sums
    }

    fn parts(&self, hours: &Range<usize>, worth: impl Fn(Toll) -> f64) -> [f64; 3] {
        let within = worth(self.before[hours.end]) - worth(self.before[hours.start]);
        [within, worth(self.before[24]) - within, worth(self.days_off)]
    }
}

/// Spare hours and waits as one sum, with `price` hours for each unit of penalty.
fn priced(price: f64) -> impl Fn(Toll) -> f64 + Copy {
    move |toll| toll.spare_hours + price * toll.penalty
}

impl Evidence {
    /// The lowest at which the best schedule's mean penalty is at most `aim`.
    fn lowest_price(&self, aim: f64) -> f64 {
        let allowed = aim * self.0[0][0].before[24].jobs;
        let (mut low, mut high) = (1e-6_f64, 1e4_f64);
        while high / low > 1.01 {
            let middle = (low * high).sqrt();
            let is_enough = self.total(&self.best(middle), |toll| toll.penalty) <= allowed;
            (low, high) = if is_enough { (low, middle) } else { (middle, high) };
        }
        high
    }

    fn best(&self, price: f64) -> Estimate {
        let windows = (0..24).flat_map(|start| (start + SHORTEST_PART_HOURS..=24).map(move |end| start..end));
        let windows = windows.filter(|hours| hours.len() == 24 || hours.len() <= 24 - SHORTEST_PART_HOURS);
        let layouts = (0..self.0[0].len()).flat_map(|week| windows.clone().map(move |hours| (week, hours)));
        let estimates = layouts.map(|(week, hours)| self.best_for(week, hours, price));
        let totalled = estimates.map(|estimate| (self.total(&estimate, priced(price)), estimate));
        totalled.min_by(|one, other| one.0.total_cmp(&other.0)).expect("there are layouts").1
    }

    fn best_for(&self, week: usize, hours: Range<usize>, price: f64) -> Estimate {
        let (mut least, mut choices) = ([f64::INFINITY; 3], [0; 3]);
        for (trial, sums) in self.0.iter().enumerate() {
            for (part, worth) in sums[week].parts(&hours, priced(price)).into_iter().enumerate() {
                if worth < least[part] {
                    (least[part], choices[part]) = (worth, trial);
                }
            }
        }
        Estimate { week, hours, choices }
    }

    fn total(&self, estimate: &Estimate, worth: impl Fn(Toll) -> f64 + Copy) -> f64 {
        let part = |(part, trial): (usize, usize)| self.0[trial][estimate.week].parts(&estimate.hours, worth)[part];
        estimate.choices.into_iter().enumerate().map(part).sum()
    }

    /// The spare hours that the schedule which these days suggest saves on other days, beside fixed pairs that wait
    /// as long there.
    fn gain_on(&self, other: &Self, aim: f64) -> f64 {
        let estimate = self.best(self.lowest_price(aim));
        let penalty = other.total(&estimate, |toll| toll.penalty);
        let mut fixed: Vec<_> = other.0.iter().map(|sums| sums[0].before[24]).collect();
        fixed.sort_by(|one, next| one.spare_hours.total_cmp(&next.spare_hours));
        let (too_slow, quick) = fixed.split_at(fixed.iter().take_while(|toll| toll.penalty > penalty).count());
        let nearest = too_slow.iter().min_by(|one, next| one.penalty.total_cmp(&next.penalty));
        let spare_hours = match (nearest, quick.first()) {
            // The pair that would wait just as long lies between two that were tried.
            (Some(slow), Some(quick)) => {
                let share = (slow.penalty - penalty) / (slow.penalty - quick.penalty);
                slow.spare_hours + share * (quick.spare_hours - slow.spare_hours)
            }
            (Some(only), None) | (None, Some(only)) => only.spare_hours,
            (None, None) => 0.0,
        };
        spare_hours - other.total(&estimate, |toll| toll.spare_hours)
    }
}

impl Estimate {
    fn candidate(&self, pairs: &[Pair]) -> Candidate {
        let ([within, outside, off], (working_days, days_off, _)) =
            (self.choices.map(|it| pairs[it]), WEEKS[self.week]);
        let mut candidate = Candidate::fixed(if self.hours.len() == 24 { within } else { outside });
        let hours = format!("* * {}-{} * * {working_days} *", self.hours.start, self.hours.end - 1);
        let days_off = (!days_off.is_empty()).then(|| (format!("* * * * * {days_off} *"), off));
        let periods = [(hours, within)].into_iter().chain(days_off);
        candidate.periods = periods.filter(|(_, pair)| *pair != candidate.otherwise).collect();
        candidate
    }
}
