//! What keeps going wrong for a runner's jobs. One success ends a streak, and so does an hour without a failure.

use std::{collections::BTreeMap, time::Duration};

use spotrunner_gitlab::LogFault;
use spotrunner_pool::BuilderName;
use spotrunner_protocol::{BucketFault, CacheUse};
use tokio::time::Instant;

const TELLING: u32 = 3;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

/// An attempt that failed before its script.
#[derive(Clone)]
pub struct FalseStart {
    pub job: u64,
    pub project: u64,
    pub blame: Blame,
    /// Masked.
    pub cause: String,
    /// The job goes on to another builder.
    pub moves: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Blame {
    /// It may be the project's own mistake.
    Unknown,
    Runner,
    /// It got no builder within `max_wait`.
    Wait,
}

/// Failures in a row, with the last one.
pub struct Streak<T>(Option<(u32, Instant, T)>);

#[derive(Default)]
pub struct Streaks {
    pub restores: Streak<BucketFault>,
    pub saves: Streak<BucketFault>,
    /// With whether the runner, and not one project, is the likely cause.
    starts: Streak<(FalseStart, bool)>,
    starts_on: BTreeMap<BuilderName, Streak<(FalseStart, bool)>>,
    pub cut_logs: Streak<LogFault>,
}

impl<T> Default for Streak<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T> Streak<T> {
    pub fn latest(&self) -> Option<(u32, &T)> {
        self.0.as_ref().filter(|(_, at, _)| at.elapsed() < FORGOTTEN_AFTER).map(|(count, _, last)| (*count, last))
    }

    pub fn telling(&self) -> Option<(u32, &T)> {
        self.latest().filter(|(count, _)| *count >= TELLING)
    }

    /// `None` is a success.
    pub fn note(&mut self, failure: Option<T>) {
        let earlier = self.latest().map_or(0, |(count, _)| count);
        self.0 = failure.map(|failure| (earlier.saturating_add(1), Instant::now(), failure));
    }
}

impl Streak<(FalseStart, bool)> {
    /// A misspelt image or a deleted branch fails one project's jobs, on any runner.
    fn note_false_start(&mut self, start: FalseStart) {
        let is_ours = start.blame != Blame::Unknown
            || self.latest().is_some_and(|(_, (last, is_ours))| *is_ours || last.project != start.project);
        self.note(Some((start, is_ours)));
    }

    fn ours(&self) -> Option<(u32, &FalseStart)> {
        self.telling().and_then(|(count, (last, is_ours))| is_ours.then_some((count, last)))
    }
}

impl Streaks {
    pub fn note_caches(&mut self, used: CacheUse) {
        let restores = (&mut self.restores, used.errors, used.hits.max(used.misses));
        for (streak, errors, successes) in [restores, (&mut self.saves, used.save_errors, used.saves)] {
            match used.fault.filter(|_| errors > 0) {
                None if successes == 0 => {}
                fault => streak.note(fault),
            }
        }
    }

    pub fn note_start(&mut self, builder: Option<&BuilderName>) {
        self.starts.note(None);
        self.starts_on.retain(|name, _| Some(name) != builder);
    }

    pub fn note_false_start(&mut self, builder: Option<BuilderName>, start: FalseStart) {
        if !start.moves {
            self.starts.note_false_start(start.clone());
        }
        if let Some(builder) = builder {
            self.starts_on.entry(builder).or_default().note_false_start(start);
        }
    }

    pub fn keep_builders(&mut self, exists: impl Fn(&BuilderName) -> bool) {
        self.starts_on.retain(|name, _| exists(name));
    }

    pub fn false_starts(&self) -> Option<(u32, &FalseStart)> {
        self.starts.ours()
    }

    pub fn false_starts_by_builder(&self) -> impl Iterator<Item = (&BuilderName, (u32, &FalseStart))> {
        self.starts_on.iter().filter_map(|(name, streak)| Some((name, streak.ours()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start(project: u64, blame: Blame, moves: bool) -> FalseStart {
        FalseStart { job: 1, project, blame, cause: String::new(), moves }
    }

    #[tokio::test(start_paused = true)]
    async fn restores_that_work_do_not_hide_saves_that_fail() {
        let mut streaks = Streaks::default();
        let denied = CacheUse { hits: 1, save_errors: 1, fault: Some(BucketFault::Denied), ..CacheUse::default() };
        let too_large = CacheUse { save_errors: 1, ..CacheUse::default() };
        for used in [denied, CacheUse { hits: 1, ..CacheUse::default() }, denied, too_large, CacheUse::default()] {
            streaks.note_caches(used);
            assert!(streaks.saves.telling().is_none());
        }
        streaks.note_caches(denied);
        assert_eq!((streaks.saves.telling(), streaks.restores.latest()), (Some((3, &BucketFault::Denied)), None));
        streaks.note_caches(CacheUse { saves: 1, ..CacheUse::default() });
        assert!(streaks.saves.latest().is_none());
        (0..3).for_each(|_| streaks.note_caches(denied));
        tokio::time::advance(FORGOTTEN_AFTER).await;
        assert!(streaks.saves.telling().is_none());
    }

    #[tokio::test]
    async fn one_projects_misspelt_image_is_not_the_runners_problem() {
        let mut streaks = Streaks::default();
        (0..9).for_each(|_| streaks.note_false_start(None, start(1, Blame::Unknown, false)));
        assert!(streaks.false_starts().is_none());
        streaks.note_false_start(None, start(2, Blame::Unknown, false));
        assert_eq!(streaks.false_starts().unwrap().0, 10);
        streaks.note_start(None);
        assert!(streaks.false_starts().is_none());
    }

    #[tokio::test]
    async fn a_builder_is_named_though_its_jobs_start_elsewhere() {
        let (mut streaks, sick) = (Streaks::default(), BuilderName::from("sick"));
        for _ in 0..3 {
            streaks.note_false_start(Some(sick.clone()), start(1, Blame::Runner, true));
            streaks.note_start(Some(&"sound".into()));
        }
        assert!(streaks.false_starts_by_builder().map(|(name, _)| name).eq([&sick]));
        assert!(streaks.false_starts().is_none());
        streaks.keep_builders(|name| *name != sick);
        assert_eq!(streaks.false_starts_by_builder().count(), 0);
    }
}
