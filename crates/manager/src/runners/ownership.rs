//! Decides whose a job or builder is.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use spotrunner_config::Pool;
use spotrunner_pool::{BuilderName, RunnerId};
use spotrunner_store::BuilderRecord;

use super::{RunnerState, Runners};
use crate::taken_job::TakenJob;

impl Runners {
    pub fn owner_of_job(&self, last_id: &RunnerId, TakenJob { receipt, .. }: &TakenJob) -> RunnerId {
        self.owner_of(last_id, |runner| runner.owns(&receipt.token_fingerprint, receipt.executor.as_deref()), |_| true)
    }

    /// Gives each builder the id and the present token of its runner. Returns the names of those that this changes.
    ///
    /// Entries that share a token are told apart by their limits as well, since their ids may all have changed.
    pub fn relabel(
        &self,
        mut records: Vec<&mut BuilderRecord>,
        new_ids: &BTreeMap<RunnerId, RunnerId>,
    ) -> BTreeSet<BuilderName> {
        // Those that stay, and of them the ones with two limits to fit, choose first.
        records.sort_by_key(|record| (record.end.is_some(), record.placement.spot));
        let (mut counts, mut changed) = (BTreeMap::<RunnerId, (u32, u32)>::new(), BTreeSet::new());
        // One that must move goes to the back, so that it takes no place from one that need not.
        let mut queue: VecDeque<_> = records.into_iter().map(|record| (record, true)).collect();
        while let Some((record, is_first_turn)) = queue.pop_front() {
            let has_room = |runner: &RunnerState| {
                let (count, standard) = counts.get(&runner.config.id).copied().unwrap_or_default();
                runner.config.pool.as_ref().is_some_and(|Pool { policy, .. }| {
                    let stands_in = !record.placement.spot && policy.placements.iter().any(|it| it.spot);
                    policy.limit.is_none_or(|limit| count < limit) && (!stands_in || standard < policy.on_demand_limit)
                })
            };
            let last_id = new_ids.get(&record.pool).unwrap_or(&record.pool);
            // An earlier release stored no token. Its builders get no more jobs, since their agent is another's.
            let token = record.token_fingerprint.as_ref();
            let id = token.map_or(last_id.clone(), |token| {
                self.owner_of(last_id, |runner| runner.config.pool.is_some() && runner.owns(token, None), has_room)
            });
            if is_first_turn && id != *last_id {
                queue.push_back((record, false));
                continue;
            }
            let token = token.map(|old| self.by_id.get(&id).map_or(old.clone(), |it| it.config.token_fingerprint()));
            if (&record.pool, &record.token_fingerprint) != (&id, &token) {
                changed.insert(record.name.clone());
            }
            let (count, standard) = counts.entry(id.clone()).or_default();
            (*count, *standard) = (*count + 1, *standard + u32::from(!record.placement.spot));
            (record.pool, record.token_fingerprint) = (id, token);
        }
        changed
    }

    /// An id that no entry has if the runner is gone.
    fn owner_of(
        &self,
        last_id: &RunnerId,
        is_owner: impl Fn(&RunnerState) -> bool,
        has_room: impl Fn(&RunnerState) -> bool,
    ) -> RunnerId {
        let owners = self.by_id.iter().filter(|(_, runner)| is_owner(runner));
        let nearest = owners.min_by_key(|(id, runner)| (!has_room(runner), *id != last_id, runner.is_retired));
        nearest.map_or_else(|| self.unused_id(last_id), |(id, _)| id.clone())
    }

    pub(super) fn unused_id(&self, wanted: &str) -> RunnerId {
        // Within the 63 characters of a label.
        let stem = &wanted[..wanted.floor_char_boundary(50)];
        let others = (2..).map(|count| format!("{stem}-removed-{count}"));
        let mut ids = [wanted.into(), format!("{stem}-removed")].into_iter().chain(others);
        ids.find(|id| !self.by_id.contains_key(id.as_str())).map(RunnerId::from).expect("the ids are endless")
    }
}
