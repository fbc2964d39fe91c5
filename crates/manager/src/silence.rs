//! Tells a builder that has hung from a network that has failed.

use std::{collections::BTreeMap, time::Duration};

use spotrunner_pool::State;
use spotrunner_store::LossKind;
use tokio::time::Instant;
use tracing::warn;

use crate::{Manager, builders::Contact};

/// After the way to them has failed, builders get this long to come back.
const GRACE_AFTER_BLACKOUT: Duration = Duration::from_secs(120);
/// An idle agent that is still there has given its builder up by now.
const LONGEST_IDLE_BLACKOUT: Duration = Duration::from_secs(35 * 60);
/// Stands for all pools together; no pool has this id.
pub const ALL_POOLS: &str = "";

impl Manager {
    /// Each pool may have a network and firewall rules of its own.
    pub(crate) fn watch_for_blackout(&mut self) {
        let mut counts = BTreeMap::<&str, (u32, u32)>::new();
        for builder in self.builders.values().filter(|builder| builder.is_watched()) {
            for scope in [ALL_POOLS, &builder.record.pool] {
                let (all, silent) = counts.entry(scope).or_default();
                (*all, *silent) = (*all + 1, *silent + u32::from(matches!(builder.contact, Contact::Silent { .. })));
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

    pub(crate) fn judge_silence(&mut self, name: &str) {
        self.watch_for_blackout();
        let builder = &self.builders[name];
        let Contact::Silent { since } = builder.contact else { return };
        let is_excused = [ALL_POOLS, &builder.record.pool].iter().any(|scope| self.blackouts.contains_key(*scope))
            && (builder.state() == State::Busy || since.elapsed() < LONGEST_IDLE_BLACKOUT);
        if !is_excused {
            let cause = format!("did not answer for {} s", since.elapsed().as_secs());
            builder.fate.lose(LossKind::Silent, cause, self.services.now());
        }
    }
}
