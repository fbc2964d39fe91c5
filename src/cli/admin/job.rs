//! `spotrunner jobs`, and one job's story.

use std::io::{self, Write};

use chrono::Utc;
use clap::Args;
use spotrunner_status::JobStory;

use super::{Shared, events, listings, print_json, read, say};
use crate::terminal::table;

#[derive(Args)]
pub struct Arguments {
    /// A running or past job: shows its timeline, attempts, stages, caches, use, cost and events
    #[arg(value_parser = id)]
    id: Option<u64>,
    #[command(flatten)]
    shared: Shared,
}

pub async fn show(Arguments { id, shared }: Arguments) -> anyhow::Result<()> {
    let Some(id) = id else { return shared.list("jobs", listings::jobs).await };
    let answer = shared.client()?.get(&["jobs", &id.to_string()]).await?;
    if shared.json { print_json(&answer) } else { Ok(print(&read(answer)?)?) }
}

fn print(story: &JobStory) -> io::Result<()> {
    let (zone, mut out) = (story.zone(), io::stdout());
    say(format!("Job {} ({}): {}", story.id, story.name, story.verdict()))?;
    let link = story.url.clone().map(|url| ("Log", url));
    story.facts(Utc::now()).into_iter().chain(link).try_for_each(|(label, fact)| say(format!("{label}: {fact}")))?;
    writeln!(out)?;
    let moments = story.timeline().into_iter().map(|(at, gap, what)| [events::moment(at, zone), gap, what]);
    table::print(["TIME", "AFTER", "STEP"], moments)?;
    for attempt in story.attempts.iter().filter(|attempt| !attempt.stages.is_empty()) {
        writeln!(out)?;
        let stages = attempt.stages.iter().map(|stage| [stage.name.clone(), format!("{:.1}", stage.seconds)]);
        table::print([&format!("STAGE OF ATTEMPT {}", attempt.number), "SECONDS"], stages)?;
        attempt.caches.iter().try_for_each(|caches| say(format!("Caches: {}", caches.in_words())))?;
    }
    writeln!(out)?;
    story.events.iter().try_for_each(|event| writeln!(out, "{}", events::line(event, zone)))
}

/// GitLab shows it with a `#`.
fn id(text: &str) -> Result<u64, &'static str> {
    text.trim_start_matches('#').parse().map_err(|_| "write the job's number, as at the end of its address in GitLab")
}
