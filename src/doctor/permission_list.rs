//! `doctor --permissions`: what the file needs of IAM, without going online.

use std::{collections::BTreeSet, io::Write};

use serde_json::json;
use spotrunner_cloud::permissions::{Permission, needed};
use spotrunner_config::Runner;

use crate::terminal::table;

pub fn print(runners: &[Runner], as_json: bool) -> std::io::Result<()> {
    let permissions: BTreeSet<_> = runners.iter().flat_map(of_runner).collect();
    if as_json {
        return writeln!(std::io::stdout(), "{:#}", json!({ "permissions": permissions }));
    }
    let row = |permission| {
        ["name", "need", "on", "purpose"].map(|key| json!(permission)[key].as_str().unwrap_or_default().into())
    };
    table::print(["PERMISSION", "NEED", "ON", "FOR"], permissions.into_iter().map(row))
}

fn of_runner(runner: &Runner) -> Vec<Permission> {
    needed(runner.pool.as_ref().map(|pool| &pool.shape), runner.bucket.as_ref())
}
