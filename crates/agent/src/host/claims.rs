//! What the jobs on a builder use, so that pruning leaves it alone.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use spotrunner_protocol::RunId;

#[derive(Clone, Default)]
pub(super) struct Claims {
    /// Images by repository or id, volumes by name, and folders by path.
    names: Arc<Mutex<BTreeMap<RunId, Vec<String>>>>,
    pruning: Arc<tokio::sync::Mutex<()>>,
}

pub struct Claim {
    claims: Claims,
    run: RunId,
}

impl Claims {
    pub fn open(&self, run: RunId) -> Claim {
        self.names().insert(run, Vec::new());
        Claim { claims: self.clone(), run }
    }

    /// While the guard is held, no job begins to use anything.
    pub async fn freeze(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.pruning.lock().await
    }

    pub fn has_jobs(&self) -> bool {
        !self.names().is_empty()
    }

    pub fn any(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.names().values().flatten().any(|name| matches(name))
    }

    fn names(&self) -> MutexGuard<'_, BTreeMap<RunId, Vec<String>>> {
        self.names.lock().expect("never poisoned")
    }
}

impl Claim {
    /// From its return on, the thing is not removed. It may have been by then.
    pub async fn add(&self, name: &str) {
        self.announce(name);
        self.await_pruning().await;
    }

    pub fn announce(&self, name: &str) {
        self.change(|names| names.push(name.into()));
    }

    /// Must come between announcing a thing and using it.
    pub async fn await_pruning(&self) {
        drop(self.claims.freeze().await);
    }

    /// Once an image's id is known, the rest of its repository may go.
    pub async fn narrow(&self, wide: &str, narrow: &str) {
        self.add(narrow).await;
        self.change(|names| drop(names.iter().position(|name| name == wide).map(|at| names.swap_remove(at))));
    }

    /// How many the builder has, with this one.
    pub fn jobs(&self) -> u32 {
        self.claims.names().len() as u32
    }

    pub(super) fn close(&self) {
        self.claims.names().remove(&self.run);
    }

    fn change(&self, change: impl FnOnce(&mut Vec<String>)) {
        if let Some(names) = self.claims.names().get_mut(&self.run) {
            change(names);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_claim_counts_at_once_and_is_neither_used_nor_narrowed_during_a_prune() {
        let claims = Claims::default();
        let (claim, has) = (claims.open(RunId { job: 1, attempt: 0 }), |wanted| claims.any(|name| name == wanted));
        claim.add("repository").await;
        let frozen = claims.freeze().await;
        let mut narrowing = Box::pin(claim.narrow("repository", "id"));
        assert!((&mut narrowing).now_or_never().is_none() && has("repository") && has("id"));
        drop(frozen);
        narrowing.await;
        assert!(!has("repository") && has("id"));
        claim.close();
        assert!(!claims.has_jobs());
    }
}
