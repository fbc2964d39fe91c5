//! Has idle builders pull the images that their pool's recent jobs used most.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use spotrunner_config::Runner;
use spotrunner_job::PullPolicy;
use spotrunner_pool::State;
use spotrunner_store::JobKey;

use crate::Manager;

const JOBS_REMEMBERED: usize = 200;
/// Docker's own limit is 255 for the name, and a digest adds 72.
const LONGEST_NAME: usize = 400;
/// An image that was used once is as likely a tag of one commit.
const FEWEST_USES: u32 = 2;

#[derive(Default)]
pub struct ImageUses {
    recent: VecDeque<Vec<String>>,
    counts: BTreeMap<String, u32>,
}

/// What an idle builder is to pull. The runner has the logins.
pub struct Wish {
    pub runner: Arc<Runner>,
    pub images: Vec<String>,
}

impl ImageUses {
    fn note(&mut self, mut images: Vec<String>) {
        images.retain(|name| name.len() <= LONGEST_NAME);
        images.sort();
        images.dedup();
        images.iter().for_each(|name| *self.counts.entry(name.clone()).or_default() += 1);
        self.recent.push_front(images);
        for name in self.recent.drain(self.recent.len().min(JOBS_REMEMBERED)..).flatten() {
            self.counts.entry(name).and_modify(|count| *count -= 1);
        }
        self.counts.retain(|_, count| *count > 0);
    }

    fn most_used(&self, most: u32) -> Vec<String> {
        let mut ranked: Vec<_> = self.counts.iter().filter(|(_, count)| **count >= FEWEST_USES).collect();
        ranked.sort_by_key(|(_, count)| Reverse(**count));
        ranked.into_iter().take(most as usize).map(|(name, _)| name.clone()).collect()
    }
}

impl Manager {
    pub(crate) fn note_images(&mut self, job: JobKey, images: Vec<String>) {
        let lane = self.jobs.get(&job).and_then(|job| self.lanes.get_mut(&job.lane));
        if let Some(lane) = lane.filter(|lane| lane.runner.pool.is_some()) {
            lane.image_uses.note(images);
        }
    }

    pub(crate) fn warm_idle_builders(&mut self) {
        let mut wishes = BTreeMap::new();
        for builder in self.builders.values_mut() {
            let State::Idle { .. } = builder.state() else {
                // A job cuts the pulling short, so the builder is asked again after it.
                builder.was_told_to_pull.clear();
                continue;
            };
            let Some(lane) = self.lanes.get(&builder.record.pool) else { continue };
            let wish = wishes.entry(&lane.runner.id).or_insert_with(|| {
                let may_pull = lane.runner.job.docker.as_ref().is_some_and(|it| it.pull_policy != [PullPolicy::Never]);
                let most = lane.runner.pool.as_ref().filter(|_| may_pull).map_or(0, |pool| pool.prepull_images);
                Arc::new(Wish { runner: lane.runner.clone(), images: lane.image_uses.most_used(most) })
            });
            if wish.images.iter().any(|image| !builder.was_told_to_pull.contains(image)) {
                builder.was_told_to_pull.clone_from(&wish.images);
                builder.fate.ask_to_pull(wish.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn images_rank_by_the_recent_jobs_that_used_them() {
        let mut uses = ImageUses::default();
        let mut run = |jobs: usize, images: &[&str]| {
            (0..jobs).for_each(|_| uses.note(images.iter().map(|name| name.to_string()).collect()));
            uses.most_used(2)
        };
        assert!(run(1, &["once", "once"]).is_empty());
        assert_eq!(run(150, &["old"]), ["old"]);
        assert_eq!(run(10, &["rare"]), ["old", "rare"]);
        assert_eq!(run(20, &["new", "service"]), ["old", "new"]);
        assert_eq!(run(160, &["new"]), ["new", "service"]);
        assert!(!uses.counts.contains_key("once"));
    }
}
