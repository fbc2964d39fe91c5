//! The state folder's format, which is SQLite's `user_version`.
//!
//! It is the lowest that tells the truth about the records, so that the way back to an earlier release is open
//! whenever that release could follow them.

use rusqlite::Connection;

use crate::StoreError;

const FIRST: u32 = 1;
/// While a builder has several slots. A release that knows of one would end the other jobs on it.
pub const SHARED_BUILDERS: u32 = 2;
pub const LATEST: u32 = SHARED_BUILDERS;

/// 0 until the tables are made.
pub fn read(database: &Connection) -> Result<u32, StoreError> {
    match database.pragma_query_value(None, "user_version", |row| row.get(0))? {
        format if format > LATEST => Err(StoreError::TooNew(format)),
        format => Ok(format),
    }
}

pub fn set(database: &Connection, format: u32) -> Result<(), StoreError> {
    if read(database)? != format {
        database.pragma_update(None, "user_version", format)?;
    }
    Ok(())
}

pub fn fit_to_records(database: &Connection) -> Result<(), StoreError> {
    let shared = "SELECT 1 FROM builders WHERE iif(json_valid(record), json_extract(record, '$.slots'), 1) > 1";
    set(database, if database.prepare_cached(shared)?.exists([])? { SHARED_BUILDERS } else { FIRST })
}
