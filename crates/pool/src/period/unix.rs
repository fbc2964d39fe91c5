//! The five-field periods of `[[runners.autoscaler.policy]]`, each of which holds for whole minutes.

use super::{DAY, Field, HOUR, MINUTE, MONTH, Period, PeriodError, WEEKDAY, digits};

/// Sunday is at both ends, so that `sun-thu` and `sat-sun` both run forwards.
const WEEK: Field = Field { name: "day of the week", last: 7, ..WEEKDAY };

impl Period {
    pub fn from_five_fields(text: &str) -> Result<Self, PeriodError> {
        let lower_case = text.to_lowercase();
        let written: Vec<_> = lower_case.split_whitespace().collect();
        if written.len() != 5 {
            return Err(PeriodError::NotFiveFields(written.len()));
        }
        let (mut lists, mut surprises) = (Vec::new(), Vec::new());
        for (field, written) in [MINUTE, HOUR, DAY, MONTH, WEEK].iter().zip(&written) {
            let entries = written.split(',').map(|entry| field.in_numbers(entry).ok_or_else(|| field.bad_entry(entry)));
            lists.push(entries.collect::<Result<Vec<_>, _>>()?.join(","));
        }
        if written[2] != "*" && written[4] != "*" {
            surprises.push("with both a day of month and a weekday, it holds when either matches".into());
        }
        let period: Self = format!("* {} *", lists.join(" ")).parse()?;
        surprises.extend(period.surprises);
        Ok(Self { text: text.into(), surprises, ..period })
    }

    /// The same times as a policy would have them, if it can.
    pub fn in_five_fields(&self) -> Option<String> {
        let fields: Vec<_> = self.text.split_whitespace().collect();
        let text = match fields[..] {
            ["*", ref middle @ .., "*"] if middle.len() == 5 => middle.join(" "),
            _ => self.text.clone(),
        };
        Self::from_five_fields(&text).is_ok_and(|period| period.cron == self.cron).then_some(text)
    }
}

impl Field {
    /// Without names and leading zeros, which the seven-field dialect reads in its own way.
    fn in_numbers(&self, entry: &str) -> Option<String> {
        if entry == "*" {
            return Some(entry.into());
        }
        let (range, step) = match entry.split_once('/') {
            Some((range, step)) => (range, Some(digits(step).filter(|step| *step > 0)?)),
            None => (entry, None),
        };
        let value = |text: &str| match digits(text) {
            Some(number) => (self.first..=self.last).contains(&number).then_some(number),
            None => self.value(text),
        };
        let (from, to) = match range.split_once('-') {
            Some((from, to)) => (value(from)?, value(to)?),
            None if range == "*" => (self.first, self.last),
            None => (value(range)?, if step.is_some() { self.last } else { value(range)? }),
        };
        let (from, to) = match (from, to) {
            (7, 0..7) if *self == WEEK => (0, to),
            (1.., 0) if *self == WEEK => (from, 7),
            range => range,
        };
        if from > to {
            return Some(format!("{from}-{to}"));
        }
        Some(Vec::from_iter((from..=to).step_by(step.unwrap_or(1) as usize).map(|value| value.to_string())).join(","))
    }
}

#[cfg(test)]
mod tests {
    use chrono::NaiveDate;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Of August 2026, which starts on a Saturday.
    fn holds(text: &str, day: u32, [hour, minute, second]: [u32; 3]) -> bool {
        let moment = NaiveDate::from_ymd_opt(2026, 8, day).unwrap().and_hms_opt(hour, minute, second).unwrap();
        Period::from_five_fields(text).unwrap().contains(moment)
    }

    #[test]
    fn a_period_holds_for_whole_minutes() {
        let times = [[7, 59, 59], [8, 0, 0], [8, 0, 30], [15, 59, 59], [16, 0, 0]];
        assert_eq!(times.map(|time| holds("* 8-15 * * mon-fri", 3, time)), [false, true, true, true, false]);
        let times = [[13, 30, 59], [13, 31, 0], [14, 0, 0], [16, 0, 1]];
        assert_eq!(times.map(|time| holds("0-30 13,16 * * SUN", 2, time)), [true, false, false, true]);
        assert_eq!([0, 1, 12, 14].map(|hour| holds("* 0-12/2 * * *", 1, [hour, 5, 5])), [true, false, true, false]);
    }

    #[test]
    fn sunday_begins_a_range_or_ends_one() {
        let cases: [(&str, &[u32]); 9] = [
            ("* * * * sat-sun", &[1, 2]),
            ("* * * * 6-7", &[1, 2]),
            ("* * * * sun-tue", &[2, 3, 4]),
            ("* * * * 7-1", &[2, 3]),
            ("* * * * mon-sun", &[1, 2, 3, 4, 5, 6, 7]),
            ("* * * * 0-7", &[1, 2, 3, 4, 5, 6, 7]),
            ("* * * * 0", &[2]),
            ("* * * 08 01", &[3]),
            ("* * 5 aug 1", &[3, 5]),
        ];
        for (text, days) in cases {
            assert_eq!(Vec::from_iter((1..=7).filter(|&day| holds(text, day, [12, 0, 0]))), days, "{text}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        let error = |text| Period::from_five_fields(text).unwrap_err().to_string();
        assert!(error("* * 9-17 * * mon-fri *").contains("has 7 fields, but needs five"));
        assert!(error("* 24 * * *").contains("`24` is not valid as the hour"));
        assert!(error("* * L * *").contains("`l`") && error("*/0 * * * *").contains("`*/0`"));
        let surprises = |text| Period::from_five_fields(text).unwrap().surprises().join("; ");
        assert_eq!(surprises("0 8 * * mon-fri"), "");
        assert!(surprises("* 22-6 * * *").contains("runs backwards") && surprises("* * 1 * 1").contains("either"));
    }

    #[test]
    fn seven_fields_become_five_only_if_they_then_mean_the_same() {
        let five = |text: &str| text.parse::<Period>().unwrap().in_five_fields();
        assert_eq!(five("* * 0-3,9-17 * * mon-fri *").as_deref(), Some("* 0-3,9-17 * * mon-fri"));
        assert_eq!(
            ["0 * 9 * * * *", "* * 9 * * * 2030", "* * * * * 0-7 *", "0 9 * * *"].map(five),
            [const { None }; 4]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_a_named_mistake_is_refused(text in r"((\*|[0-9]{1,2}|sun|é)([-/,]([0-9]|sun))? ){5}") {
            let is_named = matches!(Period::from_five_fields(&text), Ok(_) | Err(PeriodError::BadEntry { .. }));
            prop_assert!(is_named);
        }
    }
}
