//! The page from top to bottom. Each `data-live` part is replaced as it changes.

use chrono_tz::Tz;
use maud::{Markup, html};
use spotrunner_manager::Snapshot;
use spotrunner_status::{DrainState, Event, Status, word};

use super::{
    chart, cost, pool, sizes,
    table::{age, badge, clock, prose, table},
    week,
};
use crate::ledger::Recent;

/// The page is rendered every few seconds, on a small machine.
const MOST_POOLS: usize = 50;

pub fn render(snapshot: &Snapshot, past: Option<&Recent>, recent: &[Event]) -> Markup {
    let (status, pools) = (&snapshot.status, snapshot.first_pools(MOST_POOLS));
    html! {
        header {
            div #summary data-live { (summary(status)) }
            (refresh_control())
        }
        main {
            section #problems data-live { (problems(status)) }
            div #pools data-live {
                @for pool in &pools { (pool::render(snapshot, pool)) }
                @if status.config.pools.len() > MOST_POOLS { p.quiet { code { "spotrunner pools" } " lists the other pools." } }
            }
            section #chart data-live { h2 { "The last day" } (chart::render(&snapshot.activity, status.zone())) }
            section #schedule data-live {
                h2 { "The week's schedule" }
                @for pool in &pools {
                    @if let Some(timetable) = snapshot.timetable(&pool.id) { (week::render(pool, timetable, status.now)) }
                }
                @if pools.iter().all(|pool| pool.target.is_none()) { p.quiet { "No runner has builders." } }
            }
            section #cost data-live { (cost::render(past.map(|past| &past.cost))) }
            section #sizes data-live { (sizes::render(past.map(|past| &past.sizes))) }
            section #events data-live { h2 { "Recent events" } (events(recent, status.zone())) }
        }
    }
}

pub fn refresh_control() -> Markup {
    html! {
        div.refresh {
            span #connection.bad role="status" {}
            button #pause type="button" aria-pressed="false" { "Pause updates" }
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
        h1 { "spotrunner: " span class=(tone) { (prose(&status.verdict())) } }
        p.quiet {
            "Manager " (status.manager_id) ", version " (status.version) ", up " (age(status.started_at, status.now))
            br; (status.workload())
            br; (status.waits())
        }
    }
}

fn problems(status: &Status) -> Markup {
    html! {
        h2 { "Problems" }
        @for problem in &status.problems {
            div.problem {
                p { @if !problem.subject.is_empty() { strong { (problem.subject) ": " } } (prose(&problem.message)) }
                p { strong { "Fix: " } (prose(&problem.fix)) }
            }
        }
        @if status.problems.is_empty() { p.quiet { "None." } }
    }
}

pub fn events(events: &[Event], zone: Tz) -> Markup {
    let rows = events.iter().rev().map(|event| {
        let what = html! {
            (prose(&event.sentence()))
            @if let Some(job) = event.job { " " a id={ "event-" (event.id) } href={ "./?job=" (job) } { "#" (job) } }
            br; span.quiet { (event.facts()) }
        };
        [clock(event.at, zone), badge(&word(event.level)), what]
    });
    table("Newest first", [zone.name(), "Level", "Event"], rows)
}
