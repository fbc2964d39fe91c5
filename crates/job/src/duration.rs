//! Durations in Go's syntax, such as `1h30m`, wherever they are written.
//!
//! The `go-parse-duration` crate panics on letters outside ASCII, and never returns from a long fraction.

use std::time::Duration;

/// `None` for any other text, and for a duration below zero or beyond Go's 292 years.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let mut rest = text.strip_prefix(['+', '-']).unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let (is_numeral, mut total) = (|letter: char| letter.is_ascii_digit() || letter == '.', 0_i64);
    loop {
        let (number, after) = rest.split_at(rest.find(|letter| !is_numeral(letter))?);
        let (unit, after) = after.split_at(after.find(is_numeral).unwrap_or(after.len()));
        (total, rest) = (total.checked_add(nanoseconds(number, unit)?)?, after);
        if rest.is_empty() {
            return (total == 0 || !text.starts_with('-')).then(|| Duration::from_nanos(total.unsigned_abs()));
        }
    }
}

fn nanoseconds(number: &str, unit: &str) -> Option<i64> {
    let unit: i64 = match unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1000,
        "ms" => 1_000_000,
        "s" => 1_000_000_000,
        "m" => 60_000_000_000,
        "h" => 3_600_000_000_000,
        _ => return None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() && fraction.is_empty() || fraction.contains('.') {
        return None;
    }
    let whole: i64 = if whole.is_empty() { 0 } else { whole.parse().ok()? };
    let fraction = fraction.bytes().rev().fold(0, |later, digit| (later + i64::from(digit - b'0') * unit) / 10);
    whole.checked_mul(unit)?.checked_add(fraction)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_spellings_are_read() {
        for (text, nanoseconds) in [
            ("0", 0),
            ("-0s", 0),
            ("500µs", 500_000),
            ("500μs", 500_000),
            ("+1m.5s", 60_500_000_000),
            ("10h20m3.456789012s", 37_203_456_789_012),
            ("0.99999999999999999999999s", 999_999_999),
            ("3600000000000ns", 3_600_000_000_000),
        ] {
            assert_eq!(parse_duration(text), Some(Duration::from_nanos(nanoseconds)), "{text}");
        }
    }

    #[test]
    fn other_text_is_no_duration() {
        let overflowing = "1281023h".repeat(3);
        for text in
            ["", "-", "90", "1s0", "-1s", "++1s", "1s-1s", "30分", "30\u{a0}m", "1H", ".s", "1.2.3s", &overflowing]
        {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }
}
