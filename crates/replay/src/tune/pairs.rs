//! Finds the cheapest fixed `IdleCount` and `IdleTime`.
//!
//! Waits fall as either rises. So each count has a shortest time that will do, and only those need comparing.

use std::{collections::BTreeSet, sync::Arc};

use rayon::prelude::*;

use super::{
    Candidate, Pair, Trial,
    trials::{Trials, Tried},
};
use crate::{ReplayError, TracedJob, engine::MOST_SPARES};

const SURVEYED_SECONDS: [u32; 9] = [0, 60, 150, 300, 600, 1200, 2400, 4800, 14_400];
/// A survey goes on to settings that cost this many times the cheapest that will do.
const SURVEYED_COST: f64 = 2.5;
const BRIEF_SURVEY: (&[u32], f64) = (&[0, 150, 600, 2400], 1.3);

/// Whether a trial's waits are short enough.
pub(super) type Test<'a> = &'a (dyn Fn(&Trial) -> bool + Sync);

impl Trials<'_> {
    /// No idle settings give shorter waits to speak of.
    pub fn most_generous(&self) -> Tried {
        self.run(Candidate::fixed(Pair::on_rung(self.most_useful_count(), Pair::top_rung())))
    }

    /// Tries pairs on both sides of the test, for the curve and for a schedule to choose from.
    pub fn survey(&self, passes: Test<'_>) -> Result<(), ReplayError> {
        let (mut times, reach) = if self.is_large() { BRIEF_SURVEY } else { (&SURVEYED_SECONDS[..], SURVEYED_COST) };
        let mut cheapest = f64::INFINITY;
        for count in self.counts() {
            let mut row: Vec<Arc<Trial>> = Vec::new();
            for seconds in times.chunks(2) {
                let tried = seconds.par_iter().map(|&seconds| self.run(Candidate::fixed(Pair { count, seconds })));
                row.extend(tried.collect::<Result<Vec<_>, _>>()?);
                cheapest = row.iter().filter(|trial| passes(trial)).map(|trial| trial.cost()).fold(cheapest, f64::min);
                if row[row.len() - 1].cost() > reach * cheapest {
                    break;
                }
            }
            times = &times[..row.iter().take_while(|trial| trial.cost() <= reach * cheapest).count()];
            if times.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// `None` if no pair passes.
    pub fn cheapest_pair(&self, passes: Test<'_>) -> Result<Option<Arc<Trial>>, ReplayError> {
        let mut counts = BTreeSet::new();
        // From the highest down, since short times are quick to rule out once something passes.
        let mut next = self.counts_up_to_one_that_needs_no_time(passes)?;
        while !next.is_empty() {
            for both in next.rchunks(2) {
                let known = self.fixed();
                both.par_iter().try_for_each(|count| self.shorten(*count, &known, passes))?;
            }
            counts.extend(next);
            let Some(best) = cheapest(&self.fixed(), passes).map(|trial| trial.candidate.otherwise.count) else {
                break;
            };
            let neighbours = [counts.range(..best).next_back(), counts.range(best + 1..).next()];
            let near = (best / if self.is_large() { 3 } else { 10 }).max(1);
            let apart = neighbours.into_iter().flatten().filter(|other| other.abs_diff(best) > near);
            next = apart.map(|other| other.midpoint(best)).filter(|count| !counts.contains(count)).collect();
        }
        Ok(cheapest(&self.fixed(), passes))
    }

    fn counts_up_to_one_that_needs_no_time(&self, passes: Test<'_>) -> Result<Vec<u32>, ReplayError> {
        let mut counts = Vec::new();
        for count in self.counts() {
            counts.push(count);
            let trial = self.run(Candidate::fixed(Pair { count, seconds: 0 }))?;
            if cheapest(&self.fixed(), passes).is_some_and(|best| best.cost() <= trial.cost()) {
                break;
            }
        }
        Ok(counts)
    }

    /// Bisects for the count's shortest time that passes, as long as that could be the cheapest pair.
    fn shorten(&self, count: u32, known: &[Arc<Trial>], passes: Test<'_>) -> Result<(), ReplayError> {
        let to_beat = cheapest(known, passes).map_or(f64::INFINITY, |best| best.cost());
        let is_too_long = |trial: &Trial| passes(trial) || trial.cost() > to_beat;
        let (mut low, mut high) = (0, Pair::top_rung() + 1);
        for trial in known {
            let pair = trial.candidate.otherwise;
            match is_too_long(trial) {
                true if pair.count <= count => high = high.min(pair.rung() + usize::from(pair.count < count)),
                false if pair.count >= count => low = low.max(pair.rung() + usize::from(pair.count == count)),
                _ => {}
            }
        }
        while low < high {
            // Long times mean large fleets, which are slow to replay.
            let middle = low.midpoint(high).min(low + 30);
            let trial = self.run(Candidate::fixed(Pair::on_rung(count, middle)))?;
            if !passes(&trial) && trial.cost() >= to_beat {
                break;
            }
            (low, high) = if passes(&trial) { (low, middle) } else { (middle + 1, high) };
        }
        Ok(())
    }

    /// 0, 1, 2, 4 and so on.
    fn counts(&self) -> impl Iterator<Item = u32> {
        let most = self.most_useful_count();
        std::iter::successors(Some(0), move |count| (*count < most).then(|| (count * 2).clamp(1, most)))
    }

    /// The most builders that could be busy, or be making up for one that is, at one time.
    fn most_useful_count(&self) -> u32 {
        let (setup, boot) = (self.question.setup, self.question.conditions.boot);
        let mut ends: Vec<_> = self.jobs.iter().map(|job| job.queued_at + boot + job.duration).collect();
        ends.sort_unstable();
        let at_once = |(index, job): (usize, &TracedJob)| {
            (index + 1).saturating_sub(ends.partition_point(|end| *end < job.queued_at))
        };
        let demand = self.jobs.iter().enumerate().map(at_once).max().unwrap_or(1) as u32;
        let limit = setup.pools.iter().map(|pool| pool.policy.limit.unwrap_or(u32::MAX)).max().unwrap_or(1);
        demand.min(limit).min(setup.concurrent.saturating_mul(2)).clamp(1, MOST_SPARES)
    }
}

pub(super) fn cheapest(trials: &[Arc<Trial>], passes: Test<'_>) -> Option<Arc<Trial>> {
    trials.iter().filter(|trial| passes(trial)).min_by(|one, other| one.cost().total_cmp(&other.cost())).cloned()
}
