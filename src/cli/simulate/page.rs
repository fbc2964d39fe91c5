//! The page of `--html`. It has no script and loads nothing, and `maud` escapes all its text.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    HEADS, Replayed,
    chart::{Axis, BUILDERS, WAITING},
    hours, wait,
};
use crate::cli::replaying::Input;

const STYLE: &str = include_str!("page.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
const PERCENTAGES: [usize; 5] = [50, 75, 90, 95, 99];

/// Each part's class and label, and its size for one replay.
type Bar = Vec<(&'static str, &'static str, f64)>;

pub fn render(input: &Input, results: &[Replayed], notes: &[String]) -> Markup {
    let timelines: Vec<_> = results.iter().map(|result| &result.outcome.timeline).collect();
    let axis = Axis::new(&timelines, input.trace.is_dated);
    let tops = [BUILDERS, WAITING].map(|layers| (layers, axis.top(&timelines, layers)));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { "spotrunner: a replay of " (input.trace.jobs().len()) " jobs" }
                style { (PreEscaped(spotrunner_http::PAGE_STYLE)) (PreEscaped(STYLE)) }
            }
            body {
                h1 { "What these jobs would wait, and cost" }
                p.quiet { (input.summary()) }
                main {
                    section { (totals(results, notes)) }
                    section {
                        h2 { "Mean wait" }
                        (bars(results, |it| vec![("queue", "", it.figures.wait_mean_seconds)], wait))
                        h2 { "VM-hours" }
                        (bars(results, vm_hours, hours))
                    }
                    @for result in results {
                        section {
                            h2 { (result.title()) }
                            dl {
                                @for (percent, seconds) in PERCENTAGES.iter().zip(result.outcome.wait_percentiles(PERCENTAGES)) {
                                    div { dt { (percent) "% start within" } dd { (wait(seconds)) } }
                                }
                            }
                            @for (layers, top) in tops { (axis.render(&result.outcome.timeline, layers, top)) }
                        }
                    }
                }
            }
        }
    }
}

fn totals(results: &[Replayed], notes: &[String]) -> Markup {
    html! {
        table.totals {
            thead { tr { @for head in HEADS { th scope="col" { (head) } } } }
            tbody {
                @for result in results {
                    tr { @for (head, cell) in HEADS.iter().zip(result.cells()) { td data-head=(head) { (cell) } } }
                }
            }
        }
        p.quiet { "Spare VM-hours are those spent booting or idle." }
        @for remark in results.iter().flat_map(Replayed::remarks) { p { (remark) "." } }
        @for note in notes { p.wary { (note) "." } }
    }
}

fn vm_hours(Replayed { figures, .. }: &Replayed) -> Bar {
    vec![
        ("busy", "Busy", figures.busy_vm_hours),
        ("idle", "Idle", figures.idle_vm_hours),
        ("booting", "Booting", figures.booting_vm_hours),
        ("lost", "Lost to preemption", figures.lost_vm_hours),
    ]
}

fn bars(results: &[Replayed], parts: fn(&Replayed) -> Bar, in_words: fn(f64) -> String) -> Markup {
    let bars: Vec<_> = results.iter().map(parts).collect();
    let total = |bar: &Bar| bar.iter().map(|(.., size)| size).sum::<f64>();
    let longest = bars.iter().map(total).fold(f64::MIN_POSITIVE, f64::max);
    let is_used = |part: usize| bars.iter().any(|bar| bar[part].2 > 0.0);
    html! {
        figure.bars {
            @for (result, bar) in results.iter().zip(&bars) {
                span { (result.title()) }
                div aria-hidden="true" {
                    @for (class, _, size) in bar { i class=(class) style=(format!("width: {:.2}%", 100.0 * size / longest)) {} }
                }
                span.amount { (in_words(total(bar))) }
            }
            figcaption {
                @for (part, (class, label, _)) in bars[0].iter().enumerate() {
                    @if !label.is_empty() && is_used(part) { span { i class={ "swatch " (class) } {} (label) } }
                }
            }
        }
    }
}
