//! CSV in which users' text stays text.

use std::io::{self, Write};

use serde_json::Value;

/// A spreadsheet runs a cell that begins with one of these.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

pub fn write<'a>(
    out: impl Write,
    heads: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = anyhow::Result<Vec<Value>>>,
) -> anyhow::Result<()> {
    let mut sheet = csv::Writer::from_writer(out);
    sheet.write_record(heads).map_err(cause)?;
    for row in rows {
        sheet.write_record(row?.into_iter().map(cell)).map_err(cause)?;
    }
    Ok(sheet.flush()?)
}

/// Keeps a closed pipe recognisable.
fn cause(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(inner) => io::Error::new(inner.kind(), error),
        _ => error.into(),
    }
}

fn cell(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => as_text(&text),
        other => other.to_string(),
    }
}

/// Where the comma is the decimal sign, a spreadsheet begins a cell at each semicolon too.
fn as_text(name: &str) -> String {
    let name = name.replace(char::is_control, " ");
    let is_formula =
        |part: &str| part.trim_start_matches(|c: char| c.is_whitespace() || c == '"').starts_with(FORMULA_STARTS);
    name.split_inclusive(';').flat_map(|part| [if is_formula(part) { "'" } else { "" }, part]).collect()
}
