//! The sizes that a pool without any should have.

use crate::{Machine, Run, Sizes, choose};

/// Each size has idle builders of its own, so a few serve better than many.
const MOST_PROPOSED: usize = 3;
/// A size must save this share of all the jobs' cost.
const WORTH_A_SIZE: f64 = 0.02;
const VCPUS: [u32; 5] = [2, 4, 8, 16, 32];
const KINDS: [&str; 3] = ["highcpu", "standard", "highmem"];

/// The machine types that save most, the cheapest first. They are of `default`'s series, whose cores are as fast.
/// `jobs` are each one's cost and runs, and `least` is what the config promises a container.
pub fn propose(default_types: &[String], slots: u32, least: Machine, jobs: &[(f64, &[Run])]) -> Vec<String> {
    let series = default_types.first().and_then(|name| name.split('-').next()).unwrap_or_default();
    let series = if series == "custom" { "n1" } else { series };
    let names = VCPUS.iter().flat_map(|vcpus| KINDS.map(|kind| format!("{series}-{kind}-{vcpus}")));
    let is_usable = |name: &String| is_offered(name) && Machine::of(name).is_some_and(|machine| machine.covers(least));
    // For each type, what each job would cost if that were the only size.
    let costs_with = |name: String| {
        let sizes = Sizes::new(default_types.into(), [(name.clone(), vec![name.clone()])], |_| None);
        let price = |size: usize| sizes.all()[size].price.unwrap_or(1.0);
        let cost = |(cost, runs): &(f64, &[Run])| cost * price(choose(&sizes, slots, runs, false).size) / price(0);
        (name, Vec::from_iter(jobs.iter().map(cost)))
    };
    let candidates: Vec<_> = names.filter(is_usable).map(costs_with).collect();
    let mut costs: Vec<_> = jobs.iter().map(|(cost, _)| *cost).collect();
    let (worthwhile, mut chosen) = (costs.iter().sum::<f64>() * WORTH_A_SIZE, Vec::new());
    for _ in 0..MOST_PROPOSED {
        let saving = |with: &[f64]| costs.iter().zip(with).map(|(now, with)| (now - with).max(0.0)).sum::<f64>();
        let best = candidates.iter().max_by(|(_, one), (_, other)| saving(one).total_cmp(&saving(other)));
        let Some((name, with)) = best.filter(|(_, with)| saving(with) > worthwhile) else { break };
        costs.iter_mut().zip(with).for_each(|(now, with)| *now = now.min(*with));
        chosen.push(name.clone());
    }
    let weight = |name: &String| Machine::of(name).map_or(0.0, Machine::weight);
    chosen.sort_by(|one, other| weight(one).total_cmp(&weight(other)));
    chosen
}

/// Some series leave out counts that the others have. GPUs are not measured, so their series get no proposal.
fn is_offered(name: &str) -> bool {
    match name.split('-').collect::<Vec<_>>()[..] {
        ["c2" | "c3" | "c3d", _, vcpus] => vcpus == "4" || vcpus == "8" || vcpus == "16" && !name.starts_with("c3-"),
        ["e2", "highmem", "32"] | ["g2" | "h3", ..] => false,
        _ => true,
    }
}
