//! The ways in which people and spreadsheets write a moment or a span.

use std::ops::Range;

use chrono::{DateTime, NaiveDateTime};

use crate::{DAY, Millis, SECOND, trace::LONGEST_JOB};

/// No trace lasts for 30 years, so from here on a number is Unix time.
const FIRST_UNIX_SECONDS: f64 = 1e9;
/// The year 2286, as seconds. From a hundred times this on, a number is Unix time in milliseconds.
const LAST_UNIX_SECONDS: f64 = 1e10;
/// A spreadsheet keeps six digits of a number that it writes with an exponent.
const FIRST_ROUNDED: f64 = 1e6;
/// The years 1970 to 2243. A replay adds to them, which must stay within the calendar.
pub(super) const PLAUSIBLE_MOMENTS: Range<Millis> = 0..100_000 * DAY;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Moment {
    SinceOrigin(Millis),
    Dated(Millis),
    /// Read as UTC.
    WithoutZone(Millis),
}

/// Whether a comma in a number is its decimal point, as it is where spreadsheets separate cells with semicolons.
#[derive(Clone, Copy, Default)]
pub(super) struct Notation {
    pub has_decimal_comma: bool,
}

impl Notation {
    pub fn moment(self, text: &str) -> Result<Moment, &'static str> {
        let Some(number) = self.number(text)? else { return timestamp(text) };
        let seconds = if number >= 100.0 * LAST_UNIX_SECONDS { number / 1000.0 } else { number };
        match seconds {
            ..0.0 => Err("is negative"),
            FIRST_ROUNDED..LAST_UNIX_SECONDS if text.contains(['e', 'E']) => {
                Err("has been rounded to fit its cell; format the column as plain numbers")
            }
            ..FIRST_UNIX_SECONDS => Ok(Moment::SinceOrigin(to_millis(seconds))),
            ..LAST_UNIX_SECONDS => Ok(Moment::Dated(to_millis(seconds))),
            _ => Err("is too large for seconds or for Unix time"),
        }
    }

    pub fn span(self, text: &str) -> Result<Millis, &'static str> {
        let seconds = match self.number(text)? {
            Some(seconds) => seconds,
            None => self.clock(text).ok_or("is not a number of seconds, such as 90, or a time such as 0:01:30")?,
        };
        plausible_span(to_millis(seconds))
    }

    /// Of cores or MiB.
    pub fn amount(self, text: &str) -> Result<f64, &'static str> {
        match self.number(text)?.ok_or("is not a number; write it without a unit")? {
            ..0.0 => Err("is negative"),
            amount => Ok(amount),
        }
    }

    fn clock(self, text: &str) -> Option<f64> {
        let [hours, minutes, seconds] = text.split(':').collect::<Vec<_>>().try_into().ok()?;
        let (hours, minutes) = (hours.parse::<u16>().ok()?, minutes.parse::<u8>().ok()?);
        Some(f64::from(hours) * 3600.0 + f64::from(minutes) * 60.0 + self.number(seconds).ok()??)
    }

    fn number(self, text: &str) -> Result<Option<f64>, &'static str> {
        let parse = |text: &str| text.parse::<f64>().ok().filter(|number| number.is_finite());
        let is_mark = |letter: char| matches!(letter, ',' | '.' | '\'' | ' ' | '\u{a0}' | '\u{202f}');
        if text.is_empty() {
            Err("is empty")
        } else if let Some(number) = parse(text) {
            Ok(Some(number))
        } else if let Some(number) = parse(&text.replacen(',', ".", 1)).filter(|_| self.has_decimal_comma) {
            Ok(Some(number))
        } else if text.split(is_mark).skip(1).any(|group| group.len() == 3)
            && parse(&text.replace(is_mark, "")).is_some()
        {
            Err("seems to have a thousands separator; format the column as plain numbers")
        } else {
            Ok(None)
        }
    }
}

pub(super) fn timestamp(text: &str) -> Result<Moment, &'static str> {
    let moment = match DateTime::parse_from_rfc3339(text) {
        Ok(moment) => Some(Moment::Dated(moment.timestamp_millis())),
        Err(_) => loose_timestamp(&text.replace('/', "-").replace(" UTC", "Z").replace('T', " ")),
    };
    match moment {
        Some(moment @ (Moment::Dated(at) | Moment::WithoutZone(at))) if PLAUSIBLE_MOMENTS.contains(&at) => Ok(moment),
        _ => Err("is neither seconds nor a timestamp with the year first, such as 2027-01-13T10:00:00Z"),
    }
}

fn loose_timestamp(text: &str) -> Option<Moment> {
    let dated = DateTime::parse_from_str(text, "%F %T%.f %#z").map(|moment| Moment::Dated(moment.timestamp_millis()));
    let naive = || ["%F %T%.f", "%F %R"].iter().find_map(|form| NaiveDateTime::parse_from_str(text, form).ok());
    dated.ok().or_else(|| Some(Moment::WithoutZone(naive()?.and_utc().timestamp_millis())))
}

pub(super) fn plausible_span(span: Millis) -> Result<Millis, &'static str> {
    match span {
        ..0 => Err("is negative"),
        0..=LONGEST_JOB => Ok(span),
        _ => Err("is over the limit of 31 days for one job"),
    }
}

pub(super) fn to_millis(seconds: f64) -> Millis {
    (seconds * SECOND as f64).round() as Millis
}
