//! Which images a pool's recent jobs used most.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
};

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

impl ImageUses {
    pub fn note(&mut self, mut images: Vec<String>) {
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

    pub fn most_used(&self, most: u32) -> Vec<String> {
        let mut ranked: Vec<_> = self.counts.iter().filter(|(_, count)| **count >= FEWEST_USES).collect();
        ranked.sort_by_key(|(_, count)| Reverse(**count));
        ranked.into_iter().take(most as usize).map(|(name, _)| name.clone()).collect()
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
