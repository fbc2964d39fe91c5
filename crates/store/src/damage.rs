//! Recognises a damaged database or job file, and puts it out of the way.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use rusqlite::{Connection, ErrorCode, ffi};

use crate::{DATABASE, JobKey, StoreError, Table};

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Corrupt(error),
            _ => Self::Database(error),
        }
    }
}

impl StoreError {
    /// Writes to other pages may succeed meanwhile, and prove nothing.
    pub fn is_lasting(&self) -> bool {
        matches!(self, Self::Corrupt(_))
    }
}

/// Checks one table. The whole database, with a million rows of history, would hold up every start.
pub(crate) fn check(database: &Connection, table: Table) -> Result<(), StoreError> {
    let finding: String = database.query_row(&format!("PRAGMA quick_check({})", table.name()), [], |row| row.get(0))?;
    match finding.as_str() {
        "ok" => Ok(()),
        _ => Err(rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(finding)).into()),
    }
}

/// A folder that has the name of a job's file would fail every write to it. Once it is gone, the file counts as lost.
pub(crate) fn set_aside_folders(folder: &Path, jobs: &Path) -> io::Result<()> {
    for entry in fs::read_dir(jobs)? {
        let entry = entry?;
        let is_a_jobs = entry.path().file_stem().is_some_and(|stem| stem.to_string_lossy().parse::<JobKey>().is_ok());
        if is_a_jobs && entry.file_type()?.is_dir() {
            fs::rename(entry.path(), new_place(folder)?.join(entry.file_name()))?;
        }
    }
    Ok(())
}

fn new_place(folder: &Path) -> io::Result<PathBuf> {
    Ok(tempfile::Builder::new().prefix("damaged-").tempdir_in(folder)?.keep())
}

/// Moves the database to a new folder, where its history may yet be recovered.
pub(crate) fn set_aside(folder: &Path) -> io::Result<PathBuf> {
    let place = new_place(folder)?;
    // The database goes last, so that a new one never meets the old one's journal.
    for name in ["-wal", "-shm", ""].map(|suffix| format!("{DATABASE}{suffix}")) {
        match fs::rename(folder.join(&name), place.join(&name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(place)
}
