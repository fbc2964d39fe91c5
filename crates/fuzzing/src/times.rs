//! Durations and periods. The first line is tried as each, and the rest chooses the moments to ask a period about.

use std::sync::LazyLock;

use chrono::{DateTime, Datelike};
use regex::Regex;
use spotrunner_job::parse_duration;
use spotrunner_pool::{Period, PeriodError};

const TERM: &str = r"([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h)";

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let line = text.lines().next().unwrap_or_default();
    check_duration(line);
    check_period(line, crc32fast::hash(input).into());
}

fn check_duration(text: &str) {
    static WHOLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(&format!("^[-+]?(0|({TERM})+)$")).unwrap());
    static EACH: LazyLock<Regex> = LazyLock::new(|| Regex::new(TERM).unwrap());
    let parsed = parse_duration(text);
    if !WHOLE.is_match(text) {
        return assert_eq!(parsed, None);
    }
    let unit = |name: &str| match name {
        "h" => 3600e9,
        "m" => 60e9,
        "s" => 1e9,
        "ms" => 1e6,
        "ns" => 1.0,
        _ => 1e3,
    };
    let expected: f64 = EACH.captures_iter(text).map(|term| term[1].parse::<f64>().unwrap() * unit(&term[2])).sum();
    // Each term loses its fraction of a nanosecond.
    let slack = text.len() as f64 + expected * 1e-12;
    match parsed {
        Some(span) => {
            assert!((span.as_nanos() as f64 - expected).abs() <= slack, "{span:?}");
            assert!(span.is_zero() || !text.starts_with('-'));
        }
        None => assert!(text.starts_with('-') || expected > 9.2e18, "{text} was refused"),
    }
}

fn check_period(text: &str, seed: u64) {
    let period = match text.parse::<Period>() {
        Ok(period) => period,
        Err(error) => return assert!(!matches!(error, PeriodError::Refused(_)), "croner refused it: {error}"),
    };
    let (mut random, grain) = (fastrand::Rng::with_seed(seed), i64::from(period.grain_seconds()));
    let at = |seconds| DateTime::from_timestamp(seconds, 0).unwrap().naive_utc();
    for _ in 0..20 {
        let second = random.i64(0..5_000_000_000);
        let is_inside = period.contains(at(second));
        assert_eq!(is_inside, period.contains(at(second - second % grain)), "it changes within its grain");
        assert!(!is_inside || at(second).year() <= period.last_year(), "it matches after its last year");
    }
}
