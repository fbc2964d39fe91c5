//! The wait that the user will accept, and how sure a trial is to keep to it.

use super::trials::Toll;
use crate::{Figures, Millis, SECOND};

/// How far over the target the later part may come and still count as meeting it.
pub const TOLERANCE: f64 = 0.15;
/// In standard errors: the later part should keep within the tolerance 19 times in 20.
const CAUTION: f64 = 1.65;
const FEWEST_BLOCKS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Mean,
    P95,
}

#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub measure: Measure,
    pub wait: Millis,
}

impl Target {
    pub fn seconds(self) -> f64 {
        self.wait as f64 / SECOND as f64
    }

    pub fn wait_of(self, figures: &Figures) -> f64 {
        match self.measure {
            Measure::Mean => figures.wait_mean_seconds,
            Measure::P95 => figures.wait_p95_seconds,
        }
    }

    /// One job's share, chosen so that either kind of target is a bound on a mean, which hours can be summed for.
    pub(super) fn penalty(self, wait: Millis) -> f64 {
        match self.measure {
            Measure::Mean => wait as f64 / SECOND as f64,
            Measure::P95 => f64::from(wait > self.wait),
        }
    }

    /// The highest mean penalty that meets the target.
    pub(super) fn allowed(self) -> f64 {
        match self.measure {
            Measure::Mean => self.seconds(),
            Measure::P95 => 0.05,
        }
    }

    /// The mean penalty, raised where days differ so much that other days could miss the target.
    pub(super) fn outlook(self, penalty: f64, hours: &[Toll]) -> f64 {
        // A percentile leaps to the boot time as soon as too many jobs are late, so the tolerance is no help.
        let tolerance = if self.measure == Measure::Mean { TOLERANCE } else { 0.0 };
        ((penalty + CAUTION * standard_error(penalty, hours)) / (1.0 + tolerance)).clamp(penalty, 2.0 * penalty)
    }
}

/// How far the mean penalty of a history half as long is likely to be from this one's. Jobs come in bursts, so it is
/// days that vary freely, or in a short history some hours.
fn standard_error(penalty: f64, hours: &[Toll]) -> f64 {
    let excess = |block: &[Toll]| block.iter().map(|hour| hour.penalty - penalty * hour.jobs).sum::<f64>();
    let blocks = hours.chunks((hours.len() / FEWEST_BLOCKS).clamp(1, 24));
    let count = blocks.len().max(2) as f64;
    let variance = blocks.map(|block| excess(block).powi(2)).sum::<f64>() * count / (count - 1.0);
    // This history's own variance, and twice that for the shorter one.
    (3.0 * variance).sqrt() / hours.iter().map(|hour| hour.jobs).sum::<f64>()
}
