//! One job's page.

use chrono::Utc;
use maud::{Markup, html};
use spotrunner_status::{Attempt, JobStory};

use super::{
    overview::{events, refresh_control},
    table::{clock, prose, table, text},
};

pub fn render(story: &JobStory) -> Markup {
    let zone = story.zone();
    let moments = story.timeline().into_iter().map(|(at, gap, what)| [clock(at, zone), text(gap), text(what)]);
    let tone = match story.outcome.as_deref() {
        None => "quiet",
        Some("success") => "good",
        Some(_) => "bad",
    };
    html! {
        header {
            div #summary data-live {
                h1 { "Job " (story.id) " " bdi { (story.name) } }
                p class=(tone) { (prose(&story.verdict())) }
                p {
                    a #back href="./" { "All pools" }
                    @if let Some(url) = &story.url {
                        " · " a #gitlab href=(url) { "Its log in GitLab" }
                    }
                }
            }
            (refresh_control())
        }
        main {
            section #timeline data-live {
                dl { @for (label, fact) in story.facts(Utc::now()) { div { dt { (label) } dd { (prose(&fact)) } } } }
                (table("Timeline", [zone.name(), "After", "Step"], moments))
            }
            div #attempts data-live { @for one in &story.attempts { (attempt(one)) } }
            section #events data-live {
                h2 { "Events" }
                (events(&story.events, zone))
                @if story.events.is_empty() { p.quiet { "None is kept." } }
            }
        }
    }
}

pub fn render_fault(detail: &str) -> Markup {
    html! { main { h1 { "The job cannot be shown" } p.bad { (detail) } p { a href="./" { "All pools" } } } }
}

fn attempt(attempt: &Attempt) -> Markup {
    let longest = attempt.stages.iter().map(|stage| stage.seconds).fold(f64::MIN_POSITIVE, f64::max);
    let stages = attempt.stages.iter().map(|stage| {
        let bar = html! {
            svg viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
                rect.busy width=(format!("{:.1}", 100.0 * stage.seconds / longest)) height="1" {}
            }
        };
        [text(&stage.name), text(format!("{:.1}", stage.seconds)), bar]
    });
    html! {
        section {
            h2 { "Attempt " (attempt.number) }
            dl {
                div { dt { "On" } dd { (attempt.host()) } }
                @if let Some(caches) = &attempt.caches { div { dt { "Caches" } dd { (caches.in_words()) } } }
            }
            (table("Stages", ["Stage", "Seconds", "Share"], stages))
        }
    }
}
