//! A pool's sizes, and the most vCPUs that it can use.

use serde_json::{Value, json};
use spotrunner_config::Settings;
use spotrunner_pool::Policy;
use spotrunner_sizing::{AUTO, Machine, Size};

/// If every builder is of the largest type. `None` if a type is not known, as a template's is not.
pub fn most_vcpus(policy: &Policy, settings: &Settings) -> Option<u64> {
    let each: Option<Vec<_>> = policy.placements.iter().map(|it| Some(Machine::of(&it.machine_type)?.vcpus)).collect();
    Some(u64::from(each?.into_iter().max()?) * u64::from(policy.most_vms(settings.concurrent)))
}

pub fn most_vcpus_in_all(settings: &Settings) -> Option<u64> {
    settings.runners.iter().flat_map(|runner| &runner.pool).map(|pool| most_vcpus(&pool.policy, settings)).sum()
}

pub fn add_to(entry: &mut Value, policy: &Policy, settings: &Settings) {
    entry["most_vcpus"] = json!(most_vcpus(policy, settings));
    entry["size"] = json!(policy.sizes.usual_name());
    entry["sizes"] = policy.sizes.all().iter().map(|size| (size.name.clone(), json!(size.machine_types))).collect();
}

pub fn lines(policy: &Policy) -> String {
    if !policy.sizes.has_choice() {
        return String::new();
    }
    let line = |Size { name, machine_types, machine, .. }: &Size| {
        let has = machine.map(|it| format!(" ({} vCPUs, {} MiB)", it.vcpus, it.memory_mib)).unwrap_or_default();
        format!("{name}: {}{has}\n", machine_types.join(", else "))
    };
    let usual = match policy.sizes.usual_name() {
        AUTO => "the cheapest that its past runs say will do",
        name => name,
    };
    format!("{}a job without SPOTRUNNER_SIZE gets {usual}", policy.sizes.all().iter().map(line).collect::<String>())
}
