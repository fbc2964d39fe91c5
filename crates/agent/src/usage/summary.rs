//! The lines with which a job's log says what it used.

use std::time::Duration;

use spotrunner_job::Sizing;
use spotrunner_sizing::{Measures, MemoryLimit, Usage};

/// A script that is shorter says little about what the job needs.
const SHORTEST_ADVISED_SECONDS: f64 = 1.0;

/// What the job had.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub cores: f64,
    pub memory_mib: u64,
    /// Set by `cpus` or `memory`, and not by the machine.
    pub are_cores_capped: bool,
    pub is_memory_capped: bool,
    /// Other jobs may have used the same machine.
    pub is_shared: bool,
}

pub struct Summary<'a> {
    pub usage: &'a Usage,
    pub had: Allowance,
    pub sizing: &'a Sizing,
    pub share_of_builder: Duration,
    /// Why there are no measures.
    pub unseen: &'a str,
}

impl Summary<'_> {
    pub fn figures(&self) -> String {
        let Allowance { cores, memory_mib, is_shared, .. } = self.had;
        let mut text = match &self.usage.measures {
            Some(used) => format!(
                "CPU: mean {:.2} cores, busiest {:.2}, of {cores}. Memory: peak {} MiB of {memory_mib} MiB.",
                used.mean_cores(),
                used.busiest_cores(),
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
                let limit =
                    self.had.is_memory_capped.then(|| format!(" This runner gives a job {} MiB.", self.had.memory_mib));
                format!(
                    "The job ran out of memory at a container's limit, and the kernel killed a process.{} Use less, or have \
                     that limit (`memory` or `service_memory`) raised.",
                    limit.unwrap_or_default()
                )
            }
            MemoryLimit::Machine => format!(
                "The job ran out of memory on the whole machine, and the kernel killed a process. {}",
                if self.sizing.may_grow { "Its next run gets more.".into() } else { self.way_to("larger") }
            ),
        })
    }

    pub fn advice(&self) -> Option<String> {
        let is_telling = |used: &&Measures| used.course.seconds() >= SHORTEST_ADVISED_SECONDS;
        let used = self.usage.measures.as_ref().filter(is_telling).filter(|_| self.usage.out_of_memory.is_none())?;
        let Allowance { cores, memory_mib, are_cores_capped, is_memory_capped, .. } = self.had;
        let more = |is_capped, key| {
            if is_capped { format!("Have the runner's `{key}` raised.") } else { self.way_to("larger") }
        };
        if u64::from(used.memory_mib) * 10 >= memory_mib * 9 {
            Some(format!("The job came close to running out of memory. {}", more(is_memory_capped, "memory")))
        } else if used.course.saturates(cores) {
            let way = more(are_cores_capped, "cpus");
            Some(format!("The job was starved of CPU: it used all its cores for most of its time. {way}"))
        } else if used.mean_cores() < cores / 4.0 && u64::from(used.memory_mib) < memory_mib / 4 {
            let way = if self.sizing.is_auto { "Its size follows its use.".into() } else { self.way_to("smaller") };
            Some(format!("The job used under a quarter of its cores and memory. {way}"))
        } else {
            None
        }
    }

    fn way_to(&self, size: &str) -> String {
        match &self.sizing.names {
            Some(names) => format!("For a {size} machine, set SPOTRUNNER_SIZE to one of: {names}."),
            None => format!("A {size} machine type would suit it."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(usage: Usage, sizing: Sizing) -> String {
        let had = Allowance {
            cores: 4.0,
            memory_mib: 1000,
            are_cores_capped: false,
            is_memory_capped: true,
            is_shared: false,
        };
        let summary = Summary {
            usage: &usage,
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
        let sized = || Sizing { names: Some("default, small".into()), ..Sizing::default() };
        let advice = |usage| lines(usage, sized()).lines().nth(1).unwrap_or_default().to_owned();
        assert!(
            advice(used(900, 200)).ends_with("For a smaller machine, set SPOTRUNNER_SIZE to one of: default, small.")
        );
        assert!(advice(used(3900, 200)).contains("starved of CPU"));
        assert!(advice(used(900, 950)).ends_with("`memory` raised."));
        assert_eq!(advice(used(900, 300)), "");
    }

    #[test]
    fn a_kill_is_named_even_for_a_job_that_was_not_measured() {
        let killed = |limit| lines(Usage { out_of_memory: Some(limit), ..Usage::default() }, Sizing::default());
        assert!(killed(MemoryLimit::Container).contains("This runner gives a job 1000 MiB."));
        assert!(killed(MemoryLimit::Machine).ends_with("would suit it.\nCPU and memory: unmeasured, since it hid."));
    }
}
