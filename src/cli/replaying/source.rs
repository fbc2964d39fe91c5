//! The jobs of a file, or of the manager's own history.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path, sync::Arc};

use anyhow::{Context, ensure};
use spotrunner_replay::{LARGEST_FILE, MOST_JOBS, Millis, Trace, TracedJob, millis};
use spotrunner_store::History;

pub fn file(path: &Path, origin: Option<Millis>) -> anyhow::Result<Trace> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    ensure!(file.metadata()?.len() <= LARGEST_FILE, spotrunner_replay::too_large());
    // A pipe does not say how long it is.
    file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, spotrunner_replay::too_large());
    Ok(spotrunner_replay::read(&bytes, origin)?)
}

pub fn history(folder: &Path) -> anyhow::Result<Trace> {
    let history = History::open(folder).context("give --trace, or --state-dir with a folder that you may read")?;
    let (mut jobs, mut names, mut without_builder) = (Vec::new(), BTreeMap::<_, Arc<str>>::new(), 0);
    let mut shared = |name: String| names.entry(name).or_insert_with_key(|name| Arc::from(name.as_str())).clone();
    let mut is_cut = false;
    for entry in history.jobs(None) {
        let entry = entry?;
        let Some(held) = entry.held().filter(|_| entry.builder.is_some()) else {
            without_builder += 1;
            continue;
        };
        if jobs.len() == MOST_JOBS {
            jobs.drain(..MOST_JOBS / 10);
            is_cut = true;
        }
        jobs.push(TracedJob {
            queued_at: entry.queued_at.unwrap_or(entry.taken_at).timestamp_millis(),
            duration: millis(held),
            timeout: millis(entry.timeout),
            project: entry.project_id,
            protected: entry.protected,
            pool: Some(shared(entry.pool)),
            name: Some(shared(entry.name)),
            millicores: entry.millicores,
            memory_mib: entry.memory_mib,
            asked_size: entry.asked_size.map(&mut shared),
        });
    }
    let notes = [
        (without_builder > 0).then(|| format!("Jobs left out because they never ran on a builder: {without_builder}")),
        is_cut.then(|| format!("The oldest jobs are left out, to keep within the limit of {MOST_JOBS}")),
    ];
    Ok(Trace::new(jobs, true, notes.into_iter().flatten().collect())?)
}

/// The mean of the pool's boots, or of all if it has none. `None` without a history that can be read.
pub fn measured_boot(folder: &Path, pool: Option<&str>) -> Option<Millis> {
    let (history, mut own, mut all) = (History::open(folder).ok()?, (0, 0), (0, 0));
    for builder in history.builders(None).map_while(Result::ok) {
        let Some(boot) = builder.boot_time().map(millis) else { continue };
        all = (all.0 + boot, all.1 + 1);
        if pool == Some(&builder.pool) {
            own = (own.0 + boot, own.1 + 1);
        }
    }
    [own, all].into_iter().find_map(|(sum, count): (Millis, Millis)| sum.checked_div(count))
}
