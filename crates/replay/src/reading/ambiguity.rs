//! Columns whose every cell is a number, but perhaps not the one that was meant.

use std::ops::RangeInclusive;

/// The years 1982 to 2119, in a spreadsheet's count of days.
const SERIAL_DATES: RangeInclusive<u32> = 30_000..=80_000;

/// Holds the first cell that raised it, until another cell settles it.
#[derive(Default)]
pub(super) struct Ambiguity {
    first: Option<(usize, String)>,
    is_settled: bool,
}

/// What one cell says.
pub(super) enum Evidence {
    For,
    Against,
    Neither,
}

impl Ambiguity {
    pub fn weigh(&mut self, evidence: Evidence, cell: &str, row: impl FnOnce() -> usize) {
        match evidence {
            Evidence::For if !self.is_settled => _ = self.first.get_or_insert_with(|| (row(), cell.into())),
            Evidence::Against => self.is_settled = true,
            _ => {}
        }
    }

    /// The row and the cell.
    pub fn remains(self) -> Option<(usize, String)> {
        self.first.filter(|_| !self.is_settled)
    }
}

/// Whether `1.234` is a thousand and more.
pub(super) fn of_thousands(cell: &str) -> Evidence {
    match parts(cell) {
        Some((1..1000, fraction)) if fraction.len() == 3 => Evidence::For,
        Some((..1000, "")) => Evidence::Neither,
        _ => Evidence::Against,
    }
}

/// Whether `45908.07` is a date.
pub(super) fn of_serial_date(cell: &str) -> Evidence {
    match parts(cell) {
        Some((days, "")) if SERIAL_DATES.contains(&days) => Evidence::Neither,
        Some((days, _)) if SERIAL_DATES.contains(&days) => Evidence::For,
        _ => Evidence::Against,
    }
}

fn parts(cell: &str) -> Option<(u32, &str)> {
    let (whole, fraction) = cell.split_once(['.', ',']).unwrap_or((cell, ""));
    Some((whole.parse().ok()?, fraction))
}
