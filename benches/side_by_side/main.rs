//! Puts spotrunner and gitlab-runner through the same jobs, one after the other, and prints the ratios.

mod cache;
mod disk;
mod footprint;
#[path = "../gauges/mod.rs"]
mod gauges;
#[path = "../../tests/harness/mod.rs"]
mod harness;
mod image;
mod latency;
#[path = "../samples/mod.rs"]
mod samples;
mod session;

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Context;
use clap::{Parser, ValueEnum, value_parser};

/// Needs root, and Docker for `overhead_docker` and `measuring`.
#[derive(Parser)]
struct Flags {
    /// gitlab-runner; without it, spotrunner is measured alone
    peer: Option<PathBuf>,
    /// The peer's static gitlab-runner-helper, without which it is left out of those two
    helper: Option<PathBuf>,
    /// The manager, with spotrunner-agent beside it
    #[arg(long, default_value = harness::PROGRAM, value_name = "PATH")]
    binary: PathBuf,
    /// Take only these measurements
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    only: Vec<Measurement>,
    /// How many jobs `load` runs
    #[arg(long, default_value_t = 300, value_parser = value_parser!(u32).range(1..=2000))]
    jobs: u32,
    /// Measure. `cargo bench` passes this, and `cargo test --all-targets` does not
    #[arg(long)]
    bench: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Measurement {
    OverheadDocker,
    OverheadShell,
    PickUp,
    Cache,
    Idle,
    Load,
    Measuring,
}

/// Its name with its unit, and its value. Less is better.
type Figure = (&'static str, f64);

fn main() -> anyhow::Result<()> {
    if !std::env::args().any(|argument| argument == "--bench" || argument == "--help") {
        println!("side_by_side: skipped without --bench");
        return Ok(());
    }
    let flags = Flags::parse();
    let find = |path: &Path| path.canonicalize().with_context(|| format!("cannot find {}", path.display()));
    let (ours, peer) = (find(&flags.binary)?, flags.peer.as_deref().map(find).transpose()?);
    let helper = flags.helper.as_deref().map(find).transpose()?;
    gauges::catch_interruptions()?;
    let began = Instant::now();
    println!("{:<44} {:>10} {:>10} {:>7}", "", "spotrunner", "peer", "ratio");
    for measurement in Measurement::value_variants() {
        if !flags.only.is_empty() && !flags.only.contains(measurement) {
            continue;
        }
        let take = |program: &Path| {
            let figures = match measurement {
                Measurement::OverheadDocker => latency::overhead_in_docker(program, helper.as_deref()),
                Measurement::OverheadShell => latency::overhead_in_shell(program),
                Measurement::PickUp => latency::pick_up(program),
                Measurement::Cache => cache::save_and_restore(program),
                Measurement::Idle => footprint::idle(program),
                Measurement::Load => footprint::load(program, flags.jobs),
                Measurement::Measuring => footprint::measuring(program, helper.as_deref()),
            };
            figures.with_context(|| format!("cannot measure {}", program.display()))
        };
        let is_in_docker = matches!(measurement, Measurement::OverheadDocker | Measurement::Measuring);
        let peer = peer.as_deref().filter(|_| helper.is_some() || !is_in_docker);
        print(&take(&ours)?, &peer.map(take).transpose()?.unwrap_or_default());
    }
    println!("\nThis took {} s.", began.elapsed().as_secs());
    Ok(())
}

fn print(ours: &[Figure], peers: &[Figure]) {
    for (index, (name, our)) in ours.iter().enumerate() {
        let beside = peers.get(index).map(|(_, their)| format!(" {their:>10.3} {:>7.3}", our / their));
        println!("{name:<44} {our:>10.3}{}", beside.unwrap_or_default());
    }
}
