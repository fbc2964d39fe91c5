//! The free slots of builders that have a job already. The fullest is filled first, so that the others can empty.

use std::cmp::Reverse;

use super::Planner;
use crate::{Builder, WaitingJob};

/// A builder with a vacancy, as it is after this plan's steps and claims so far.
pub(super) struct Opening<'a> {
    /// `None` if this plan orders it.
    pub index: Option<usize>,
    pub builder: Builder<'a>,
}

impl<'a> Planner<'a> {
    /// The place in `openings` of the best one for a job, among those that `is_eligible`.
    pub(super) fn best_opening(&self, job: &WaitingJob, is_eligible: impl Fn(&Builder<'_>) -> bool) -> Option<usize> {
        let policy = self.given.policy;
        let may_serve = job.requirements(policy.reuse);
        let able = self.openings.iter().enumerate().filter(|(_, Opening { index, builder })| {
            let is_avoided = index.is_some() && job.avoids == *index;
            is_eligible(builder) && !is_avoided && may_serve(builder) && !job.endangers(builder, policy)
        });
        let best = able.max_by_key(|(_, Opening { index, builder })| {
            let is_current = index.is_none_or(|index| self.is_current(index));
            // Among equals the same one always wins, so the last of them is left to empty.
            let kind = (builder.tainted, builder.last_project == Some(job.project));
            (is_current, builder.running(), kind, Reverse(builder.created_at), *index)
        });
        best.map(|(place, _)| place)
    }

    /// Keeps a slot that is on its way for the job.
    pub(super) fn claim(&mut self, mut opening: Opening<'a>, job: &WaitingJob) {
        opening.builder.admit(job, self.given.policy);
        self.keep_open(opening);
    }

    pub(super) fn keep_open(&mut self, opening: Opening<'a>) {
        if opening.builder.vacancies(self.given.policy) > 0 {
            self.openings.push(opening);
        }
    }

    /// Has no job taken for the slots of the emptiest builders, and returns how many builders those are.
    pub(super) fn leave_to_empty(&mut self, most: u32) -> u32 {
        if most > 0 {
            self.openings.sort_by_key(|opening| Reverse(opening.builder.running()));
        }
        let kept = self.openings.len().saturating_sub(most as usize);
        self.openings.drain(kept..).len() as u32
    }
}
