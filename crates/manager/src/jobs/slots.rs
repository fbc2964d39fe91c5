//! The slots that jobs hold, kept so that finding a free one looks at no job.

use std::collections::{BTreeMap, BTreeSet};

use spotrunner_pool::{ProjectId, RunnerId};
use spotrunner_store::{JobKey, Slot};

use super::TrackedJob;

/// Among which jobs a number must be unique. Volumes go by a project's id, and folders by its path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Runner,
    Project(ProjectId),
    Path(String),
}

#[derive(Debug, Default, PartialEq)]
pub struct Slots(BTreeMap<RunnerId, BTreeMap<Scope, BTreeSet<(u32, JobKey)>>>);

impl Slots {
    /// From `first` on, and free among the jobs of all runners that `counts`.
    pub fn lowest_free(&self, job: &TrackedJob, first: u32, counts: impl Fn(&RunnerId) -> bool) -> Slot {
        let lowest = |scopes: &[Scope]| {
            let runners = self.0.iter().filter(|(id, _)| counts(id));
            let held = runners.flat_map(|(_, held)| scopes.iter().filter_map(|scope| held.get(scope)));
            lowest_free(first, &Vec::from_iter(held.flatten().map(|(number, _)| *number)))
        };
        let [of_runner, of_project @ ..] = scopes(job);
        Slot { in_runner: lowest(&[of_runner]), in_project: lowest(&of_project) }
    }

    pub(super) fn add(&mut self, job: &TrackedJob) {
        for (scope, number) in numbers(job) {
            let held = self.0.entry(job.runner_id.clone()).or_default();
            held.entry(scope).or_default().insert((number, job.taken.key));
        }
    }

    pub(super) fn remove(&mut self, job: &TrackedJob) {
        let Some(held) = self.0.get_mut(&job.runner_id) else { return };
        for (scope, number) in numbers(job) {
            let Some(numbers) = held.get_mut(&scope) else { continue };
            numbers.remove(&(number, job.taken.key));
            if numbers.is_empty() {
                held.remove(&scope);
            }
        }
        if held.is_empty() {
            self.0.remove(&job.runner_id);
        }
    }
}

fn scopes(job: &TrackedJob) -> [Scope; 3] {
    [Scope::Runner, Scope::Project(job.needs.project), Scope::Path(job.taken.ticket.project_path.clone())]
}

fn numbers(job: &TrackedJob) -> impl Iterator<Item = (Scope, u32)> {
    job.slot
        .into_iter()
        .flat_map(|slot| scopes(job).into_iter().zip([slot.in_runner, slot.in_project, slot.in_project]))
}

/// Without sorting, since a burst asks this of thousands.
fn lowest_free(first: u32, taken: &[u32]) -> u32 {
    let mut is_taken = vec![false; taken.len()];
    for offset in taken.iter().filter_map(|id| id.checked_sub(first)) {
        is_taken.get_mut(offset as usize).into_iter().for_each(|it| *it = true);
    }
    first + is_taken.iter().take_while(|it| **it).count() as u32
}
