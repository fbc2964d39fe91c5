//! The demo's project and its pipeline: build, test, then a burst.

use anyhow::{Context, ensure};
use spotrunner_sandbox::gitlab::{FakeJob, GitLab, Record, Status};

use super::{Rehearsal, Stage, stage};

const SHARDS: usize = 4;
const PROJECT: [(&str, &str); 2] = [
    ("greet.sh.in", "echo \"Hello from commit @COMMIT@\"\n"),
    (
        "dependencies.sh",
        "if [ -f vendor/library ]; then\n  echo 'cache hit: the dependencies are here'\nelse\n  \
         echo 'cache miss: making the dependencies'\n  mkdir -p vendor && date >vendor/library\nfi\n",
    ),
];

pub fn commit_project(gitlab: &GitLab) -> std::io::Result<()> {
    gitlab.repository(GitLab::PROJECT)?.commit(&PROJECT).map(drop)
}

pub async fn run(stage: &mut Stage, rehearsal: &Rehearsal) -> anyhow::Result<()> {
    let tokens = rehearsal.tokens();
    if let Some(idle) = rehearsal.settles_at {
        stage.wait("the pool to warm up", |stage| stage.google.compute.vms().len() >= idle).await?;
    }

    stage.say("Pipeline: `build` fills the cache and hands an artifact on to `test`.");
    let key = format!("dependencies-{}", stage.gitlab.count(|_| true));
    let job = |name, line| {
        FakeJob::new(["sh dependencies.sh", line]).named(name).cache(&key, &["vendor"]).for_runner(&tokens[0])
    };
    let build = job("build", "sed \"s/@COMMIT@/$(git rev-parse --short HEAD)/\" greet.sh.in >greet.sh");
    let build = stage.gitlab.enqueue(build.artifacts(&["greet.sh"]))?;
    let test = stage.gitlab.enqueue(job("test", "sh greet.sh").needs(build))?;
    for (id, expected) in [(build, "cache miss"), (test, "cache hit")] {
        let log = succeeded(stage, id).await?.log();
        log.lines().filter(|line| !line.is_empty()).for_each(|line| stage::print(&format!("          | {line}")));
        ensure!(log.contains(expected), "the log lacks {expected:?}");
    }

    let shards = SHARDS.max(tokens.len());
    stage.say(&format!("Burst: {shards} jobs at once."));
    let shard = |(index, token): (usize, &String)| {
        FakeJob::new(["sleep 2"]).named(format!("shard {}/{shards}", index + 1)).for_runner(token)
    };
    for id in stage.gitlab.enqueue_all(tokens.iter().cycle().take(shards).enumerate().map(shard))? {
        succeeded(stage, id).await?;
    }
    if rehearsal.shows_sizes {
        move_to_a_smaller_size(stage, |index| shard((index, &tokens[0]))).await?;
    }

    // Someone who is trying the commands may have scaled it.
    if let Some(idle) = rehearsal.settles_at.filter(|_| !stage.is_serving) {
        stage.say("The queue is empty, so the pool shrinks.");
        stage.wait("the pool to shrink", |stage| stage.google.compute.vms().len() <= idle).await?;
    }
    let (compute, passed) = (&stage.google.compute, stage.gitlab.count(|job| job.status == Status::Success));
    let (most, now) = (compute.most_vms(), compute.vms().len());
    let pool = if most > 0 { format!(" The pool grew to {most} and now stands at {now}.") } else { String::new() };
    stage.say(&format!("Done: {passed} jobs passed.{pool}"));
    Ok(())
}

/// The burst has given the job four measured runs.
async fn move_to_a_smaller_size(stage: &mut Stage, shard: impl Fn(usize) -> FakeJob) -> anyhow::Result<()> {
    stage.say("Sizes: `shard` runs a fifth time on `default`, and then its own runs choose.");
    for index in 0..2 {
        // A `default` builder that is left over would be cheaper than a boot.
        let must_move = index > 0 && !stage.is_serving;
        if must_move {
            stage.wait("the pool to shrink", |stage| stage.google.compute.vms().len() <= 1).await?;
        }
        let log = succeeded(stage, stage.gitlab.enqueue(shard(index))?).await?.log();
        let told = log.lines().filter(|line| ["Size: ", "CPU: "].iter().any(|start| line.contains(start)));
        told.for_each(|line| stage::print(&format!("          | {line}")));
        let has_moved = log.lines().any(|line| line.contains("Using builder") && line.contains("e2-small"));
        ensure!(has_moved || !must_move, "the job has not moved to the smaller size:\n{log}");
    }
    Ok(())
}

async fn succeeded(stage: &mut Stage, id: u64) -> anyhow::Result<Record> {
    let ended = stage.wait("a job to end", |stage| stage.gitlab.job(id).status.is_final()).await;
    let job = stage.gitlab.job(id);
    ended.with_context(|| job.log())?;
    ensure!(job.status == Status::Success, "the job `{}` failed:\n{}", job.job.name, job.log());
    let log = job.log();
    let place = log.split_once("Using builder ").and_then(|(_, rest)| rest.split_once(", after waiting"));
    stage.say(&format!("job       `{}` passed on {}", job.job.name, place.map_or("this machine", |(name, _)| name)));
    Ok(job)
}
