//! `doctor --permissions`: what the file needs of IAM, without going online.

use std::{collections::BTreeSet, io::Write};

use serde_json::json;
use tabwriter::TabWriter;

use crate::{
    cloud::permissions::{Permission, needed},
    config::Runner,
};

pub fn print(runners: &[Runner], as_json: bool) -> std::io::Result<()> {
    let permissions: BTreeSet<_> = runners.iter().flat_map(of_runner).collect();
    if as_json {
        return writeln!(std::io::stdout(), "{:#}", json!({ "permissions": permissions }));
    }
    let mut table = TabWriter::new(std::io::stdout());
    writeln!(table, "PERMISSION\tNEED\tON\tFOR")?;
    for permission in permissions {
        let fields = json!(permission);
        let row = ["name", "need", "on", "purpose"].map(|key| fields[key].as_str().unwrap_or_default());
        writeln!(table, "{}", row.join("\t"))?;
    }
    table.flush()
}

pub fn of_runner(runner: &Runner) -> Vec<Permission> {
    needed(runner.pool.as_ref().map(|pool| &pool.shape), runner.bucket.as_ref())
}
