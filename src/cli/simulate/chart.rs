//! A replay's builders or waiting jobs over time, in the status page's style.

use std::fmt::Write;

use maud::{Markup, html};
use spotrunner_replay::{DAY, Millis, SECOND, Slice, Timeline, date_of};
use spotrunner_status::span;

const MOST_COLUMNS: Millis = 600;
/// The drawing's own units of height.
const HEIGHT: f64 = 1000.0;

/// Its class, its label, and its height. Each is drawn over the one before, so it includes the layers below.
pub type Layer = (&'static str, &'static str, fn(&Slice) -> i64);

pub const BUILDERS: &[Layer] = &[
    ("booting", "Booting", Slice::vms),
    ("idle", "Idle", |it| it.busy + it.idle),
    ("busy", "Busy builders", |it| it.busy),
];
pub const WAITING: &[Layer] = &[("queue", "Waiting jobs", |it| it.waiting)];

/// One time axis for every replay on the page, so that they can be compared by eye.
pub struct Axis {
    start: Millis,
    column: Millis,
    columns: usize,
    is_dated: bool,
}

impl Axis {
    pub fn new(timelines: &[&Timeline], is_dated: bool) -> Self {
        let start = timelines.iter().map(|it| it.start).min().unwrap_or(0);
        let end = timelines.iter().map(|it| it.start + it.slices.len() as Millis * it.width).max().unwrap_or(0);
        let width = timelines.iter().map(|it| it.width).max().unwrap_or(SECOND);
        let column = width * ((end - start) / width / MOST_COLUMNS + 1);
        Self { start, column, columns: ((end - start + column - 1) / column).max(1) as usize, is_dated }
    }

    /// A round number that no column of the layers exceeds.
    pub fn top(&self, timelines: &[&Timeline], layers: &[Layer]) -> u64 {
        let heights = timelines.iter().flat_map(|timeline| self.means(timeline, layers[0].2));
        let peak = heights.fold(1.0, f64::max).ceil() as u64;
        peak.next_multiple_of(2 * 10_u64.pow(peak.ilog10().saturating_sub(1)))
    }

    pub fn render(&self, timeline: &Timeline, layers: &[Layer], top: u64) -> Markup {
        let (width, what) = (self.columns, layers[layers.len() - 1].1);
        html! {
            figure.chart.low[layers.len() == 1] {
                div.y-axis aria-hidden="true" { @for mark in [top, top / 2, 0] { span { (mark) } } }
                svg viewBox={ "0 0 " (width) " " (HEIGHT) } preserveAspectRatio="none" role="img"
                    aria-label={ (what) " over time. The table at the top gives the totals." } {
                    path.grid d={ "M0 0H" (width) "M0 " (HEIGHT / 2.0) "H" (width) "M0 " (HEIGHT) "H" (width) } {}
                    @for (class, _, height) in layers { path class=(class) d=(area(&self.means(timeline, *height), top)) {} }
                }
                div.x-axis aria-hidden="true" { @for half in 0..=2 { span { (self.label(half)) } } }
                figcaption {
                    @for (class, label, _) in layers.iter().rev() { span { i class={ "swatch " (class) } {} (label) } }
                    span.quiet { "The mean of each " (span(self.column / SECOND)) @if self.is_dated { ", in UTC" } }
                }
            }
        }
    }

    fn means(&self, timeline: &Timeline, height: fn(&Slice) -> i64) -> Vec<f64> {
        let mut means = vec![0.0; self.columns];
        for (index, slice) in timeline.slices.iter().enumerate() {
            let column = (timeline.start + index as Millis * timeline.width - self.start) / self.column;
            means[column as usize] += height(slice) as f64 / self.column as f64;
        }
        means
    }

    fn label(&self, half: Millis) -> String {
        let whole = self.column * self.columns as Millis;
        let form = if whole > DAY { "%a %-d %b %R" } else { "%a %T" };
        match self.is_dated {
            true => date_of(self.start + whole * half / 2).format(form).to_string(),
            false => span(whole * half / 2 / SECOND),
        }
    }
}

fn area(means: &[f64], top: u64) -> String {
    let heights: Vec<_> = means.iter().map(|mean| (HEIGHT * (1.0 - mean / top as f64)).round()).collect();
    let mut path = format!("M0 {HEIGHT}");
    for level in heights.chunk_by(|one, next| one == next) {
        let _ = write!(path, "V{}h{}", level[0], level.len());
    }
    format!("{path}V{HEIGHT}")
}
