//! Has idle builders pull the images that their pool's recent jobs used most.

use std::{collections::BTreeMap, sync::Arc};

use spotrunner_job::PullPolicy;
use spotrunner_pool::State;

use super::Builders;
use crate::{builder_handle::PullList, runners::Runners};

impl Builders {
    pub fn warm(&mut self, runners: &Runners) {
        let mut lists = BTreeMap::new();
        for builder in self.by_name.values_mut() {
            let State::Idle { .. } = builder.planned_state() else {
                // A job cuts the pulling short, so the builder is asked again after it.
                builder.was_told_to_pull.clear();
                continue;
            };
            let Some(runner) = runners.get(&builder.record.pool) else { continue };
            let list = lists.entry(&runner.config.id).or_insert_with(|| {
                let may_pull =
                    runner.config.job.docker.as_ref().is_some_and(|it| it.pull_policy != [PullPolicy::Never]);
                let most = runner.config.pool.as_ref().filter(|_| may_pull).map_or(0, |pool| pool.prepull_images);
                Arc::new(PullList { runner: runner.config.clone(), images: runner.image_uses.most_used(most) })
            });
            if list.images.iter().any(|image| !builder.was_told_to_pull.contains(image)) {
                builder.was_told_to_pull.clone_from(&list.images);
                builder.handle.ask_to_pull(list.clone());
            }
        }
    }
}
