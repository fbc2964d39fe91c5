//! Aligned columns for a terminal.

use std::io::{self, Write};

use spotrunner_link::printable;
use tabwriter::TabWriter;

/// A cell cannot break the layout or steer the terminal. An empty one shows as `-`.
pub fn print<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout().lock()).padding(3);
    writeln!(table, "{}", heads.join("\t"))?;
    for row in rows {
        writeln!(table, "{}", row.map(|cell| if cell.is_empty() { "-".into() } else { printable(&cell) }).join("\t"))?;
    }
    table.flush()
}
