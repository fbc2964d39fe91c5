//! Builders as stacked areas and waiting jobs as a line, over the last day.

use std::{collections::VecDeque, fmt::Write};

use chrono::DateTime;
use chrono_tz::Tz;
use maud::{Markup, html};
use spotrunner_status::Sample;

/// A young manager's few minutes fill the chart, instead of a sliver of it.
const SHORTEST_SPAN_MINUTES: i64 = 10;

/// Heights are drawn and told in tenths.
const TENTHS: u32 = 10;

type Height = fn(&Sample) -> f32;

/// Each is drawn over the one before, so each height includes the layers below.
const LAYERS: [(&str, Height); 4] = [
    ("booting", |it| it.busy + it.idle + it.booting),
    ("idle", |it| it.busy + it.idle),
    ("busy", |it| it.busy),
    ("waiting", |it| it.waiting),
];

pub fn render(samples: &VecDeque<Sample>, zone: Tz) -> Markup {
    let (Some(first), Some(last)) = (samples.front(), samples.back()) else { return html! {} };
    let end = last.minute + 1;
    let start = first.minute.min(end - SHORTEST_SPAN_MINUTES);
    let peak = |height: Height| samples.iter().map(height).map(tenths).max().unwrap_or(0);
    let top = peak(LAYERS[0].1).max(peak(LAYERS[3].1)).max(1).next_multiple_of(2 * TENTHS);
    let legend: [(&str, &str, Height); 4] = [
        ("busy", "Busy builders", |it| it.busy),
        ("idle", "Idle", |it| it.idle),
        ("booting", "Booting", |it| it.booting),
        ("waiting", "Waiting jobs", |it| it.waiting),
    ];
    let clock = |minute: i64| {
        DateTime::from_timestamp(minute * 60, 0).unwrap_or_default().with_timezone(&zone).format("%a %H:%M")
    };
    html! {
        figure.chart {
            div.y-axis aria-hidden="true" { @for mark in [top, top / 2, 0] { span { (mark / TENTHS) } } }
            svg viewBox={ "0 0 " (end - start) " " (top) } preserveAspectRatio="none" role="img"
                aria-label="Builders and waiting jobs over time. The legend gives the peaks." {
                path.grid d={ "M0 0H" (end - start) "M0 " (top / 2) "H" (end - start) "M0 " (top) "H" (end - start) } {}
                @for (name, height) in LAYERS { path class=(name) d=(steps(samples, height, start, top)) {} }
            }
            div.x-axis aria-hidden="true" { @for minute in [start, (start + end) / 2, end] { span { (clock(minute)) } } }
            figcaption {
                @for (name, label, height) in legend {
                    span { i class={ "swatch " (name) } {} (label) " (peak " (peak(height) as f32 / TENTHS as f32) ")" }
                }
                span.quiet { "Each minute's mean, in " (zone.name()) }
            }
        }
    }
}

fn tenths(count: f32) -> u32 {
    (count * TENTHS as f32).round() as u32
}

/// Minutes without a sample, when the manager was down, are left empty.
fn steps(samples: &VecDeque<Sample>, height: Height, start: i64, top: u32) -> String {
    let samples: Vec<_> = samples.iter().map(|sample| (sample.minute - start, tenths(height(sample)))).collect();
    let mut path = String::new();
    for run in
        samples.chunk_by(|one, next| one.0 + 1 == next.0 && (one.1 > 0) == (next.1 > 0)).filter(|run| run[0].1 > 0)
    {
        let _ = write!(path, "M{} {top}", run[0].0);
        for level in run.chunk_by(|one, next| one.1 == next.1) {
            let _ = write!(path, "V{}h{}", top - level[0].1, level.len());
        }
        let _ = write!(path, "V{top}");
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_is_a_gap_and_a_level_stretch_is_one_step() {
        let samples = [(100, 0.2), (101, 0.21), (102, 0.1), (103, 0.0), (110, 0.4)];
        let samples = samples.into_iter().map(|(minute, busy)| Sample { minute, busy, ..Sample::default() }).collect();
        assert_eq!(steps(&samples, |it| it.busy, 100, 4), "M0 4V2h2V3h1V4M10 4V0h1V4");
    }
}
