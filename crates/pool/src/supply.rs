//! What the pool has learnt about getting VMs: refusals, failing boots and preemptions.

use std::collections::{BTreeMap, VecDeque};

use chrono::{DateTime, TimeDelta, Utc};

use crate::{Hold, Placement};

const STORM_PREEMPTIONS: usize = 3;
const STORM_WINDOW: TimeDelta = TimeDelta::minutes(10);
const LONGEST_BOOT_PAUSE: TimeDelta = TimeDelta::minutes(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    SoldOut,
    /// `fits` builders of the pool were in the placement when one more was refused.
    OverQuota {
        fits: u32,
    },
    Rejected,
}

#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub refusal: Shortage,
    pub cause: String,
    since: DateTime<Utc>,
}

#[derive(Clone, Debug)]
struct BootFailures {
    count: u32,
    /// Builders that were booting side by side fail as one round.
    rounds: u32,
    last: DateTime<Utc>,
    cause: String,
}

#[derive(Clone, Debug, Default)]
pub struct Supply {
    /// Why no VM can be made in any placement, such as a missing image.
    pub unusable: Option<Hold>,
    blocks: BTreeMap<Placement, Block>,
    /// By size, since one may be too small to boot.
    boots: BTreeMap<String, BootFailures>,
    preemptions: VecDeque<DateTime<Utc>>,
}

impl Supply {
    pub fn refused(&mut self, placement: &Placement, refusal: Shortage, cause: String, now: DateTime<Utc>) {
        self.blocks.insert(placement.clone(), Block { refusal, cause, since: now });
    }

    /// The cloud made a VM, which brings the pool's count in that placement to `count`.
    pub fn granted(&mut self, placement: &Placement, ordered_at: DateTime<Utc>, count: impl FnOnce() -> u32) {
        let disproved = self.blocks.get(placement).is_some_and(|block| match block.refusal {
            Shortage::OverQuota { fits } => count() > fits,
            Shortage::SoldOut | Shortage::Rejected => ordered_at != block.since && !is_within(ordered_at, block.since),
        });
        if disproved {
            self.blocks.remove(placement);
        }
    }

    pub fn boot_failed(&mut self, size: &str, ordered_at: DateTime<Utc>, cause: String, now: DateTime<Utc>) {
        let (count, rounds) = match self.boots.get(size) {
            Some(earlier) => (earlier.count + 1, earlier.rounds + u32::from(ordered_at >= earlier.last)),
            None => (1, 1),
        };
        self.boots.insert(size.into(), BootFailures { count, rounds, last: now, cause });
    }

    pub fn booted(&mut self, size: &str) {
        self.boots.remove(size);
    }

    pub fn forget_failed_boots(&mut self) {
        self.boots.clear();
    }

    pub fn preempted(&mut self, now: DateTime<Utc>) {
        self.preemptions.push_front(now);
        self.preemptions.truncate(STORM_PREEMPTIONS);
    }

    pub(crate) fn in_storm(&self, now: DateTime<Utc>) -> bool {
        self.preemptions.get(STORM_PREEMPTIONS - 1).is_some_and(|oldest| !has_passed(*oldest, STORM_WINDOW, now))
    }

    pub fn is_sold_out_anywhere(&self) -> bool {
        self.blocks.values().any(|block| matches!(block.refusal, Shortage::SoldOut))
    }

    /// A quota holds the pool back, and leaves it some VMs to work with.
    pub fn is_at_a_quota(&self) -> bool {
        self.blocks.values().any(|block| matches!(block.refusal, Shortage::OverQuota { fits: 1.. }))
    }

    pub(crate) fn block(&self, placement: &Placement) -> Option<&Block> {
        self.blocks.get(placement)
    }

    /// The last failure's cause and whether the pause after it is over, once boots have failed repeatedly.
    pub(crate) fn failing_boots(&self, size: &str, now: DateTime<Utc>) -> Option<(&str, bool)> {
        let failures = self.boots.get(size).filter(|failures| failures.count >= 2)?;
        let pause = (TimeDelta::seconds(10) * (1 << failures.rounds.min(10))).min(LONGEST_BOOT_PAUSE);
        Some((&failures.cause, has_passed(failures.last, pause, now)))
    }
}

impl Block {
    /// A placement is tried again sooner when there is no other.
    pub fn is_due(&self, now: DateTime<Utc>, last_resort: bool) -> bool {
        let seconds = match (self.refusal, last_resort) {
            (Shortage::SoldOut, true) => 15,
            (_, true) => 60,
            (Shortage::Rejected, false) => 900,
            (_, false) => 180,
        };
        has_passed(self.since, TimeDelta::seconds(seconds), now)
    }
}

/// Whether an order was under way at a refusal, and so says nothing about the time after it.
fn is_within(ordered_at: DateTime<Utc>, refused_at: DateTime<Utc>) -> bool {
    ordered_at < refused_at && refused_at - ordered_at < TimeDelta::minutes(2)
}

/// A clock that was set back ends the pause rather than prolonging it.
fn has_passed(since: DateTime<Utc>, span: TimeDelta, now: DateTime<Utc>) -> bool {
    now < since || now - since >= span
}
