//! `spotrunner events`.

use std::io::{self, Write};

use chrono::{DateTime, SecondsFormat, Utc};
use chrono_tz::Tz;
use clap::Args;
use serde_json::Value;
use spotrunner_link::printable;
use spotrunner_status::{Event, EventFilter, Status, word};
use tokio::time::sleep;

use super::{
    Client, Method, Shared,
    patience::{POLL_INTERVAL, Patience},
    print_json, read,
};
use crate::admin_client::Failure;

const USUAL_COUNT: u16 = 30;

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
    /// Only those of the last while, such as 2h, or from a moment on, such as 2027-01-13T10:00:00+02:00
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<DateTime<Utc>>,
    /// How many past events to show, at most 10,000 [default: 30, or with --since all]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    limit: Option<u16>,
    #[command(flatten)]
    shared: Shared,
}

pub async fn show(Arguments { follow, pool, builder, job, since, limit, shared }: Arguments) -> anyhow::Result<()> {
    let (client, mut patience) = (shared.client()?, Patience::unless(!follow));
    let most = limit.unwrap_or(if since.is_some() { EventFilter::MOST_EVENTS } else { USUAL_COUNT });
    let mut filter = EventFilter { pool, builder, job, since, after: None, limit: Some(most) };
    let (mut seen, mut answer) = patience.insist(async || ask(&client, &filter).await).await?;
    if answer["events"].as_array().is_some_and(|events| events.len() >= EventFilter::MOST_EVENTS.into()) {
        eprintln!("warning: these are only the latest {}; narrow them down for earlier ones", EventFilter::MOST_EVENTS);
    }
    if shared.json && !follow {
        return print_json(&answer);
    }
    // Events are most wanted when the manager's loop does not answer.
    let zone = client.get::<Status>(&["status"]).await.map_or(Tz::UTC, |status| status.zone());
    loop {
        for entry in read::<Vec<Value>>(answer["events"].take())? {
            filter.after = entry["id"].as_u64();
            writeln!(io::stdout(), "{}", if shared.json { entry.to_string() } else { line(&read(entry)?, zone) })?;
        }
        if !follow {
            return Ok(());
        }
        (filter.after, filter.limit) = (filter.after.max(Some(seen)), Some(u16::MAX));
        sleep(POLL_INTERVAL).await;
        (seen, answer) = patience.insist(async || ask(&client, &filter).await).await?;
    }
}

/// With an id up to which all events have been looked at, so that a follower does not have them searched again.
async fn ask(client: &Client, filter: &EventFilter) -> Result<(u64, Value), Failure> {
    let newest = client.send(Method::GET, &["events"], |request| request.query(&[("limit", 1)])).await?;
    let answer = client.send(Method::GET, &["events"], |request| request.query(filter)).await?;
    let is_whole = answer["events"].as_array().is_some_and(|events| events.len() < filter.most());
    Ok((newest["events"][0]["id"].as_u64().filter(|_| is_whole).unwrap_or(0), answer))
}

pub fn line(event: &Event, zone: Tz) -> String {
    let (time, level) = (moment(event.at, zone), word(event.level));
    format!("{time}  {level:7}  {}  {}", printable(&event.sentence()), printable(&event.facts())).trim_end().into()
}

pub fn moment(at: DateTime<Utc>, zone: Tz) -> String {
    at.with_timezone(&zone).to_rfc3339_opts(SecondsFormat::Secs, true).replace('T', " ")
}

fn since(text: &str) -> Result<DateTime<Utc>, &'static str> {
    let moment = spotrunner_config::duration(text).map(|span| Utc::now() - span).or_else(|| text.parse().ok());
    moment.ok_or("write a duration with a unit of h, m or s, or a moment such as 2027-01-13T10:00:00+02:00")
}
