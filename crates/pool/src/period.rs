//! One entry of `Periods`, in gitlab-runner's cron dialect.
//!
//! croner does the matching. The dialects differ in their field counts, names and ranges, so each
//! field is first spelled out as a plain list of numbers, on which they agree.

mod unix;

use std::{collections::BTreeSet, str::FromStr};

use chrono::{NaiveDate, NaiveDateTime};
use croner::Cron;

#[derive(Clone, Debug)]
pub struct Period {
    text: String,
    /// `None` never matches.
    cron: Option<Cron>,
    last_year: i32,
    grain_seconds: u32,
    surprises: Vec<String>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PeriodError {
    #[error("it has {}, but needs seven: second, minute, hour, day of month, month, weekday, year", fields(*.0))]
    TooFewFields(usize),
    #[error("it has {}, but needs five: minute, hour, day of month, month, weekday", fields(*.0))]
    NotFiveFields(usize),
    #[error("`{entry}` is not valid as the {field}, which runs from {first} to {last}")]
    BadEntry { entry: String, field: &'static str, first: u32, last: u32 },
    #[error("{0}")]
    Refused(String),
}

fn fields(count: usize) -> String {
    if count == 1 { "1 field".into() } else { format!("{count} fields") }
}

#[derive(PartialEq)]
struct Field {
    name: &'static str,
    first: u32,
    last: u32,
    /// For the values from `first` up, separated by spaces.
    names: &'static str,
}

const SECOND: Field = Field { name: "second", first: 0, last: 59, names: "" };
const MINUTE: Field = Field { name: "minute", ..SECOND };
const HOUR: Field = Field { name: "hour", last: 23, ..SECOND };
const DAY: Field = Field { name: "day of month", first: 1, last: 31, names: "" };
const MONTH: Field = Field {
    name: "month",
    first: 1,
    last: 12,
    names: "january february march april may june july august september october november december",
};
const WEEKDAY: Field =
    Field { name: "weekday", first: 0, last: 6, names: "sunday monday tuesday wednesday thursday friday saturday" };
const YEAR: Field = Field { name: "year", first: 1970, last: 2099, names: "" };

impl Period {
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Ways in which the period is unlikely to mean what its author meant.
    pub fn surprises(&self) -> &[String] {
        &self.surprises
    }

    /// It begins and ends only on multiples of this, so a timetable need not ask about the time between.
    pub fn grain_seconds(&self) -> u32 {
        self.grain_seconds
    }

    pub fn last_year(&self) -> i32 {
        self.last_year
    }

    pub fn contains(&self, wall_clock: NaiveDateTime) -> bool {
        self.cron.as_ref().is_some_and(|cron| cron.is_time_matching(&wall_clock).unwrap_or(false))
    }
}

impl FromStr for Period {
    type Err = PeriodError;

    fn from_str(text: &str) -> Result<Self, PeriodError> {
        let lower_case = text.to_lowercase();
        let mut surprises = Vec::new();
        let written = seven_fields(&lower_case, &mut surprises)?;
        let mut lists = Vec::new();
        for (field, written) in [SECOND, MINUTE, HOUR, DAY, MONTH, WEEKDAY, YEAR].iter().zip(written) {
            lists.push(field.spell_out(written, &mut surprises)?);
        }
        // With both day fields restricted either may match, so an empty one leaves it to the other.
        for (this, other) in [(3, 5), (5, 3)] {
            if lists[this].is_empty() && !["", "*"].contains(&lists[other].as_str()) {
                lists[this] = "*".into();
            }
        }
        let cron = if lists.iter().any(String::is_empty) || (lists[5] == "*" && no_month_has(&lists[3], &lists[4])) {
            surprises.push("it can never match".into());
            None
        } else {
            if lists[0].parse::<u32>().is_ok() {
                surprises.push("it matches for one second a minute; write seven fields, the first being `*`".into());
            }
            Some(lists.join(" ").parse::<Cron>().map_err(|error| PeriodError::Refused(error.to_string()))?)
        };
        let last_year = lists[6].split(',').filter_map(|year| year.parse().ok()).max().unwrap_or(i32::MAX);
        let grain_seconds = match (lists[0].as_str(), lists[1].as_str()) {
            // Time zones differ by quarters of an hour.
            ("*", "*") => 15 * 60,
            ("*", _) => 60,
            _ => 1,
        };
        Ok(Self { text: text.into(), cron, last_year, grain_seconds, surprises })
    }
}

/// As with the 30th of February.
fn no_month_has(days: &str, months: &str) -> bool {
    const LEAP_YEAR: i32 = 2028;
    let is_no_date = |day, month| match (digits(day), digits(month)) {
        (Some(day), Some(month)) => NaiveDate::from_ymd_opt(LEAP_YEAR, month, day).is_none(),
        _ => false,
    };
    days.split(',').all(|day| months.split(',').all(|month| is_no_date(day, month)))
}

fn seven_fields<'a>(text: &'a str, surprises: &mut Vec<String>) -> Result<Vec<&'a str>, PeriodError> {
    let text = match text.trim() {
        "@yearly" | "@annually" => "0 0 0 1 1 * *",
        "@monthly" => "0 0 0 1 * * *",
        "@weekly" => "0 0 0 * * 0 *",
        "@daily" => "0 0 0 * * * *",
        "@hourly" => "0 0 * * * * *",
        other => other,
    };
    let mut fields: Vec<_> = text.split_whitespace().collect();
    match fields.len() {
        count @ 0..5 => return Err(PeriodError::TooFewFields(count)),
        5 | 6 => fields.insert(0, "0"),
        7 => {}
        _ => surprises.push("the fields after the seventh are ignored".into()),
    }
    fields.resize(7, "*");
    Ok(fields)
}

impl Field {
    /// `*`, or a comma list of numbers and day rules, which may be empty.
    fn spell_out(&self, written: &str, surprises: &mut Vec<String>) -> Result<String, PeriodError> {
        let mut list = BTreeSet::new();
        for entry in written.split(',').filter(|entry| !entry.is_empty()) {
            if entry == "*" || entry == "?" {
                list.insert("*".into());
            } else if let Some(rule) = self.day_rule(entry) {
                list.insert(rule);
            } else {
                let (from, to, step) = self.span(entry).ok_or_else(|| self.bad_entry(entry))?;
                if from > to {
                    surprises.push(format!("the {} range `{entry}` runs backwards, so it is empty", self.name));
                } else if *self == WEEKDAY && entry == "0-7" {
                    surprises.push("`0-7` is Sunday only, since 7 means 0; write `*`".into());
                }
                if entry.split('-').any(|value| self.has_leading_zero(value)) {
                    surprises.push(format!("a {} with a leading zero, as in `{entry}`, is read as 0", self.name));
                }
                let values = (from..=to).step_by(step).filter(|&value| value >= self.first);
                list.extend(values.map(|value| value.to_string()));
            }
        }
        Ok(if list.contains("*") { "*".into() } else { Vec::from_iter(list).join(",") })
    }

    fn bad_entry(&self, entry: &str) -> PeriodError {
        PeriodError::BadEntry { entry: entry.into(), field: self.name, first: self.first, last: self.last }
    }

    fn span(&self, entry: &str) -> Option<(u32, u32, usize)> {
        let (range, step) = match entry.split_once('/') {
            Some((range, step)) => (range, Some(digits(step).filter(|step| (1..=self.last).contains(step))?)),
            None => (entry, None),
        };
        let (from, to) = match (range.split_once('-'), step) {
            (Some((from, to)), _) => (self.value(from)?, self.value(to)?),
            (None, Some(_)) if range == "*" => (self.first, self.last),
            (None, Some(_)) => (self.value(range)?, self.last),
            (None, None) => (self.value(range)?, self.value(range)?),
        };
        Some((from, to, step.unwrap_or(1) as usize))
    }

    fn value(&self, text: &str) -> Option<u32> {
        if let Some(index) = self.names.split_whitespace().position(|name| text == name || text == &name[..3]) {
            return Some(self.first + index as u32);
        }
        let number = digits(text)?;
        if *self == WEEKDAY && number == 7 {
            return Some(0);
        }
        (self.first..=self.last).contains(&number).then(|| if self.has_leading_zero(text) { 0 } else { number })
    }

    fn has_leading_zero(&self, value: &str) -> bool {
        !self.names.is_empty() && value.len() == 2 && value.starts_with('0') && digits(value).is_some()
    }

    /// The last or nearest working day, and the last or nth weekday, as croner spells them.
    fn day_rule(&self, entry: &str) -> Option<String> {
        match (self, entry) {
            (&DAY, "l" | "lw") => Some(entry.to_uppercase()),
            (&DAY, _) => Some(format!("{}W", self.value(entry.strip_suffix('w')?)?)),
            (&WEEKDAY, _) => match entry.split_once('#') {
                Some((day, nth @ ("1" | "2" | "3" | "4" | "5"))) => Some(format!("{}#{nth}", self.value(day)?)),
                _ => Some(format!("{}#L", self.value(entry.strip_suffix('l')?)?)),
            },
            _ => None,
        }
    }
}

fn digits(text: &str) -> Option<u32> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// The days of August 2026, which starts on a Saturday, whose noon is in the period.
    fn days(text: &str) -> Vec<u32> {
        let period: Period = text.parse().unwrap();
        let noon = |day| NaiveDate::from_ymd_opt(2026, 8, day).unwrap().and_hms_opt(12, 0, 0).unwrap();
        (1..=31).filter(|&day| period.contains(noon(day))).collect()
    }

    #[test]
    fn days_mean_what_they_mean_to_gitlab_runner() {
        let sundays = [2, 9, 16, 23, 30];
        let cases: [(&str, &[u32]); 22] = [
            ("* * * * * 0 *", &sundays),
            ("* * * * * 7 *", &sundays),
            ("* * * * * 0-7 *", &sundays),
            ("* * * * * 01 *", &sundays),
            ("? ? ? ? AUGUST Sunday ?", &sundays),
            ("0 12 * * sun", &sundays),
            ("0 12 * * sun 2026", &sundays),
            ("0 12 * * sun 2027", &[]),
            ("* * * * * sun * extra", &sundays),
            ("* * * * * 1 *", &[3, 10, 17, 24, 31]),
            ("* * * * * thu-5 *", &[6, 7, 13, 14, 20, 21, 27, 28]),
            ("* * * * * wed/3 *", &[1, 5, 8, 12, 15, 19, 22, 26, 29]),
            ("* * * */20 * sun *", &[1, 2, 9, 16, 21, 23, 30]),
            ("* * * 5 * sat-sun *", &[5]),
            ("* * * * * sat-sun *", &[]),
            ("* * 22-6 * * * *", &[]),
            ("* * * * 08 * *", &[]),
            ("* * * L * * *", &[31]),
            ("* * * LW * * *", &[31]),
            ("* * * 15W * * *", &[14]),
            ("* * * * * 5L *", &[28]),
            ("* * * * * mon#2 *", &[10]),
        ];
        for (text, expected) in cases {
            assert_eq!(days(text), expected, "{text}");
        }
    }

    #[test]
    fn likely_mistakes_are_pointed_out() {
        let surprises = |text: &str| text.parse::<Period>().unwrap().surprises().join("; ");
        assert_eq!(surprises("* * 9-17 * * mon-fri *"), "");
        assert!(surprises("* 9-17 * * mon-fri").contains("one second a minute"));
        assert!(surprises("* * * * * mon-sun *").contains("can never match"));
        assert!(surprises("* * * 30,31 feb * *").contains("can never match"));
        assert_eq!(surprises("* * * 29-31 feb * *") + &surprises("* * * 31 feb mon *"), "");
        assert!(surprises("* * 12,22-6 * * * *").contains("`22-6` runs backwards"));
    }

    #[test]
    fn bad_entries_are_named() {
        assert_eq!("* * *".parse::<Period>().unwrap_err(), PeriodError::TooFewFields(3));
        for (text, entry) in [("* * 24 * * * *", "`24`"), ("* */0 * * * * *", "`*/0`"), ("* * * * * mo *", "`mo`")] {
            assert!(text.parse::<Period>().unwrap_err().to_string().contains(entry), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn no_text_makes_the_parser_panic(text in r"(\PC{0,6} ){0,9}") {
            if let Err(error) = text.parse::<Period>() {
                prop_assert!(!error.to_string().is_empty());
            }
        }

        #[test]
        fn croner_takes_whatever_the_translation_lets_through(
            text in r"((\*|\?|[0-9]|mon|lw?|é)([-/#,][0-9]|[lw])? ){4,8}",
        ) {
            prop_assert!(!matches!(text.parse::<Period>(), Err(PeriodError::Refused(_))));
        }
    }
}
