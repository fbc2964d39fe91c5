//! How long a job spent at each level of CPU use, from which its time on fewer cores follows.

use serde::{Deserialize, Serialize};

/// The cores that machine types and their shares have. For these the estimate loses nothing by the grouping.
const LEVELS: [f64; 16] = [0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 24.0, 32.0, 48.0, 64.0, 96.0];
/// Above this share of its cores, a job would have used more if it had had them.
const SATURATED: f64 = 0.9;

/// At most one band for each level.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Band>")]
pub struct Course(Vec<Band>);

/// Milliseconds on the clock, and of CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Band(u64, u64);

impl Band {
    fn cores(self) -> f64 {
        self.1 as f64 / self.0.max(1) as f64
    }

    fn level(self) -> usize {
        LEVELS.partition_point(|level| *level < self.cores())
    }
}

/// A builder may send any number.
impl From<Vec<Band>> for Course {
    fn from(bands: Vec<Band>) -> Self {
        let mut course = Self::default();
        bands.into_iter().for_each(|Band(millis, cpu_millis)| course.add(millis, cpu_millis));
        course
    }
}

impl Course {
    pub fn steady(millis: u64, cores: f64) -> Self {
        vec![Band(millis, (millis as f64 * cores).round() as u64)].into()
    }

    pub fn add(&mut self, millis: u64, cpu_millis: u64) {
        let added = Band(millis, cpu_millis);
        match self.0.iter_mut().find(|band| band.level() == added.level()) {
            _ if millis == 0 => {}
            Some(band) => *band = Band(band.0.saturating_add(millis), band.1.saturating_add(cpu_millis)),
            None => self.0.push(added),
        }
    }

    pub fn seconds(&self) -> f64 {
        self.seconds_on(f64::INFINITY)
    }

    /// Work that wanted more cores takes longer in proportion, and the rest takes as long.
    pub fn seconds_on(&self, cores: f64) -> f64 {
        self.0.iter().map(|Band(millis, cpu_millis)| (*millis as f64).max(*cpu_millis as f64 / cores)).sum::<f64>()
            / 1000.0
    }

    /// 1.1 if it takes a tenth longer on `cores` than on `usual`.
    pub fn slowdown(&self, cores: f64, usual: f64) -> f64 {
        if self.0.is_empty() { 1.0 } else { self.seconds_on(cores) / self.seconds_on(usual) }
    }

    /// Whether it used all of these cores for over half of its time.
    pub fn saturates(&self, cores: f64) -> bool {
        let at_the_limit = self.0.iter().filter(|band| band.cores() >= SATURATED * cores);
        at_the_limit.map(|band| band.0 as f64 / 1000.0).sum::<f64>() > self.seconds() / 2.0
    }
}
