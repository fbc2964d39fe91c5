//! `spotrunner drain` and `spotrunner resume`.

use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Args;
use serde_json::Value;
use spotrunner_status::{Builder, BuilderCounts, BuilderState, Drain, DrainState, Job, JobCounts, Status, span};
use tokio::time::{Instant, sleep};

use super::{
    Client, Method, Shared, duration,
    listings::all_pools,
    patience::{POLL_INTERVAL, Patience},
    print_json, read, say,
};
use crate::{admin_client::Failure, terminal::counted};

/// For the results and the deletes that follow the last job.
const AFTER_THE_LAST_JOB: Duration = Duration::from_secs(20 * 60);

#[derive(Args)]
pub struct Subject {
    /// Only this pool, not the whole manager
    #[arg(long, conflicts_with = "builder")]
    pool: Option<String>,
    /// Only this builder
    #[arg(long, value_name = "NAME")]
    builder: Option<String>,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
pub struct Arguments {
    /// Return only when no job or builder is left, waiting through restarts of the manager
    #[arg(long)]
    wait: bool,
    /// Give up waiting after this long [default: 20 minutes past the last job's timeout]
    #[arg(long, requires = "wait", value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    subject: Subject,
}

/// The part that the status and a pool have in common.
#[derive(serde::Deserialize)]
struct Load {
    drain: Drain,
    jobs: JobCounts,
    builders: BuilderCounts,
}

pub async fn begin(Arguments { wait, timeout, subject }: Arguments) -> anyhow::Result<()> {
    let (client, name) = (subject.shared.client()?, subject.name());
    let (route, mut patience) = (subject.route("drain"), Patience::unless(!wait));
    let mut answer = patience.insist(async || client.send(Method::POST, &route, |request| request).await).await?;
    if wait {
        let timeout = match timeout {
            Some(timeout) => timeout,
            None => patience.insist(async || until_the_last_timeout(&client).await).await? + AFTER_THE_LAST_JOB,
        };
        answer = await_end(&client, &subject, answer, timeout).await?;
    }
    if subject.shared.json {
        return print_json(&answer);
    }
    let undo = match (&subject.pool, &subject.builder) {
        (Some(pool), _) => format!(". It takes no jobs until `spotrunner resume --pool {pool}`"),
        (_, Some(_)) => String::new(),
        _ => ". It takes no jobs until `spotrunner resume`".into(),
    };
    Ok(say(match if wait { None } else { subject.remainder(answer)? } {
        Some(remainder) => format!("Draining {name}: {remainder}{undo}"),
        None => format!("Drained {name}{undo}"),
    })?)
}

pub async fn end(subject: Subject) -> anyhow::Result<()> {
    let client = subject.shared.client()?;
    let before = client.get(&subject.own_route()).await?;
    let answer = client.send(Method::DELETE, &subject.route("drain"), |request| request).await?;
    if subject.shared.json {
        return print_json(&answer);
    }
    let status: Status = client.get(&["status"]).await?;
    say(match subject.is_drained(before)? {
        true => format!("Ended the drain of {}", subject.name()),
        false => format!("There was no drain of {}", subject.name()),
    })?;
    if status.drain.since.is_some() {
        return Ok(say("The whole manager is still drained; `spotrunner resume` ends that".into())?);
    }
    for pool in all_pools(&client).await?.iter().filter(|pool| pool.drain.since.is_some()) {
        say(format!("{0} is still drained; `spotrunner resume --pool {0}` ends that", pool.id))?;
    }
    if let Some(why) = status.not_ready_because {
        say(format!("The manager is not ready: {why}"))?;
    }
    Ok(())
}

async fn until_the_last_timeout(client: &Client) -> Result<Duration, Failure> {
    let jobs: Vec<Job> = read(client.get::<Value>(&["jobs"]).await?["jobs"].take())?;
    let now = client.get::<Status>(&["status"]).await?.now;
    Ok(jobs.iter().filter_map(|job| (job.times_out_at - now).to_std().ok()).max().unwrap_or_default())
}

/// Gives the last answer. Progress goes to stderr, which leaves stdout to the result.
async fn await_end(client: &Client, subject: &Subject, mut answer: Value, timeout: Duration) -> anyhow::Result<Value> {
    let (began, mut patience, mut shown) = (Instant::now(), Patience::unless(false), String::new());
    let route = subject.own_route();
    while let Some(remainder) = subject.remainder(answer.clone())? {
        ensure!(began.elapsed() < timeout, "gave up waiting, though the drain goes on: {remainder}");
        if shown != remainder {
            eprintln!("{:>7}  {remainder}", span(began.elapsed().as_secs() as i64));
            shown = remainder;
        }
        sleep(POLL_INTERVAL).await;
        match client.get(&route).await {
            Err(Failure::Refused { status: 404, .. }) if subject.builder.is_some() => break,
            latest => answer = patience.bear(latest)?.unwrap_or(answer),
        }
    }
    Ok(answer)
}

impl Subject {
    fn name(&self) -> String {
        match (&self.pool, &self.builder) {
            (Some(pool), _) => format!("pool {pool}"),
            (_, Some(builder)) => format!("builder {builder}"),
            _ => "the manager".into(),
        }
    }

    fn route<'a>(&'a self, last: &'a str) -> Vec<&'a str> {
        match (&self.pool, &self.builder) {
            (Some(pool), _) => vec!["pools", pool, last],
            (_, Some(builder)) => vec!["builders", builder, last],
            _ => vec![last],
        }
    }

    fn own_route(&self) -> Vec<&str> {
        self.route("status").into_iter().take(2).collect()
    }

    fn is_drained(&self, answer: Value) -> anyhow::Result<bool> {
        Ok(match self.builder {
            Some(_) => read::<Builder>(answer)?.draining,
            None => read::<Load>(answer)?.drain.since.is_some(),
        })
    }

    /// What the drain still waits for.
    fn remainder(&self, answer: Value) -> anyhow::Result<Option<String>> {
        const ENDED: &str = "someone has ended the drain";
        if self.builder.is_some() {
            let builder: Builder = read(answer)?;
            ensure!(builder.draining || builder.state >= BuilderState::Deleting, ENDED);
            return Ok(Some(match &builder.running()[..] {
                [] => "it is being deleted".into(),
                [job] => format!("it runs job {job}"),
                jobs => format!("it runs jobs {}", jobs.join(", ")),
            }));
        }
        let Load { drain, jobs, builders } = read(answer)?;
        Ok(match drain.state {
            DrainState::Serving => bail!(ENDED),
            DrainState::Draining => {
                Some(format!("{} and {} left", counted(jobs.total(), "job"), counted(builders.total(), "builder")))
            }
            DrainState::Drained => None,
        })
    }
}
