//! Tells a builder that has hung from a network that has failed.

use std::{collections::BTreeMap, time::Duration};

use spotrunner_pool::{BuilderName, State};
use spotrunner_store::{BuilderEnd, EndKind};
use tokio::time::Instant;
use tracing::warn;

use super::{Builders, state::Life};
use crate::runners::Runners;

/// After the way to them has failed, builders get this long to come back.
const GRACE_AFTER_BLACKOUT: Duration = Duration::from_secs(120);
/// An idle agent that is still there has given its builder up by now.
const LONGEST_IDLE_BLACKOUT: Duration = Duration::from_secs(35 * 60);
const BLACKOUT_SHOWN_FOR: Duration = Duration::from_secs(3);
/// Stands for all pools together; no pool has this id.
const ALL_POOLS: &str = "";

impl Builders {
    /// The pools in which every builder has just been silent.
    pub fn blackouts(&self) -> impl Iterator<Item = &String> {
        self.blackouts.iter().filter(|(_, last)| last.elapsed() < BLACKOUT_SHOWN_FOR).map(|(scope, _)| scope)
    }

    /// Each pool may have a network and firewall rules of its own.
    pub fn watch_for_blackout(&mut self) {
        let mut counts = BTreeMap::<&str, (u32, u32)>::new();
        for builder in self.by_name.values().filter(|builder| builder.state().is_watched()) {
            for scope in [ALL_POOLS, &builder.record.pool] {
                let (all, silent) = counts.entry(scope).or_default();
                (*all, *silent) =
                    (*all + 1, *silent + u32::from(matches!(builder.state().life, Life::Unreachable { .. })));
            }
        }
        self.blackouts.retain(|_, last| last.elapsed() < GRACE_AFTER_BLACKOUT);
        // The first scope is all pools, which covers the others.
        for (scope, _) in counts.into_iter().filter(|(_, (all, silent))| *all > 1 && all == silent) {
            if self.blackouts.insert(scope.into(), Instant::now()).is_none() {
                let pool = Some(scope).filter(|scope| *scope != ALL_POOLS);
                warn!(pool, "Every builder is silent, so the fault may be in the network. None is deleted for it");
            }
            if scope == ALL_POOLS {
                break;
            }
        }
    }

    pub(super) fn judge_silence(&mut self, name: &BuilderName, runners: &mut Runners) {
        self.watch_for_blackout();
        let builder = &self.by_name[name];
        let Life::Unreachable { since } = builder.state().life else { return };
        let is_excused = [ALL_POOLS, &builder.record.pool].iter().any(|scope| self.blackouts.contains_key(*scope))
            && (builder.planned_state() == State::Busy || since.elapsed() < LONGEST_IDLE_BLACKOUT);
        if !is_excused {
            let cause = format!("did not answer for {} s", since.elapsed().as_secs());
            self.end(name, BuilderEnd::new(EndKind::Silent, cause, self.services.now()), runners);
        }
    }
}
