//! Finds the builders that a job should choose from, without looking at each of thousands.
//!
//! Among builders of one kind, only the time that is left decides which may serve a job. So in the order of their
//! ends those come last, and a tournament tree gives the best of them.

use std::collections::BTreeMap;

use crate::{Builder, Reuse, WaitingJob};

/// The last project, and whether it is tainted. A builder that any project's job may follow is also of kind `None`.
type Kind = (Option<u64>, bool);

pub(super) struct Shelf<'a, Rank> {
    builders: &'a [Builder<'a>],
    reuse: Reuse,
    kinds: BTreeMap<Kind, usize>,
    racks: Vec<Rack<Rank>>,
    /// For each builder, its rack and its position there, for each of its kinds.
    places: Vec<[Option<(u32, u32)>; 2]>,
}

/// The builders of one kind.
struct Rack<Rank> {
    /// The soonest to end first.
    members: Vec<usize>,
    /// Node `n` has the better of `2n` and `2n + 1`. The second half are the members' own ranks.
    tree: Vec<Option<Rank>>,
}

impl<'a, Rank: Copy + Ord> Shelf<'a, Rank> {
    pub fn new(builders: &'a [Builder<'a>], reuse: Reuse, ranked: impl Iterator<Item = (usize, Rank)>) -> Self {
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_by_cached_key(|(index, _)| builders[*index].ends_at.timestamp_nanos_opt().unwrap_or(i64::MAX));
        let (mut kinds, mut racks, mut places) = (BTreeMap::new(), Vec::new(), vec![[None; 2]; builders.len()]);
        for (index, rank) in ranked {
            let Builder { last_project, tainted, .. } = builders[index];
            let is_for_all = reuse != Reuse::SameProject || last_project.is_none();
            for (place, project) in places[index].iter_mut().zip([last_project.map(Some), is_for_all.then_some(None)]) {
                let Some(project) = project else { continue };
                let rack = *kinds.entry((project, tainted)).or_insert_with(|| {
                    racks.push(Rack { members: Vec::new(), tree: Vec::new() });
                    racks.len() - 1
                });
                *place = Some((rack as u32, racks[rack].members.len() as u32));
                racks[rack].members.push(index);
                racks[rack].tree.push(Some(rank));
            }
        }
        racks.iter_mut().for_each(Rack::grow_from_leaves);
        Self { builders, reuse, kinds, racks, places }
    }

    /// Of those that may serve the job, the best tainted and the best clean one: of its own project, and of all.
    pub fn contenders(&self, job: &WaitingJob) -> impl Iterator<Item = Rank> {
        let of = |project| self.kinds.range((project, false)..=(project, true));
        let racks = of(Some(job.project)).chain(of(None)).map(|(_, rack)| &self.racks[*rack]);
        racks.filter_map(|rack| rack.best(|index| self.builders[index].may_serve(job, self.reuse)))
    }

    /// `None` takes the builder off the shelf.
    pub fn set(&mut self, builder: usize, rank: Option<Rank>) {
        for (rack, position) in self.places[builder].into_iter().flatten() {
            self.racks[rack as usize].set(position as usize, rank);
        }
    }
}

impl<Rank: Copy + Ord> Rack<Rank> {
    fn grow_from_leaves(&mut self) {
        self.tree.extend_from_within(..);
        for node in (1..self.members.len()).rev() {
            self.tree[node] = self.tree[2 * node].max(self.tree[2 * node + 1]);
        }
    }

    fn best(&self, may_serve: impl Fn(usize) -> bool) -> Option<Rank> {
        let count = self.members.len();
        if may_serve(self.members[0]) {
            return self.tree[1];
        } else if !may_serve(self.members[count - 1]) {
            return None;
        }
        let (mut first, mut end) = (count + self.members.partition_point(|index| !may_serve(*index)), 2 * count);
        let mut best = None;
        while first < end {
            if first % 2 == 1 {
                best = best.max(self.tree[first]);
            }
            if end % 2 == 1 {
                best = best.max(self.tree[end - 1]);
            }
            (first, end) = (first.div_ceil(2), end / 2);
        }
        best
    }

    fn set(&mut self, position: usize, mut rank: Option<Rank>) {
        let mut node = self.members.len() + position;
        while node > 0 && self.tree[node] != rank {
            self.tree[node] = rank;
            (rank, node) = (rank.max(self.tree[node ^ 1]), node / 2);
        }
    }
}
