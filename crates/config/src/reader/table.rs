//! Typed access to a TOML table, in any letter case. Keys that nobody asked for are reported when it is dropped.

use std::{borrow::Cow, cell::RefCell, collections::BTreeMap, path::PathBuf, time::Duration};

use chrono::{DateTime, Utc};
use spotrunner_job::parse_duration;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::findings::{Place, Reading, suggestion};

const LONGEST_LIST: usize = 1000;
const LARGEST_COUNT: i64 = 10_000_000;
const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

pub(crate) struct Table<'a> {
    pub place: Place<'a>,
    /// As the reader spells it, such as `runners.docker`.
    path: String,
    /// More than one if the file spells the table's name in several ways.
    parts: Vec<&'a DeTable<'a>>,
    asked: RefCell<Vec<String>>,
}

#[derive(Clone)]
pub(crate) struct Value<'a> {
    pub place: Place<'a>,
    value: &'a DeValue<'a>,
}

impl<'a> Table<'a> {
    pub fn root(reading: &'a Reading<'a>, entries: &'a DeTable<'a>) -> Self {
        Self {
            place: reading.place(0, String::new()),
            path: String::new(),
            parts: vec![entries],
            asked: RefCell::default(),
        }
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        let mut values = self.spellings(key).into_iter();
        let first = values.next()?;
        let repeats =
            values.filter(|other| !(is_empty(other.value) || (other.value.is_table() && first.value.is_table())));
        repeats.for_each(|other| other.place.error(format!("this repeats {}; keep one of them", first.place.key)));
        Some(first)
    }

    /// The key's place, or this table's if it is absent.
    pub fn at(&self, key: &str) -> Place<'a> {
        self.get(key).map_or_else(|| Place { key: self.path_to(key), ..self.place.clone() }, |value| value.place)
    }

    pub fn table(&self, key: &str) -> Table<'a> {
        let (place, parts) = (self.at(key), self.spellings(key).iter().filter_map(Value::table).collect());
        Table { place, path: dotted(&self.path, key), parts, asked: RefCell::default() }
    }

    pub fn tables(&self, key: &str) -> Vec<Table<'a>> {
        let Some(value) = self.get(key) else { return Vec::new() };
        if value.value.is_table() {
            value.place.error(format!("this must be a list of tables; write [[{}]]", value.place.key));
            return Vec::new();
        }
        value.items().into_iter().map(|item| self.item_as_table(key, item)).collect()
    }

    pub fn item_as_table(&self, key: &str, item: Value<'a>) -> Table<'a> {
        let parts = Vec::from_iter(item.table());
        Table { place: item.place, path: dotted(&self.path, key), parts, asked: RefCell::default() }
    }

    pub fn text(&self, key: &str) -> Option<String> {
        self.get(key)?.text().filter(|text| !text.is_empty())
    }

    pub fn file_name(&self, key: &str) -> Option<PathBuf> {
        self.text(key).map(|text| self.at(key).file_name(text))
    }

    pub fn parsed<T>(&self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.text(key)?;
        self.at(key).accept(parse(&text))
    }

    pub fn choice<T: Clone>(&self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        if self.get(key).is_some_and(|value| !value.is_text()) {
            self.at(key).error(format!("write one of {}, with the quotes", names_of(choices)));
            return None;
        }
        self.parsed(key, |text| choose(text, choices))
    }

    pub fn items(&self, key: &str) -> Vec<Value<'a>> {
        self.get(key).map(|value| value.items()).unwrap_or_default()
    }

    pub fn texts(&self, key: &str) -> Vec<String> {
        self.get(key).map(|value| value.texts()).unwrap_or_default()
    }

    pub fn switch(&self, key: &str) -> Option<bool> {
        self.get(key)?.switch()
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.switch(key).unwrap_or(false)
    }

    pub fn integer(&self, key: &str) -> Option<i64> {
        self.get(key)?.integer()
    }

    pub fn count(&self, key: &str) -> Option<u32> {
        let number = self.integer(key)?;
        let in_range = (0..=LARGEST_COUNT).contains(&number).then_some(number as u32);
        self.at(key).accept(in_range.ok_or_else(|| format!("write a number from 0 to {LARGEST_COUNT}")))
    }

    /// For keys where zero or less means "not set", and people write a row of nines for "no limit".
    pub fn positive(&self, key: &str) -> Option<u32> {
        let number = self.integer(key).filter(|&number| number > 0)?;
        if number > LARGEST_COUNT {
            self.at(key).warn(format!("counts as {LARGEST_COUNT}, which is the most that it can be"));
        }
        Some(number.min(LARGEST_COUNT) as u32)
    }

    pub fn bytes(&self, key: &str) -> Option<u64> {
        self.integer(key).filter(|&number| number > 0).map(i64::unsigned_abs)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        self.get(key)?.number()
    }

    /// A Go duration, or a number of nanoseconds. Zero means "not set".
    pub fn duration(&self, key: &str) -> Option<Duration> {
        self.duration_like(key, r#"a duration from 0 to 10 years, such as "90s" or "1h30m""#)
    }

    /// `wanted` says what to write in place of something that is no duration.
    pub fn duration_like(&self, key: &str, wanted: &str) -> Option<Duration> {
        let value = self.get(key)?;
        let span = match value.value {
            DeValue::String(text) if text.is_empty() => return None,
            DeValue::String(text) => parse_duration(text),
            DeValue::Integer(_) => value.integer()?.try_into().ok().map(Duration::from_nanos),
            _ => None,
        };
        let span = value.expect(span.filter(|span| *span <= LONGEST), wanted)?;
        if value.value.is_integer() && !span.is_zero() && span < Duration::from_millis(100) && self.is_own() {
            let seconds = span.as_nanos() as u64;
            value.place.warn(format!(r#"has no unit, so it counts as seconds; write "{seconds}s""#));
            return Some(Duration::from_secs(seconds));
        }
        if value.value.is_integer() && !span.is_zero() && span < Duration::from_millis(1) {
            value.place.warn(format!(r#"a bare number counts nanoseconds; for seconds, write "{}s""#, span.as_nanos()));
        }
        Some(span).filter(|span| !span.is_zero())
    }

    /// A date and time, bare or in quotes. Without an offset it is in UTC.
    pub fn moment(&self, key: &str) -> Option<DateTime<Utc>> {
        let value = self.get(key)?;
        let text = match value.value {
            DeValue::String(text) if text.is_empty() => return None,
            DeValue::String(text) => text.to_string(),
            DeValue::Datetime(moment) => moment.to_string(),
            _ => String::new(),
        };
        let moment = ["", "Z", "T00:00:00Z"].iter().find_map(|rest| format!("{text}{rest}").parse().ok());
        value.expect(moment, "a date and time such as 2027-01-13T10:00:00Z")
    }

    /// A table whose keys are the user's own and keep their case.
    pub fn map<T>(&self, key: &str, read: impl Fn(&Value<'a>) -> Option<T>) -> BTreeMap<String, T> {
        let table = self.table(key);
        let entry = |(name, value): (&Spanned<Cow<'a, str>>, _)| {
            Some((name.get_ref().to_string(), read(&table.child(name.get_ref(), value))?))
        };
        let map = table.entries().filter_map(entry).collect();
        table.skip();
        map
    }

    /// The tables within one, under names of the user's own. Each has some of this table's keys.
    pub fn named_tables(&self, key: &str) -> Vec<(String, Table<'a>)> {
        let (path, asked) = (&self.path, RefCell::default);
        let inner = |it: &Value<'a>| {
            Some(Table { place: it.place.clone(), path: path.clone(), parts: vec![it.table()?], asked: asked() })
        };
        Vec::from_iter(self.map(key, inner))
    }

    /// Text and whole numbers under dotted names of the user's own, which may be written with or without quotes.
    pub fn flattened(&self, key: &str) -> Vec<(String, String, Place<'a>)> {
        let (table, mut found) = (self.table(key), Vec::new());
        for (name, value) in table.entries() {
            let (name, value) = (name.get_ref(), table.child(name.get_ref(), value));
            let text = match value.value {
                DeValue::Table(_) => {
                    let inner = table.flattened(name).into_iter();
                    found.extend(inner.map(|(rest, text, place)| (format!("{name}.{rest}"), text, place)));
                    continue;
                }
                DeValue::Integer(_) => value.integer().map(|number| number.to_string()),
                _ => value.text(),
            };
            found.extend(text.map(|text| (name.to_string(), text, value.place)));
        }
        table.skip();
        found
    }

    /// The key, unless it holds only what `register` and templates leave behind: zero, false, or nothing.
    pub fn in_use(&self, key: &str) -> Option<Place<'a>> {
        self.get(key).filter(|value| !is_blank(value.value)).map(|value| value.place)
    }

    pub fn without_effect(&self, keys: &[&str], reason: &str) {
        keys.iter().filter_map(|key| self.in_use(key)).for_each(|place| place.warn(format!("has no effect: {reason}")));
    }

    /// The one of the two keys that counts. gitlab-runner dropped the old one in the release `since`.
    pub fn renamed<'k>(&self, key: &'k str, old_key: &'k str, since: &str) -> &'k str {
        match (self.in_use(key), self.in_use(old_key)) {
            (None, Some(old)) => {
                old.warn(format!(
                    "takes effect here, though gitlab-runner has ignored it since {since}; rename it {key}"
                ));
                return old_key;
            }
            (Some(_), Some(old)) => old.warn(format!("has no effect: {key} is set too, and wins")),
            (_, None) => {}
        }
        key
    }

    /// For a key whose negative value gitlab-runner ignores.
    pub fn unless_negative<'k>(&self, key: &'k str) -> Option<&'k str> {
        let is_negative = self.get(key).is_some_and(|value| match value.value {
            DeValue::String(text) => text.strip_prefix('-').and_then(parse_duration).is_some(),
            DeValue::Integer(number) => number.as_str().starts_with('-'),
            DeValue::Float(number) => number.as_str().starts_with('-'),
            _ => false,
        });
        if is_negative {
            self.at(key).warn("has no effect: it is negative");
        }
        (!is_negative).then_some(key)
    }

    /// For restrictions, which must not be dropped with only a warning.
    pub fn refuse(&self, keys: &[&str], fix: &str) {
        keys.iter()
            .filter_map(|key| self.in_use(key))
            .for_each(|place| place.error(format!("is not supported; {fix}")));
    }

    /// For keys that only record something.
    pub fn tolerate(&self, keys: &[&str]) {
        self.asked.borrow_mut().extend(keys.iter().map(ToString::to_string));
    }

    /// Leaves the remaining keys unreported, when the whole table has been.
    pub fn skip(mut self) {
        self.parts.clear();
        self.asked.take();
    }

    /// gitlab-runner does not read it, so its rules for numbers need not hold.
    fn is_own(&self) -> bool {
        self.path.ends_with("spotrunner")
    }

    fn path_to(&self, key: &str) -> String {
        dotted(&self.place.key, &key.escape_debug().take(64).collect::<String>())
    }

    fn entries(&self) -> impl Iterator<Item = (&'a Spanned<Cow<'a, str>>, &'a Spanned<DeValue<'a>>)> {
        self.parts.iter().copied().flatten()
    }

    /// The one that counts comes first.
    fn spellings(&self, key: &str) -> Vec<Value<'a>> {
        if self.place.reading.is_flooded() {
            return Vec::new();
        }
        self.asked.borrow_mut().push(key.into());
        let mut spellings: Vec<_> = self.entries().filter(|(name, _)| same_key(name.get_ref(), key)).collect();
        spellings.sort_by_key(|(name, value)| (is_empty(value.get_ref()), name.get_ref() != key));
        spellings.into_iter().map(|(name, value)| self.child(name.get_ref(), value)).collect()
    }

    fn child(&self, key: &str, value: &'a Spanned<DeValue<'a>>) -> Value<'a> {
        Value { place: self.place.reading.place(value.span().start, self.path_to(key)), value: value.get_ref() }
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        let asked = self.asked.take();
        for (name, value) in self.entries().take_while(|_| !self.place.reading.is_flooded()) {
            if !asked.iter().any(|key| same_key(name.get_ref(), key)) {
                let hint = suggestion(name.get_ref(), asked.iter().map(String::as_str));
                self.child(name.get_ref(), value).place.is_unknown(&self.path, name.get_ref(), hint);
            }
        }
        self.place.reading.vocabulary.learn(&self.path, asked);
    }
}

impl<'a> Value<'a> {
    pub fn text(&self) -> Option<String> {
        self.expect(self.value.as_str().map(String::from), "text in quotes")
    }

    pub fn switch(&self) -> Option<bool> {
        self.expect(self.value.as_bool(), "true or false, without quotes")
    }

    pub fn number(&self) -> Option<f64> {
        let number = match self.value {
            DeValue::Float(float) => float.as_str().parse().ok(),
            DeValue::Integer(_) => Some(self.integer()? as f64),
            _ => None,
        };
        self.expect(number.filter(|number| number.is_finite() && *number >= 0.0), "a number of 0 or more, such as 1.5")
    }

    pub fn texts(&self) -> Vec<String> {
        self.items().iter().filter_map(Value::text).filter(|text| !text.is_empty()).collect()
    }

    pub fn items(&self) -> Vec<Value<'a>> {
        let array = self.expect(self.value.as_array(), "a list in square brackets");
        if array.is_some_and(|array| array.len() > LONGEST_LIST) {
            self.place.error(format!("has more entries than the limit of {LONGEST_LIST}; list fewer"));
            return Vec::new();
        }
        let item = |item: &'a Spanned<DeValue<'a>>| Value {
            place: Place { offset: item.span().start, ..self.place.clone() },
            value: item.get_ref(),
        };
        array.into_iter().flat_map(|array| array.iter()).map(item).collect()
    }

    pub fn is_text(&self) -> bool {
        self.value.is_str()
    }

    pub fn one_or_more(&self) -> Vec<Value<'a>> {
        if self.value.is_str() { vec![self.clone()] } else { self.items() }
    }

    fn integer(&self) -> Option<i64> {
        let integer =
            self.value.as_integer().and_then(|digits| i64::from_str_radix(digits.as_str(), digits.radix()).ok());
        self.expect(integer, "a whole number, without quotes")
    }

    fn table(&self) -> Option<&'a DeTable<'a>> {
        self.expect(self.value.as_table(), &format!("one table, headed [{}]", self.place.key))
    }

    /// Never quotes the value, which may be a secret.
    fn expect<T>(&self, found: Option<T>, wanted: &str) -> Option<T> {
        self.place.accept(found.ok_or_else(|| format!("this {} does not fit; write {wanted}", self.value.type_str())))
    }
}

pub(crate) fn choose<T: Clone>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    let fix = || format!("{text:?} is not a choice here; write one of {}", names_of(choices));
    chosen.map(|(_, value)| value.clone()).ok_or_else(fix)
}

fn names_of<T>(choices: &[(&str, T)]) -> String {
    Vec::from_iter(choices.iter().map(|(name, _)| format!("{name:?}"))).join(", ")
}

/// In Go's syntax, such as `1h30m`.
pub fn duration(text: &str) -> Option<Duration> {
    parse_duration(text).filter(|span| *span <= LONGEST)
}

fn same_key(written: &str, key: &str) -> bool {
    written.eq_ignore_ascii_case(key)
}

fn dotted(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

fn is_empty(value: &DeValue<'_>) -> bool {
    value.as_str() == Some("") || value.as_table().is_some_and(|table| table.is_empty())
}

fn is_blank(value: &DeValue<'_>) -> bool {
    match value {
        DeValue::String(text) => text.is_empty() || text == "0s",
        DeValue::Integer(integer) => integer.as_str() == "0",
        DeValue::Float(float) => float.as_str().parse() == Ok(0.0),
        DeValue::Boolean(on) => !on,
        DeValue::Datetime(_) => false,
        DeValue::Array(items) => items.iter().all(|item| is_blank(item.get_ref())),
        DeValue::Table(table) => table.values().all(|item| is_blank(item.get_ref())),
    }
}
