//! A pool's idle counts over the coming seven days.

use chrono::{DateTime, Timelike, Utc};
use maud::{Markup, html};
use spotrunner_manager::Timetable;
use spotrunner_pool::Stretch;
use spotrunner_status::Pool;

const DAY: u32 = 24 * 60;
const MOST_STRETCHES_NAMED: usize = 6;

pub fn render(pool: &Pool, timetable: &Timetable, now: DateTime<Utc>) -> Markup {
    let Some(zone) = timetable.zone() else {
        return html! { h3 { (pool.id) } p.quiet { "It has no periods, so its idle count is the same all week." } };
    };
    let (days, clock) = (timetable.days(now), now.with_timezone(&zone));
    let most = days.iter().flat_map(|(_, day)| day).map(|stretch| stretch.idle.count).max().unwrap_or(0).max(1);
    html! {
        h3 { (pool.id) " " span.quiet { "idle builders, in " (zone) " time" } }
        div.week {
            div.x-axis aria-hidden="true" { @for hour in [0, 6, 12, 18, 24] { span { (format!("{hour:02}")) } } }
            @for (index, (date, day)) in days.iter().take(7).enumerate() {
                span.date { (date.format("%a %-d")) }
                svg viewBox={ "0 0 " (DAY) " " (most) } preserveAspectRatio="none" aria-hidden="true" {
                    @for (from, to, count) in spells(day) {
                        rect.idle x=(from) y=(most - count) width=(to - from) height=(count) {}
                    }
                    @if index == 0 { path.now d={ "M" (clock.hour() * 60 + clock.minute()) " 0V" (most) } {} }
                }
                span.quiet { (in_words(day)) }
            }
        }
    }
}

/// From which minute to which the count is above zero, and what it is.
fn spells(day: &[Stretch]) -> Vec<(u32, u32, u32)> {
    let ends = day.iter().skip(1).map(|next| next.minute_of_day).chain([DAY]);
    let spells = day.iter().zip(ends).map(|(stretch, end)| (stretch.minute_of_day, end, stretch.idle.count));
    spells.filter(|(.., count)| *count > 0).collect()
}

fn in_words(day: &[Stretch]) -> String {
    let (spells, clock) = (spells(day), |minute: u32| format!("{:02}:{:02}", minute / 60, minute % 60));
    let named = spells.iter().take(MOST_STRETCHES_NAMED);
    let mut words: Vec<_> =
        named.map(|&(from, to, count)| format!("{count} at {}–{}", clock(from), clock(to))).collect();
    words.extend((spells.len() > MOST_STRETCHES_NAMED).then(|| "and more".into()));
    if words.is_empty() { "none".into() } else { words.join(", ") }
}
