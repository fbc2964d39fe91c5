//! Tables that turn into cards on a narrow screen.

use chrono::{DateTime, Utc};
use chrono_tz::Tz;
use maud::{Markup, html};
use spotrunner_status::span;

const MOST_ROWS: usize = 100;

pub fn table<const N: usize>(
    caption: &str,
    heads: [&str; N],
    rows: impl ExactSizeIterator<Item = [Markup; N]>,
) -> Markup {
    let count = rows.len();
    html! {
        @if count > 0 {
            table {
                caption { (caption) }
                thead { tr { @for head in heads { th scope="col" { (head) } } } }
                tbody {
                    @for row in rows.take(MOST_ROWS) {
                        tr { @for (head, cell) in heads.iter().zip(row) { td data-head=(head) { (cell) } } }
                    }
                }
            }
        }
        @if count > MOST_ROWS { p.quiet { "And " (count - MOST_ROWS) " more, which the API lists." } }
    }
}

pub fn text(text: impl maud::Render) -> Markup {
    text.render()
}

/// The word carries the meaning, and the colour only repeats it.
pub fn badge(state: &str) -> Markup {
    html! { span class={ "badge " (state) } { (state.replace('_', " ")) } }
}

pub fn age(since: DateTime<Utc>, now: DateTime<Utc>) -> Markup {
    html! { time datetime=(since.to_rfc3339()) { (span((now - since).num_seconds())) } }
}

pub fn clock(at: DateTime<Utc>, zone: Tz) -> Markup {
    html! { time datetime=(at.to_rfc3339()) { (at.with_timezone(&zone).format("%a %d %b %H:%M:%S")) } }
}

/// Our messages put names of keys and commands between backticks.
pub fn prose(text: &str) -> Markup {
    html! {
        @if text.matches('`').count() % 2 == 1 { (text) } @else {
            @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } }
        }
    }
}
