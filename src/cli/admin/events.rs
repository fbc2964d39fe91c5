//! `spotrunner events`.

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::Args;
use serde_json::Value;
use spotrunner_link::printable;
use spotrunner_status::{Event, EventFilter, word};
use tokio::time::sleep;

use super::{Method, Shared, drain::Patience, print_json, read};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Arguments {
    /// Keep printing new events, through restarts of the manager. With --json, one object a line
    #[arg(short, long)]
    follow: bool,
    /// Only this pool's
    #[arg(long)]
    pool: Option<String>,
    /// Only this builder's
    #[arg(long, value_name = "NAME")]
    builder: Option<String>,
    /// Only this job's
    #[arg(long, value_name = "ID")]
    job: Option<u64>,
    /// How many past events to show
    #[arg(short = 'n', long, default_value_t = 30, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    limit: u16,
    #[command(flatten)]
    shared: Shared,
}

pub async fn show(Arguments { follow, pool, builder, job, limit, shared }: Arguments) -> anyhow::Result<()> {
    let (client, mut patience) = (shared.client()?, Patience::default());
    let mut filter = EventFilter { pool, builder, job, after: None, limit: Some(limit) };
    let mut answer = client.send(Method::GET, &["events"], |request| request.query(&filter)).await?;
    if shared.json && !follow {
        return print_json(&answer);
    }
    loop {
        for entry in read::<Vec<Value>>(answer["events"].take())? {
            filter.after = entry["id"].as_u64();
            writeln!(io::stdout(), "{}", if shared.json { entry.to_string() } else { line(&read(entry)?) })?;
        }
        if !follow {
            return Ok(());
        }
        (filter.after, filter.limit) = (filter.after.or(Some(0)), Some(u16::MAX));
        answer = loop {
            sleep(POLL_INTERVAL).await;
            let answer = client.send(Method::GET, &["events"], |request| request.query(&filter)).await;
            if let Some(answer) = patience.bear(answer)? {
                break answer;
            }
        };
    }
}

fn line(event: &Event) -> String {
    let (time, level) = (event.at.format("%Y-%m-%d %H:%M:%SZ"), word(event.level));
    format!("{time}  {level:7}  {}  {}", printable(&event.sentence()), printable(&event.facts())).trim_end().into()
}
