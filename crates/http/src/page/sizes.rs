//! The dearest jobs, with what they used against what they were given.

use maud::{Markup, html};
use spotrunner_status::{JobSize, SizeReport};

use super::table::{table, text};
use crate::ledger::Reading;

const MOST_JOBS: usize = 10;

pub fn render(reading: Option<&Reading<SizeReport>>) -> Markup {
    html! {
        h2 { "Sizes" }
        @match reading {
            None => p.quiet { "Being added up." },
            Some(Err(error)) => p.bad { "Unknown, since " (error) },
            Some(Ok(report)) if report.jobs.is_empty() => p.quiet { "No job has been measured on a builder in the last " (report.days) " days." },
            Some(Ok(report)) => (dearest(report)),
        }
    }
}

fn dearest(report: &SizeReport) -> Markup {
    let jobs = &report.jobs[..report.jobs.len().min(MOST_JOBS)];
    let cores = |job: &JobSize| [job.cpu_cores, job.given_cores];
    let memory = |job: &JobSize| [job.memory_mib, job.given_memory_mib].map(|mib| mib.map(f64::from));
    // One scale for each column, so that machines can be compared too.
    let most = |pair: &dyn Fn(&JobSize) -> [Option<f64>; 2]| {
        jobs.iter().flat_map(pair).flatten().fold(f64::MIN_POSITIVE, f64::max)
    };
    let (most_cores, most_memory) = (most(&cores), most(&memory));
    let rows = jobs.iter().map(|job| {
        [
            html! { bdi { (job.name) } br; span.quiet { bdi { (job.project) } } },
            text(report.amount(job.cost)),
            html! { (bar(cores(job), most_cores)) (job.cores_in_words()) },
            html! { (bar(memory(job), most_memory)) (job.memory_in_words()) },
            text(&job.size),
            html! { span title=(job.reason) { (job.would_do_in_words()) } },
            text(report.amount(job.saving)),
        ]
    });
    html! {
        p { (report.verdict()) }
        (table("The dearest jobs", ["Job", "Cost", "Cores", "MiB", "Size", "Would do", "Saving"], rows))
        p.quiet {
            i.swatch.busy {} "Used: the mean of cores, and the peak of memory. " i.swatch.idle {} "Given, and not used."
        }
        @if !report.proposals.is_empty() { p.quiet { code { "spotrunner sizes" } " prints the settings to paste." } }
    }
}

fn bar([used, given]: [Option<f64>; 2], most: f64) -> Markup {
    html! {
        @if used.is_some() {
            svg viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
                @for (class, amount) in [("idle", given), ("busy", used)] {
                    rect class=(class) width=(format!("{:.1}", 100.0 * amount.unwrap_or(0.0) / most)) height="1" {}
                }
            }
        }
    }
}
