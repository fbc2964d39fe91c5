//! `spotrunner doctor`, as an operator runs it.

mod boot;
mod bug_report;
mod checks;
mod group;
mod quota;
mod trial;

use std::process::Command;

use serde_json::{Value, json};

use crate::{harness::World, scene::assert_has};

struct Diagnosis {
    code: i32,
    checks: Vec<Value>,
}

/// A project in which everything works.
fn healthy() -> World {
    let world = World::new();
    world.set_quotas(&[]);
    world
}

impl World {
    /// Each a metric with its limit and usage. The rest are ample, and there is none for preemptible CPUs.
    pub fn set_quotas(&self, special: &[(&str, u32, u32)]) {
        let ample =
            ["CPUS", "N2_CPUS", "INSTANCES", "DISKS_TOTAL_GB", "SSD_TOTAL_GB", "HDB_TOTAL_GB", "IN_USE_ADDRESSES"];
        let usual = ample.map(|metric| (metric, 5000, 0)).into_iter().chain([("PREEMPTIBLE_CPUS", 0, 0)]);
        let usual = usual.filter(|(metric, ..)| special.iter().all(|(other, ..)| other != metric));
        let quota =
            |(metric, limit, usage)| json!({ "metric": metric, "limit": f64::from(limit), "usage": f64::from(usage) });
        let quotas = usual.chain(special.iter().copied()).map(quota).collect();
        self.google.compute.change(|conditions| conditions.quotas = quotas);
    }

    #[track_caller]
    fn diagnose(&self, config: &str) -> Diagnosis {
        self.write_config(config);
        Diagnosis::of(self, &mut self.spotrunner(&["doctor"]))
    }
}

impl Diagnosis {
    #[track_caller]
    fn of(world: &World, doctor: &mut Command) -> Self {
        let ran = world.complete(doctor.arg("--json"));
        Self::read(ran.code, &ran.stdout)
    }

    #[track_caller]
    fn read(code: i32, printed: &str) -> Self {
        let report: Value = serde_json::from_str(printed).unwrap_or_else(|_| panic!("not JSON: {printed}"));
        let result = [(0, "passed"), (1, "failed"), (3, "incomplete")].into_iter().find(|(known, _)| *known == code);
        assert_eq!(report["result"].as_str(), result.map(|(_, result)| result));
        Self { code, checks: report["checks"].as_array().unwrap().clone() }
    }

    /// All that the checks of this name and status say.
    fn says(&self, status: &str, check: &str) -> String {
        let found = self.checks.iter().filter(|it| it["status"] == status && it["check"] == check);
        let texts =
            found.flat_map(|it| [&it["detail"], &it["fix"]].into_iter().chain(it["commands"].as_array().unwrap()));
        texts.filter_map(Value::as_str).map(|text| format!("{text}\n")).collect()
    }

    #[track_caller]
    fn has(&self, status: &str, check: &str, parts: &[&str]) -> &Self {
        let said = self.says(status, check);
        assert!(!said.is_empty(), "no {check} is {status}: {:#}", json!(self.checks));
        assert_has(&said, parts);
        self
    }

    #[track_caller]
    fn exits(&self, code: i32) -> &Self {
        assert_eq!(self.code, code, "{:#}", json!(self.checks));
        self
    }
}
