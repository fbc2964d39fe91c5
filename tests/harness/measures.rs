//! Scripts whose use is known, and the figures that a job's summary gives.

use super::FakeJob;

/// Holds this many MiB until the script ends.
pub fn holding(mebibytes: u32) -> String {
    format!(
        "mkfifo held; dd if=/dev/zero bs={mebibytes}M count=1 >held 2>/dev/null & exec 3<held; head -c 1 <&3 >/dev/null"
    )
}

/// Uses about that much CPU, and says how much and in what time. The limit goes by sampled ticks, and so is no measure.
pub fn known_use(cpu_seconds: u32, mebibytes: u32) -> FakeJob {
    let spin = format!("(ulimit -t {cpu_seconds}; while :; do :; done) || true");
    let end = "kill $!; wait; rm held; read ended _ </proc/uptime; read -r stat </proc/self/stat; set -- $stat";
    let told = "echo \"ran from $began to $ended, and used $((${14} + ${15} + ${16} + ${17})) hundredths\"";
    FakeJob::new(["read began _ </proc/uptime", &holding(mebibytes), &spin, end, told])
}

/// The number that follows the last of these words.
#[track_caller]
pub fn figure(log: &str, words: &str) -> f64 {
    let (_, rest) = log.rsplit_once(words).unwrap_or_else(|| panic!("{words:?} is not in:\n{log}"));
    rest.split(|letter: char| !letter.is_ascii_digit() && letter != '.').next().unwrap().parse().unwrap()
}

/// Of a log of [`known_use`].
#[track_caller]
pub fn is_within_a_tenth(log: &str, mebibytes: u32) {
    let (_, times) = log.rsplit_once("ran from ").unwrap();
    let took = figure(times.lines().next().unwrap(), " to ") - figure(log, "ran from ");
    let (cores, memory) = (figure(log, "CPU: mean "), figure(log, "Memory: peak "));
    let known_cores = figure(times, ", and used ") / 100.0 / took;
    println!("{cores} cores for {known_cores:.2}, and {memory} MiB for {mebibytes}");
    assert!((cores / known_cores - 1.0).abs() < 0.1, "{cores} cores, not {known_cores}:\n{log}");
    assert!((memory / f64::from(mebibytes) - 1.0).abs() < 0.1, "{memory} MiB, not {mebibytes}:\n{log}");
}
