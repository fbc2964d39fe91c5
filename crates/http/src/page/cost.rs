//! The last days' VM-hours and money, by day, pool and project.

use maud::{Markup, html};
use spotrunner_status::{Cost, Usage, first_projects};

use super::table::{prose, table, text};
use crate::ledger::Reading;

const MOST_PROJECTS: usize = 10;
/// In the order of `Split::parts`.
const PARTS: [(&str, &str); 4] =
    [("busy", "Busy"), ("booting", "Booting"), ("idle", "Idle"), ("lost", "Lost to preemption")];

pub fn render(reading: Option<&Reading<Cost>>) -> Markup {
    html! {
        h2 { "Cost" }
        @match reading {
            None => p.quiet { "Being added up." },
            Some(Err(error)) => p.bad { "Unknown, since " (error) },
            Some(Ok(cost)) if cost.days.is_empty() => p.quiet { "No builder has run from " (cost.period()) "." },
            Some(Ok(cost)) => (report(cost)),
        }
    }
}

fn report(cost: &Cost) -> Markup {
    let total = &cost.total;
    html! {
        dl {
            div { dt { "Period" } dd { (cost.period()) } }
            div { dt { "VM-hours" } dd { (cost.hours(total.vm_hours.total)) } }
            @for ((class, label), hours) in PARTS.into_iter().zip(total.vm_hours.parts()) {
                div {
                    dt { i class={ "swatch " (class) } {} (label) }
                    dd { (cost.hours(hours)) span.quiet { " (" (format!("{:.0}", share(hours, total))) "%)" } }
                }
            }
            @if let Some(currency) = cost.currency.as_ref().filter(|_| total.money.is_some()) {
                div { dt { (currency) } dd { (cost.money(total)) } }
            }
        }
        (breakdown(cost, "VM-hours by day", "Day", &cost.days))
        (breakdown(cost, "VM-hours by pool", "Pool", &cost.pools))
        (breakdown(cost, "VM-hours by project", "Project", &first_projects(&cost.projects, MOST_PROJECTS)))
        @for note in cost.notes() { p.quiet { (prose(&note)) } }
    }
}

fn breakdown(cost: &Cost, caption: &str, subject: &str, rows: &[Usage]) -> Markup {
    let Some(largest) = rows.iter().max_by(|one, other| one.vm_hours.total.total_cmp(&other.vm_hours.total)) else {
        return html! {};
    };
    let rows = rows.iter().map(|usage| {
        let [busy, booting, idle, lost] = usage.vm_hours.parts().map(|hours| text(cost.hours(hours)));
        let (name, total) = (html! { bdi { (usage.name) } }, text(cost.hours(usage.vm_hours.total)));
        [name, bar(usage, largest), busy, booting, idle, lost, total, text(cost.money(usage))]
    });
    let heads = [subject, "Split", "Busy", "Booting", "Idle", "Lost", "Total", cost.currency.as_deref().unwrap_or("")];
    table(caption, heads, rows)
}

fn bar(usage: &Usage, largest: &Usage) -> Markup {
    let widths = usage.vm_hours.parts().map(|hours| share(hours, largest));
    html! {
        svg viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true" {
            @for (index, (class, _)) in PARTS.iter().enumerate() {
                @let (x, width) = (widths[..index].iter().sum::<f64>().abs(), widths[index]);
                rect class=(class) x=(format!("{x:.1}")) width=(format!("{width:.1}")) height="1" {}
            }
        }
    }
}

/// In percent.
fn share(hours: f64, whole: &Usage) -> f64 {
    100.0 * hours / whole.vm_hours.total.max(f64::MIN_POSITIVE)
}
