//! A look at a state folder from outside, which takes no lock and changes nothing.

use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use super::{BuilderRecord, FORMAT, StoreError};

/// In order of name. A folder that no manager has used has none.
pub fn builders_in(folder: &Path) -> Result<Vec<BuilderRecord>, StoreError> {
    let path = folder.join("state.db");
    if !path.try_exists()? {
        return Ok(Vec::new());
    }
    let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    let format: u32 = database.pragma_query_value(None, "user_version", |row| row.get(0))?;
    match format {
        // The manager is still making its tables.
        0 => Ok(Vec::new()),
        _ if format > FORMAT => Err(StoreError::TooNew(format)),
        _ => {
            let mut statement = database.prepare("SELECT record FROM builders ORDER BY key")?;
            let texts = statement.query_map([], |row| row.get::<_, String>(0))?;
            texts.map(|text| Ok(serde_json::from_str(&text?)?)).collect()
        }
    }
}
