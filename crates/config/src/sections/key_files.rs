//! Gives all pools of a project the same credentials, since its VMs are listed and cleaned up together.

use std::collections::BTreeMap;

use crate::{Runner, reader::findings::Place};

/// The first pool decides, but one of `docker+machine` keeps the default credentials wherever it stands.
pub(crate) fn settle(runners: &mut [Runner], places: &[Place<'_>]) {
    let pools = runners.iter_mut().zip(places);
    let mut pools: Vec<_> =
        pools.filter_map(|(runner, place)| Some((&runner.id, runner.pool.as_mut()?, place))).collect();
    pools.sort_by_key(|(_, pool, _)| pool.executor.is_autoscaler());
    let mut chosen = BTreeMap::new();
    for (id, pool, place) in pools {
        let shape = &mut pool.shape;
        let (first, key_file) = chosen.entry(shape.project.clone()).or_insert_with(|| (id, shape.key_file.clone()));
        if shape.key_file != *key_file {
            let used = key_file.as_ref().map_or("the manager's default ones".into(), |path| path.display().to_string());
            place.warn(format!(
                "this runner gets the credentials of {first}, which is in the same project: {used}; \
                 give them the same credentials_file, or none"
            ));
            shape.key_file.clone_from(key_file);
        }
    }
}
