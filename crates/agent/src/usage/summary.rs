//! The lines with which a job's log says what it used.

use std::time::Duration;

use spotrunner_job::Sizing;
use spotrunner_sizing::{Measures, MemoryLimit, Usage};

/// A script that is shorter says little about what the job needs.
const SHORTEST_ADVISED_SECONDS: f64 = 1.0;

#[derive(Clone, Copy)]
pub struct Amount {
    pub cores: f64,
    pub memory_mib: u64,
}

impl Amount {
    pub fn least(self, other: Self) -> Self {
        Self { cores: self.cores.min(other.cores), memory_mib: self.memory_mib.min(other.memory_mib) }
    }
}

/// What the job had.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// Or its share of it.
    pub machine: Amount,
    /// Less, if `cpus` or `memory` say so.
    pub script: Amount,
    /// With its services.
    pub in_all: Amount,
    /// Other jobs may have used the same machine.
    pub is_shared: bool,
}

pub struct Summary<'a> {
    pub usage: &'a Usage,
    /// Of the script's container alone.
    pub script: &'a Measures,
    pub had: Allowance,
    pub sizing: &'a Sizing,
    pub share_of_builder: Duration,
    /// Why there are no measures.
    pub unseen: &'a str,
}

impl Summary<'_> {
    pub fn figures(&self) -> String {
        let Allowance { in_all: Amount { cores, memory_mib }, is_shared, .. } = self.had;
        let mut text = match &self.usage.measures {
            Some(used) => format!(
                "CPU: mean {:.2} cores, busiest {:.2}, of {cores}. Memory: peak {} MiB of {memory_mib} MiB.",
                used.mean_cores(),
                // A sample that was held up counts more than its time.
                used.busiest_cores().min(self.had.machine.cores),
                used.memory_mib
            ),
            None => format!("CPU and memory: unmeasured, since {}.", self.unseen),
        };
        let company = if is_shared { ", with any other jobs'" } else { "" };
        text.extend(self.usage.disk_mib.map(|disk| format!(" Disk: {disk} MiB{company}.")));
        text.extend(self.sizing.hourly_price.as_ref().map(|(price, currency)| {
            let cost = price * self.share_of_builder.as_secs_f64() / 3600.0;
            let decimals = (1.0 - cost.log10().floor()).clamp(2.0, 6.0) as usize;
            format!(" Cost: {cost:.decimals$} {currency}.")
        }));
        text
    }

    pub fn lack_of_memory(&self) -> Option<String> {
        Some(match self.usage.out_of_memory? {
            MemoryLimit::Container => {
                let limit = Some(self.had.script.memory_mib).filter(|limit| *limit < self.had.machine.memory_mib);
                let limit = limit.map(|limit| format!(" This runner gives a job {limit} MiB."));
                format!(
                    "The job ran out of memory at a container's limit, and the kernel killed a process.{} Use less, or have \
                     that limit (`memory` or `service_memory`) raised.",
                    limit.unwrap_or_default()
                )
            }
            MemoryLimit::Machine => format!(
                "The job ran out of memory on the whole machine, and the kernel killed a process. {}",
                if self.sizing.may_grow { "Its next run gets more.".into() } else { self.way_up() }
            ),
        })
    }

    pub fn advice(&self) -> Option<String> {
        let is_telling = |used: &&Measures| used.course.seconds() >= SHORTEST_ADVISED_SECONDS;
        let used = self.usage.measures.as_ref().filter(is_telling).filter(|_| self.usage.out_of_memory.is_none())?;
        let Allowance { machine, script, in_all: Amount { cores, memory_mib }, .. } = self.had;
        let is_full = |used: &Measures, had: Amount| u64::from(used.memory_mib) * 10 >= had.memory_mib * 9;
        let more = |is_capped, is_machines, key| match is_capped {
            true => Some(format!("Have the runner's `{key}` raised.")),
            false => bool::then(is_machines, || self.way_up()),
        };
        let fills_its_limit = script.memory_mib < machine.memory_mib && is_full(self.script, script);
        let is_throttled = script.cores < machine.cores && self.script.course.saturates(script.cores);
        if let Some(way) = more(fills_its_limit, is_full(used, machine), "memory") {
            Some(format!("The job came close to running out of memory. {way}"))
        } else if let Some(way) = more(is_throttled, used.course.saturates(machine.cores), "cpus") {
            Some(format!("The job was starved of CPU: it used all its cores for most of its time. {way}"))
        } else if used.mean_cores() < cores / 4.0 && u64::from(used.memory_mib) < memory_mib / 4 {
            let way = if self.sizing.is_auto {
                "Its size follows its use.".into()
            } else {
                way_to("smaller", &self.sizing.smaller)
            };
            Some(format!("The job used under a quarter of its cores and memory. {way}"))
        } else {
            None
        }
    }

    fn way_up(&self) -> String {
        way_to("larger", &self.sizing.larger)
    }
}

fn way_to(size: &str, names: &[String]) -> String {
    match names {
        [] => format!("A {size} machine type would suit it."),
        _ => format!("For a {size} machine, set SPOTRUNNER_SIZE to {}.", names.join(" or ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: Amount = Amount { cores: 4.0, memory_mib: 8000 };

    fn lines(usage: Usage, sizing: Sizing) -> String {
        let capped = Amount { memory_mib: 1000, ..MACHINE };
        let had = Allowance { machine: MACHINE, script: capped, in_all: capped, is_shared: false };
        lines_with(had, &usage.measures.clone().unwrap_or_default(), usage, sizing)
    }

    fn lines_with(had: Allowance, script: &Measures, usage: Usage, sizing: Sizing) -> String {
        let summary = Summary {
            usage: &usage,
            script,
            had,
            sizing: &sizing,
            share_of_builder: Duration::from_secs(90),
            unseen: "it hid",
        };
        Vec::from_iter([summary.lack_of_memory(), Some(summary.figures()), summary.advice()].into_iter().flatten())
            .join("\n")
    }

    fn used(millicores: u32, memory_mib: u32) -> Usage {
        Usage {
            measures: Some(Measures::steady(60_000, millicores, memory_mib)),
            disk_mib: Some(7),
            out_of_memory: None,
        }
    }

    #[test]
    fn advice_follows_only_a_job_that_was_starved_or_used_under_a_quarter() {
        let priced = Sizing { hourly_price: Some((0.05, "EUR".into())), ..Sizing::default() };
        assert_eq!(
            lines(used(1000, 100), priced),
            "CPU: mean 1.00 cores, busiest 1.00, of 4. Memory: peak 100 MiB of 1000 MiB. Disk: 7 MiB. Cost: 0.0013 EUR."
        );
        let sized = || Sizing {
            smaller: vec!["small".into(), "tiny".into()],
            larger: vec!["large".into()],
            ..Sizing::default()
        };
        let advice = |usage| lines(usage, sized()).lines().nth(1).unwrap_or_default().to_owned();
        assert!(advice(used(900, 200)).ends_with("For a smaller machine, set SPOTRUNNER_SIZE to small or tiny."));
        assert!(
            advice(used(3900, 200)).ends_with("most of its time. For a larger machine, set SPOTRUNNER_SIZE to large.")
        );
        assert!(advice(used(900, 950)).ends_with("`memory` raised."));
        assert_eq!(advice(used(900, 300)), "");
    }

    #[test]
    fn only_the_scripts_container_is_held_against_its_limits() {
        let script = Amount { cores: 0.5, memory_mib: 500 };
        let had = Allowance { machine: MACHINE, script, in_all: MACHINE, is_shared: false };
        let told = |millicores, memory_mib| {
            lines_with(had, &Measures::steady(60_000, millicores, memory_mib), used(600, 600), Sizing::default())
        };
        assert!(told(500, 100).ends_with("`cpus` raised.") && told(100, 480).ends_with("`memory` raised."));
        assert!(told(100, 100).contains("under a quarter"));
    }

    #[test]
    fn a_kill_is_named_even_for_a_job_that_was_not_measured() {
        let killed = |limit| lines(Usage { out_of_memory: Some(limit), ..Usage::default() }, Sizing::default());
        assert!(killed(MemoryLimit::Container).contains("This runner gives a job 1000 MiB."));
        assert!(killed(MemoryLimit::Machine).ends_with("would suit it.\nCPU and memory: unmeasured, since it hid."));
    }
}
