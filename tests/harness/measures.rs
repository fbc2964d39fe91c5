//! Scripts whose use is known, and the figures that a job's summary gives.

use super::FakeJob;

/// Holds this many MiB until the script ends.
pub fn holding(mebibytes: u32) -> String {
    format!(
        "mkfifo held; dd if=/dev/zero bs={mebibytes}M count=1 >held 2>/dev/null & exec 3<held; head -c 1 <&3 >/dev/null"
    )
}

/// Uses that much CPU, however busy the machine is, and says how long that took.
pub fn known_use(cpu_seconds: u32, mebibytes: u32) -> FakeJob {
    let spin = format!("(ulimit -t {cpu_seconds}; while :; do :; done) || true");
    let told = "read ended _ </proc/uptime; echo \"ran from $began to $ended\"; kill $!; rm held";
    FakeJob::new(["read began _ </proc/uptime", &holding(mebibytes), &spin, told])
}

/// The number that follows the last of these words.
#[track_caller]
pub fn figure(log: &str, words: &str) -> f64 {
    let (_, rest) = log.rsplit_once(words).unwrap_or_else(|| panic!("{words:?} is not in:\n{log}"));
    rest.split(|letter: char| !letter.is_ascii_digit() && letter != '.').next().unwrap().parse().unwrap()
}

/// Of a log of [`known_use`].
#[track_caller]
pub fn is_within_a_tenth(log: &str, cpu_seconds: u32, mebibytes: u32) {
    let (_, times) = log.rsplit_once("ran from ").unwrap();
    let took = figure(times.lines().next().unwrap(), " to ") - figure(log, "ran from ");
    let (cores, memory) = (figure(log, "CPU: mean "), figure(log, "Memory: peak "));
    let known_cores = f64::from(cpu_seconds) / took;
    println!("{cores} cores for {known_cores:.2}, and {memory} MiB for {mebibytes}");
    assert!((cores / known_cores - 1.0).abs() < 0.1, "{cores} cores, not {known_cores}:\n{log}");
    assert!((memory / f64::from(mebibytes) - 1.0).abs() < 0.1, "{memory} MiB, not {mebibytes}:\n{log}");
}
