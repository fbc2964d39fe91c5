//! Entries that share a token, after an edit that changes their ids. Few seeds get this far.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::json;
use spotrunner_store::BuilderRecord;
use tokio::sync::mpsc;

use super::{
    service::services,
    setup::Setup,
    world::{State, World},
};
use crate::{event::Events, runners::Runners, tasks::Tasks};

/// Two entries, each for two builders of which one may be standard. A builder is given as its entry, if that is
/// still there, and whether it is Spot. Returns each one's entry afterwards.
fn relabel(builders: &[(Option<usize>, bool)]) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut setup = Setup::choose(&mut random);
    let entry = *setup.entries.iter().find(|entry| !entry.is_local).unwrap();
    (setup.entries, setup.limit, setup.on_demand_limit, setup.min_builders) = (vec![entry; 2], 2, 1, 0);
    let (configs, folder) = (setup.settings().runners, tempfile::tempdir().unwrap());
    let mut runners = Runners::new(Arc::new(services(&World::new(State::new(setup, random)), folder.path())));
    runners.configure(configs.clone(), &mut Tasks::new(Events(mpsc::channel(16).0)));

    let record = |&(entry, spot): &(Option<usize>, bool)| {
        json!({
            "name": "ci-1", "pool": entry.map_or("renamed", |entry| configs[entry].id.as_str()), "project": "p",
            "token_fingerprint": configs[0].token_fingerprint(),
            "placement": { "zone": "z-a", "machine_type": "n2-standard-2", "spot": spot },
            "request_id": uuid::Uuid::nil(), "life": { "secs": 86400, "nanos": 0 }, "agent_build": "b",
            "created_at": "2027-01-11T12:00:00Z", "idle_since": "2027-01-11T12:00:00Z", "uses": 0, "tainted": false,
        })
    };
    let mut records: Vec<BuilderRecord> = serde_json::from_value(builders.iter().map(record).collect()).unwrap();
    runners.relabel(records.iter_mut().collect(), &BTreeMap::new());
    records.iter().map(|record| configs.iter().position(|config| config.id == record.pool).unwrap()).collect()
}

#[tokio::test]
async fn builders_are_spread_within_both_limits() {
    let entries = relabel(&[(None, true), (None, true), (None, false), (None, false)]);
    assert!(entries[0] != entries[1] && entries[2] != entries[3], "{entries:?}");
}

#[tokio::test]
async fn a_builder_that_must_move_takes_no_place_from_one_that_need_not() {
    assert_eq!(relabel(&[(None, true), (None, true), (Some(0), true), (Some(0), true)]), [1, 1, 0, 0]);
}
