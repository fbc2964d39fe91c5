//! Saving and restoring a large cache on the runner's own disk.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Instant, SystemTime},
};

use anyhow::{Context, ensure};
use serde_json::json;
use walkdir::WalkDir;

use crate::{
    Figure,
    disk::Disk,
    gauges::{MB, median},
    harness::{FakeJob, World},
    samples,
    session::{Finished, Session},
};

const FILES: usize = 20_000;
const ROUNDS: usize = 3;

/// Saving runs from the script to the job's result, and restoring from handing the job out to its script.
pub fn save_and_restore(program: &Path) -> anyhow::Result<Vec<Figure>> {
    let (world, disk) = (World::new(), Disk::mount()?);
    let (tree, archives, note) = (disk.path("tree"), disk.path("archives"), world.path("note"));
    let bytes = samples::write_tree(&tree, FILES)?;
    let folders = format!("cache_dir = {archives:?}\nbuilds_dir = {:?}", disk.path("builds"));
    let session = Session::start(&world, program, "check_interval = 1", "shell", &folders)?;
    let (mut saves, mut restores) = (Vec::new(), Vec::new());
    for round in 0..ROUNDS {
        let run = |policy: &str, command: &str| -> anyhow::Result<(Finished, Instant, PathBuf)> {
            let cache = json!({ "key": format!("round-{round}"), "paths": ["vendor"], "policy": policy });
            let job = FakeJob::new([command, &format!("pwd >{note:?}")]).variable("GIT_STRATEGY", "none");
            disk.sync()?;
            let job = session.run(job.with(json!({ "cache": [cache] })))?;
            let script_at = Instant::now() - SystemTime::now().duration_since(fs::metadata(&note)?.modified()?)?;
            Ok((job, script_at, Path::new(fs::read_to_string(&note)?.trim_end()).join("vendor")))
        };
        let (job, script_at, vendor) = run("push", &format!("mv {tree:?} vendor"))?;
        saves.push((job.finished_at - script_at).as_secs_f64());
        fs::rename(vendor, &tree)?;

        let (job, script_at, vendor) = run("pull", "true")?;
        restores.push((script_at - job.taken_at).as_secs_f64());
        compare(&tree, &vendor).with_context(|| format!("the cache did not come back:\n{}", job.record.log()))?;
        // Not deleted: ext4 is slow to make files where many have just gone.
        fs::rename(vendor, disk.path(&format!("restored-{round}")))?;
    }
    let sizes = WalkDir::new(archives).into_iter().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()));
    Ok(vec![
        ("cache: save, s", median(saves).context("no round ran")?),
        ("cache: restore, s", median(restores).context("no round ran")?),
        ("cache: archive, MB", sizes.max().context("there is no archive")? as f64 / MB),
        ("cache: the files, MB", bytes as f64 / MB),
    ])
}

fn compare(original: &Path, copy: &Path) -> anyhow::Result<()> {
    for entry in WalkDir::new(original) {
        let entry = entry?;
        let copy = copy.join(entry.path().strip_prefix(original)?);
        ensure!(entry.file_type().is_dir() || fs::read(entry.path())? == fs::read(&copy)?, "{copy:?} differs");
    }
    Ok(())
}
