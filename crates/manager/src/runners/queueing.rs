//! How long a runner's recent jobs have waited, and whether a bound of the config is the cause.

use std::{collections::VecDeque, time::Duration};

use spotrunner_status::{RecentWaits, Waits};
use tokio::time::Instant;

const MOST_WAITS: usize = 100;
const WAITS_KEPT_FOR: Duration = Duration::from_secs(3600);
/// A full pool has room for a moment after each job.
const FULL_FOR: Duration = Duration::from_secs(60);
/// GitLab serves projects in turn, so one short wait does not show that the queue is short.
const JOBS_JUDGED: usize = 5;

/// What keeps a runner from taking another job, by the operator's choice.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bounds {
    pub concurrent: Option<u32>,
    pub limit: Option<u32>,
    /// Of VMs.
    pub most_vms: Option<u32>,
}

#[derive(Default)]
pub struct Queueing {
    in_queue: VecDeque<(Instant, u32)>,
    for_builder: VecDeque<(Instant, u32)>,
    last_full: Option<(Instant, Bounds)>,
    /// The waits of the latest jobs that were taken as soon as there was room.
    behind_bounds: VecDeque<Duration>,
}

impl Queueing {
    pub fn note_bounds(&mut self, reached: Bounds) {
        if reached != Bounds::default() {
            self.last_full = Some((Instant::now(), reached));
        } else if self.last_full.take_if(|(at, _)| at.elapsed() > FULL_FOR).is_some() {
            self.behind_bounds.clear();
        }
    }

    pub fn note_taken(&mut self, queued_for: Duration) {
        keep(&mut self.in_queue, queued_for);
        if self.last_full.is_some() {
            self.behind_bounds.push_front(queued_for);
            self.behind_bounds.truncate(JOBS_JUDGED);
        }
    }

    pub fn note_placed(&mut self, waited: Duration) {
        keep(&mut self.for_builder, waited);
    }

    pub fn note_empty_queue(&mut self) {
        self.behind_bounds.clear();
    }

    /// The longest of the latest waits, if that is too long, with the bounds that it is due to.
    pub fn backlog(&self, too_long: Duration) -> Option<(Duration, Bounds)> {
        let longest = self.behind_bounds.iter().max().filter(|longest| **longest >= too_long)?;
        Some((*longest, self.last_full?.1))
    }

    pub fn recent<'a>(runners: impl Iterator<Item = &'a Self> + Clone) -> RecentWaits {
        let sum_up = |part: fn(&'a Self) -> &'a VecDeque<(Instant, u32)>| {
            let waits = runners.clone().flat_map(part).filter(|(at, _)| at.elapsed() < WAITS_KEPT_FOR);
            Waits::of(waits.map(|(_, seconds)| *seconds))
        };
        RecentWaits { in_queue: sum_up(|it| &it.in_queue), for_builder: sum_up(|it| &it.for_builder) }
    }
}

fn keep(waits: &mut VecDeque<(Instant, u32)>, wait: Duration) {
    waits.truncate(MOST_WAITS - 1);
    waits.push_front((Instant::now(), wait.as_secs().try_into().unwrap_or(u32::MAX)));
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const LONG: Duration = Duration::from_secs(300);
    const FULL: Bounds = Bounds { concurrent: None, limit: Some(2), most_vms: None };

    fn with_backlog() -> Queueing {
        let mut queueing = Queueing::default();
        queueing.note_bounds(FULL);
        queueing.note_taken(LONG);
        assert_eq!(queueing.backlog(LONG), Some((LONG, FULL)));
        queueing
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_that_no_bound_has_caused_is_shown_and_is_no_backlog() {
        let mut queueing = Queueing::default();
        [LONG, LONG / 10, LONG / 100].into_iter().for_each(|wait| queueing.note_taken(wait));
        queueing.note_bounds(FULL);
        assert_eq!(queueing.backlog(LONG), None);
        let shown = || Queueing::recent([&queueing].into_iter()).in_queue;
        assert_eq!(shown(), Some(Waits { jobs: 3, median_seconds: 30, longest_seconds: 300 }));
        advance(WAITS_KEPT_FOR).await;
        assert_eq!(shown(), None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_backlog_stands_while_the_pool_is_full_and_ends_with_room_short_waits_or_an_empty_queue() {
        let mut queueing = with_backlog();
        advance(3 * WAITS_KEPT_FOR).await;
        [FULL, Bounds::default()].into_iter().for_each(|bounds| queueing.note_bounds(bounds));
        assert!(queueing.backlog(LONG).is_some());
        advance(2 * FULL_FOR).await;
        [Bounds::default(), FULL].into_iter().for_each(|bounds| queueing.note_bounds(bounds));
        assert_eq!(queueing.backlog(LONG), None);

        let mut queueing = with_backlog();
        for _ in 0..JOBS_JUDGED {
            assert!(queueing.backlog(LONG).is_some());
            queueing.note_taken(LONG / 2);
        }
        assert_eq!(queueing.backlog(LONG), None);

        let mut queueing = with_backlog();
        queueing.note_empty_queue();
        assert_eq!(queueing.backlog(LONG), None);
    }
}
