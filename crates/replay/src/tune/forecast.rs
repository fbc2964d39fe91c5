//! What the following days will be like under the settings, judged by how the history's own days differ.

use crate::{DAY, HOUR, Millis, Outcome, SECOND, TracedJob, trace::span};

const FEWEST_CUTS: Millis = 6;
/// The history's own variance, and three times that for following days that last a third as long.
const VARIANCE_FACTOR: f64 = 1.0 + 3.0;
/// In standard errors: five times in six, when those are taken from as few as six cuts.
const WIDTH: f64 = 1.6;
/// Load drifts in ways that no past day shows, so even days that are all alike leave this share open.
const DRIFT: f64 = 0.2;
/// The settings were chosen for doing well on most of these days, so other days wait longer.
const FLATTERY_SECONDS: f64 = 2.0;

/// For a stretch of days a third as long as the history. Each range is meant to hold five times in six.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forecast {
    pub cuts: usize,
    pub mean_wait_seconds: [f64; 2],
    pub vm_hours_per_day: [f64; 2],
}

/// One cut's share of a ratio, such as seconds waited per job.
#[derive(Clone, Copy, Default)]
struct Share {
    amount: f64,
    per: f64,
}

impl Forecast {
    pub(super) fn of(jobs: &[TracedJob], outcome: &Outcome) -> Self {
        let (first, span) = (jobs[0].queued_at, span(jobs) + 1);
        // Jobs come in bursts, so it is days that vary freely, or in a short history some hours.
        let cuts = (span / DAY).max(FEWEST_CUTS);
        let cut_of = |moment: Millis| ((moment - first).max(0) * cuts / span) as usize;

        let mut waits = vec![Share::default(); cuts as usize];
        for (job, wait) in jobs.iter().zip(&outcome.waits) {
            let cut = &mut waits[cut_of(job.queued_at)];
            *cut = Share { amount: cut.amount + *wait as f64 / SECOND as f64, per: cut.per + 1.0 };
        }
        let mut hours = vec![Share { amount: 0.0, per: span as f64 / (cuts * DAY) as f64 }; cuts as usize];
        let timeline = &outcome.timeline;
        for (index, slice) in timeline.slices.iter().enumerate() {
            let cut = cut_of(timeline.start + index as Millis * timeline.width).min(hours.len() - 1);
            hours[cut].amount += slice.vms() as f64 / HOUR as f64;
        }
        Self {
            cuts: cuts as usize,
            mean_wait_seconds: range(&waits, FLATTERY_SECONDS),
            vm_hours_per_day: range(&hours, 0.0),
        }
    }
}

fn range(cuts: &[Share], headroom: f64) -> [f64; 2] {
    let total = |cuts: &[Share]| cuts.iter().fold((0.0, 0.0), |sum, cut| (sum.0 + cut.amount, sum.1 + cut.per));
    let (amount, per) = total(cuts);
    let (mean, count) = (amount / per, cuts.len() as f64);
    let squares: f64 = cuts.iter().map(|cut| (cut.amount - mean * cut.per).powi(2)).sum();
    let error = (VARIANCE_FACTOR * squares * count / (count - 1.0)).sqrt() / per;
    // The latest third counts twice, as the likeliest to go on.
    let (late_amount, late_per) = total(&cuts[cuts.len() * 2 / 3..]);
    let middle = (amount + late_amount) / (per + late_per);
    let margin = (WIDTH * error).hypot(DRIFT * middle);
    [((middle - margin).max(0.0) * 10.0).floor() / 10.0, ((middle + margin + headroom) * 10.0).ceil() / 10.0]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range_of(means: [f64; 6]) -> [f64; 2] {
        range(&means.map(|mean| Share { amount: mean * 100.0, per: 100.0 }), 0.0)
    }

    #[test]
    fn days_that_are_alike_leave_only_the_drift() {
        assert_eq!(range_of([20.0; 6]), [16.0, 24.0]);
    }

    #[test]
    fn days_that_differ_widen_the_range_which_never_goes_below_zero() {
        let [low, high] = range_of([15.0, 25.0, 15.0, 25.0, 15.0, 25.0]);
        assert!(low < 15.0 && high > 25.0, "{low} to {high}");
        assert_eq!(range_of([0.0, 0.0, 90.0, 0.0, 0.0, 0.0])[0], 0.0);
    }

    #[test]
    fn the_latest_days_weigh_most() {
        let (rising, falling) =
            (range_of([10.0, 10.0, 10.0, 10.0, 20.0, 20.0]), range_of([20.0, 20.0, 10.0, 10.0, 10.0, 10.0]));
        assert!(rising[0] > falling[0] && rising[1] > falling[1], "{rising:?} {falling:?}");
    }
}
