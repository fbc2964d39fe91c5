//! The API's answers as text for people.

use std::io::{self, Write};

use serde_json::Value;
use spotrunner_link::printable;
use spotrunner_status::{Builder, DrainState, Job, Pool, Source, Status, span, word};

use super::{Client, read, say};
use crate::terminal::{counted, table};

fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub async fn status(client: &Client, answer: Value) -> anyhow::Result<()> {
    let status: Status = read(answer)?;
    let (config, ago) = (&status.config, |then| span(status.now.signed_duration_since(then).num_seconds()));
    let mut verdict = status.verdict();
    verdict.extend(status.drain.since.map(|since| format!(" (began {} ago; `spotrunner resume` ends it)", ago(since))));
    say(format!("spotrunner is {verdict}"))?;
    say(format!("Manager {}, version {}, up {}", status.manager_id, status.version, ago(status.started_at)))?;
    let warnings = match config.warnings.len() {
        0 => String::new(),
        count => format!("; `spotrunner check` shows its warnings ({count})"),
    };
    say(format!("Config {}, loaded {} ago{warnings}", config.path, ago(config.loaded_at)))?;
    say(status.workload())?;
    say(status.waits())?;
    if status.drain.state == DrainState::Serving {
        let pools = all_pools(client).await?;
        let overridden =
            pools.iter().filter(|pool| pool.target.as_ref().is_some_and(|it| it.source == Source::Override));
        overridden.filter_map(|pool| keeps(pool, &status)).try_for_each(say)?;
        explain_intake(&pools, |why| status.unless_told(why))?;
    }
    for problem in &status.problems {
        let subject = if problem.subject.is_empty() { String::new() } else { format!("{}: ", problem.subject) };
        writeln!(io::stdout(), "\nProblem: {}", lines(&(subject + &problem.message)))?;
        writeln!(io::stdout(), "    Fix: {}", lines(&problem.fix))?;
    }
    Ok(())
}

fn lines(text: &str) -> String {
    text.lines().map(printable).collect::<Vec<_>>().join("\n         ")
}

fn keeps(pool: &Pool, status: &Status) -> Option<String> {
    let (target, origin) = pool.target.as_ref().zip(pool.origin(status.zone()))?;
    Some(format!("{} keeps {}, by {origin}", pool.id, target.in_words(target.idle_count)))
}

pub async fn pools(client: &Client, mut answer: Value) -> anyhow::Result<()> {
    let (pools, zone) = (read::<Vec<Pool>>(answer["pools"].take())?, client.get::<Status>(&["status"]).await?.zone());
    let heads = ["POOL", "STATE", "RUNNING", "WAITING", "BUSY", "IDLE", "BOOTING", "LIMIT", "TARGET", "NEXT CHANGE"];
    let rows = pools.iter().map(|pool| {
        let builders = |count| cell(pool.target.as_ref().map(|_| count));
        let target = pool.target.as_ref().zip(pool.origin(zone));
        [
            pool.id.clone(),
            pool.state(),
            pool.jobs.running.to_string(),
            pool.jobs.waiting.to_string(),
            builders(pool.builders.busy),
            builders(pool.builders.idle),
            builders(pool.builders.booting),
            cell(pool.limit),
            cell(target.map(|(target, origin)| match target.counts_slots {
                true => format!("{} ({origin})", target.in_words(target.idle_count)),
                false => format!("{} ({origin})", target.idle_count),
            })),
            cell(pool.next_change_in_words(zone)),
        ]
    });
    table::print(heads, rows)?;
    for pool in &pools {
        say(format!("Median wait in {}: {}", pool.id, pool.recent_waits.in_words()))?;
        pool.hold_besides_intake().iter().try_for_each(|hold| say(format!("{} cannot grow: {hold}", pool.id)))?;
        let wanted = pool.target.as_ref().filter(|it| !it.counts_slots).map(|target| target.idle_count);
        if let Some(most) = pool.most_vms.filter(|most| pool.limit.is_none() && wanted > Some(*most)) {
            say(format!("The config allows {} only {}; set `limit` for more", pool.id, counted(most, "VM")))?;
        }
        if pool.standard_builders > 0 {
            say(format!("{} has {} for want of Spot", pool.id, counted(pool.standard_builders, "standard VM")))?;
        }
        pool.baked_image.iter().try_for_each(|image| say(format!("{} boots from the baked image {image}", pool.id)))?;
        let mut why = pool.no_baked_image_because.iter();
        why.try_for_each(|why| say(format!("{} boots from its base image: {why}", pool.id)))?;
    }
    Ok(explain_intake(&pools, |why| why)?)
}

pub async fn builders(client: &Client, mut answer: Value) -> anyhow::Result<()> {
    let (builders, now) =
        (read::<Vec<Builder>>(answer["builders"].take())?, client.get::<Status>(&["status"]).await?.now);
    let rows = builders.into_iter().map(|builder| {
        let (placement, age) = (builder.placement(), span((now - builder.created_at).num_seconds()));
        let jobs = builder.job.map(|_| builder.running().join(","));
        let note = builder.note(now).or(builder.draining.then(|| "draining".into()));
        let (state, uses) = (word(builder.state), builder.uses.to_string());
        [builder.name, builder.pool, state, cell(jobs), uses, age, placement, cell(note)]
    });
    Ok(table::print(["BUILDER", "POOL", "STATE", "JOB", "USES", "AGE", "MACHINE", "NOTE"], rows)?)
}

pub async fn jobs(client: &Client, mut answer: Value) -> anyhow::Result<()> {
    let (jobs, now) = (read::<Vec<Job>>(answer["jobs"].take())?, client.get::<Status>(&["status"]).await?.now);
    let rows = jobs.into_iter().map(|job| {
        let (doing, age) = (job.doing_in_brief(), span((now - job.taken_at).num_seconds()));
        [job.id.to_string(), job.name, job.pool, word(job.state), age, doing, cell(job.builder), cell(job.url)]
    });
    table::print(["JOB", "NAME", "POOL", "STATE", "AGE", "DETAIL", "BUILDER", "LINK"], rows)?;
    // The job that someone is looking for may be one that has not been taken.
    Ok(explain_intake(&all_pools(client).await?, |why| why)?)
}

/// What a pool does after a change to its override.
pub async fn target(client: &Client, pool: &Pool) -> anyhow::Result<()> {
    let status: Status = client.get(&["status"]).await?;
    let Some((target, keeps)) = pool.target.as_ref().zip(keeps(pool, &status)) else {
        return Ok(say(format!("{} has no builders", pool.id))?);
    };
    if pool.drain.since.is_some() {
        let scope = if status.drain.since.is_some() { String::new() } else { format!(" --pool {}", pool.id) };
        return Ok(say(format!("{} is drained, so this takes effect after `spotrunner resume{scope}`", pool.id))?);
    }
    if target.source == Source::Drain {
        return Ok(say(format!("{} has left the config, and keeps no idle builder", pool.id))?);
    }
    say(keeps)?;
    if target.counts_slots {
        return Ok(say(format!(
            "idle_time still holds, and so does the config's most of {} VMs",
            pool.most_vms.unwrap_or_default()
        ))?);
    }
    if let Some(most) = pool.most_vms.or(pool.limit).filter(|most| target.idle_count + pool.builders.busy > *most) {
        say(match pool.limit {
            Some(_) => format!("Its limit of {most} builders still holds; raise `limit` in the config for more"),
            None => format!("The config allows it only {}; set `limit` for more", counted(most, "VM")),
        })?;
    }
    if pool.builders.idle > target.idle_count {
        say(format!("The others go once they have idled for {}", span(target.idle_time_seconds as i64)))?;
    }
    Ok(())
}

pub async fn all_pools(client: &Client) -> anyhow::Result<Vec<Pool>> {
    read(client.get::<Value>(&["pools"]).await?["pools"].take())
}

fn explain_intake<'a>(pools: &'a [Pool], brief: impl Fn(&'a str) -> &'a str) -> io::Result<()> {
    let mut stalled = pools.iter().filter_map(|pool| Some((&pool.id, pool.not_taking_jobs_because.as_ref()?)));
    stalled.try_for_each(|(pool, why)| say(format!("{pool} leaves jobs in GitLab's queue: {}", brief(why))))
}
