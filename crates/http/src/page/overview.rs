//! The page from top to bottom. Each `data-live` part is replaced as it changes.

use maud::{Markup, html};
use spotrunner_manager::Snapshot;
use spotrunner_status::{DrainState, Event, Status, word};

use super::{
    chart, cost, pool, sizes,
    table::{age, badge, table},
    week,
};
use crate::ledger::Recent;

/// The page is rendered every few seconds, on a small machine.
const MOST_POOLS: usize = 50;

pub fn render(snapshot: &Snapshot, past: Option<&Recent>, events: &[Event]) -> Markup {
    let (status, pools) = (&snapshot.status, snapshot.first_pools(MOST_POOLS));
    html! {
        header {
            div #summary data-live { (summary(status)) }
            div.refresh {
                span #connection.bad role="status" {}
                button #pause type="button" aria-pressed="false" { "Pause updates" }
            }
        }
        main {
            section #problems data-live { (problems(status)) }
            div #pools data-live {
                @for pool in &pools { (pool::render(snapshot, pool)) }
                @if status.config.pools.len() > MOST_POOLS { p.quiet { "`spotrunner pools` lists the other pools." } }
            }
            section #chart data-live { h2 { "The last day" } (chart::render(&snapshot.activity)) }
            section #schedule data-live {
                h2 { "The week's schedule" }
                @for pool in &pools {
                    @if let Some(timetable) = snapshot.timetable(&pool.id) { (week::render(pool, timetable, status.now)) }
                }
                @if pools.iter().all(|pool| pool.target.is_none()) { p.quiet { "No runner has builders." } }
            }
            section #cost data-live { (cost::render(past.map(|past| &past.cost))) }
            section #sizes data-live { (sizes::render(past.map(|past| &past.sizes))) }
            section #events data-live { h2 { "Recent events" } (recent(events)) }
        }
    }
}

fn summary(status: &Status) -> Markup {
    let tone = match (status.drain.state, status.ready, status.problems.is_empty()) {
        (DrainState::Serving, true, true) => "good",
        (DrainState::Serving, false, _) => "bad",
        _ => "wary",
    };
    html! {
        h1 { "spotrunner: " span class=(tone) { (status.verdict()) } }
        p.quiet {
            "Manager " (status.manager_id) ", version " (status.version) ", up " (age(status.started_at, status.now))
            br; (status.workload())
        }
    }
}

fn problems(status: &Status) -> Markup {
    html! {
        h2 { "Problems" }
        @for problem in &status.problems {
            div.problem {
                p { @if !problem.subject.is_empty() { strong { (problem.subject) ": " } } (problem.message) }
                p { strong { "Fix: " } (problem.fix) }
            }
        }
        @if status.problems.is_empty() { p.quiet { "None." } }
    }
}

fn recent(events: &[Event]) -> Markup {
    let rows = events.iter().rev().map(|event| {
        [
            html! { time datetime=(event.at.to_rfc3339()) { (event.at.format("%a %H:%M:%S")) } },
            badge(&word(event.level)),
            html! { (event.sentence()) br; span.quiet { (event.facts()) } },
        ]
    });
    table("Newest first", ["UTC", "Level", "Event"], rows)
}
