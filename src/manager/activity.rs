//! The last day's load, a minute at a time, and the time that VMs spend in each state.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use tokio::time::Instant;

use super::Manager;
use crate::{
    status::{BuilderState, JobState, Sample},
    store::Table,
};

const KEY: &str = "activity";
const MINUTES_KEPT: i64 = 24 * 60;
const MINUTES_BETWEEN_SAVES: i64 = 10;

pub struct Activity {
    pub samples: Arc<VecDeque<Sample>>,
    counted_until: Instant,
}

impl Default for Activity {
    fn default() -> Self {
        Self { samples: Arc::default(), counted_until: Instant::now() }
    }
}

impl Manager {
    /// A chart is not worth refusing to start for.
    pub(super) fn recall_activity(&mut self) {
        self.activity.samples = Arc::new(self.services.store.get(Table::Facts, KEY).ok().flatten().unwrap_or_default());
    }

    pub(super) fn save_activity(&self) {
        self.services.written(self.services.store.put(Table::Facts, KEY, &*self.activity.samples));
    }

    pub(super) fn sample_activity(&mut self) {
        let elapsed = std::mem::replace(&mut self.activity.counted_until, Instant::now()).elapsed().as_secs_f64();
        let mut counts = BTreeMap::<_, u32>::new();
        for builder in self.builders.values() {
            *counts.entry((builder.record.pool.as_str(), builder.shown_state())).or_default() += 1;
        }
        for ((pool, state), count) in &counts {
            let seconds = self.services.metrics.vm_seconds.with_label_values(&[pool, state.label()]);
            seconds.inc_by(elapsed * f64::from(*count));
        }
        let total = |wanted| counts.iter().filter(|((_, state), _)| *state == wanted).map(|(_, count)| count).sum();
        let sample = Sample {
            minute: self.services.now().timestamp() / 60,
            busy: total(BuilderState::Busy),
            idle: total(BuilderState::Idle),
            booting: total(BuilderState::Booting),
            waiting: self.jobs.values().filter(|job| job.shown_state() == JobState::Waiting).count() as u32,
        };
        let begins_a_minute = add(Arc::make_mut(&mut self.activity.samples), sample);
        if begins_a_minute && sample.minute % MINUTES_BETWEEN_SAVES == 0 {
            self.save_activity();
        }
    }
}

/// True if the sample is its minute's first.
fn add(samples: &mut VecDeque<Sample>, sample: Sample) -> bool {
    let load = |it: &Sample| (it.busy + it.waiting, it.busy + it.idle + it.booting, it.idle);
    match samples.back_mut() {
        Some(last) if last.minute == sample.minute => {
            *last = std::cmp::max_by_key(*last, sample, load);
            false
        }
        _ => {
            // The upper bound matters when the clock has been set back.
            samples.retain(|old| (sample.minute - MINUTES_KEPT + 1..sample.minute).contains(&old.minute));
            samples.push_back(sample);
            true
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_day_of_each_minutes_busiest_moment_is_kept_in_order() {
        let mut samples = VecDeque::new();
        for (minute, busy) in (0..2000).flat_map(|minute| [(minute, 1), (minute, 5), (minute, 2)]) {
            add(&mut samples, Sample { minute, busy, ..Sample::default() });
        }
        assert!(samples.iter().map(|sample| (sample.minute, sample.busy)).eq((560..2000).map(|minute| (minute, 5))));
        add(&mut samples, Sample { minute: 1000, ..Sample::default() });
        assert!(samples.iter().map(|sample| sample.minute).eq(560..=1000));
    }
}
