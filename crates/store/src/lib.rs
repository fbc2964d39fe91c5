//! The state folder: a SQLite database of JSON records and their history, and each job's payload and log.

mod damage;
mod format;
mod group;
mod history;
mod job_files;
mod job_key;
mod job_log;
mod job_record;
mod occupants;
mod records;
mod snapshot;
#[cfg(test)]
mod tests;

use std::{
    fs::{DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use chrono::{DateTime, Utc};
use history::HistoryWriter;
pub use history::{BuilderEntry, History, JobEntry, JobMachine};
use job_files::Removals;
pub use job_files::Removed;
pub use job_key::JobKey;
pub use job_log::JobLog;
pub use job_record::{Condition, StoredJob};
use nix::{
    errno::Errno,
    sys::statvfs::statvfs,
    unistd::{AccessFlags, access},
};
pub use occupants::{Claim, Occupant, Occupants};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
pub use records::*;
use rusqlite::{Connection, OptionalExtension, Row};
use serde::{Serialize, de::DeserializeOwned};
pub use snapshot::{builders_in, fact_in};

/// Kept free for the logs and results of the jobs already taken.
const RESERVE_BYTES: u64 = 32 * 1024 * 1024;
/// The same, for a running job's files and its local agent's.
const RESERVE_INODES: u64 = 32;
const DATABASE: &str = "state.db";
/// Each job on the manager's own host gets a folder in it.
const AGENTS: &str = "agents";
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS builders (key TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS jobs (key TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS facts (key TEXT PRIMARY KEY, record TEXT NOT NULL) WITHOUT ROWID;";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another spotrunner is using it. Stop that one, or give this one its own --state-dir")]
    InUse,
    #[error(
        "it is in format {0}, and this release reads up to format {latest}. Run the newer release, or drain it and start this one on an empty --state-dir",
        latest = format::LATEST
    )]
    TooNew(u32),
    #[error("{0} MB are free, and {reserve} MB are kept for running jobs. Free some space", reserve = RESERVE_BYTES >> 20)]
    NearlyFull(u64),
    #[error("{0} inodes are free, and {RESERVE_INODES} are kept for running jobs. Delete some files")]
    NoInodes(u64),
    #[error("{0} cannot be used: {1}. Give the folder and all in it to the user that the manager runs as")]
    Forbidden(PathBuf, io::Error),
    #[error("{0} must be a folder. Move that file away")]
    NotAFolder(PathBuf),
    #[error("no manager has used it. Give the manager's own --state-dir")]
    Absent,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Database(rusqlite::Error),
    #[error(
        "{DATABASE} is damaged ({0}). Stop the manager, move {DATABASE} and {DATABASE}-wal out of the folder, and start it again: no script will run twice"
    )]
    Corrupt(rusqlite::Error),
    #[error("a record cannot be read: {0}")]
    Record(#[from] serde_json::Error),
}

#[derive(Clone, Copy, Debug)]
pub enum Table {
    Builders,
    Jobs,
    /// Single values that the manager keeps about itself.
    Facts,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Builders => "builders",
            Self::Jobs => "jobs",
            Self::Facts => "facts",
        }
    }
}

/// Consulted before every write, so that a simulation can fill the disk or crash between any two.
#[derive(Clone, Default)]
pub struct FaultHook(pub Option<Arc<dyn Fn() -> io::Result<()> + Send + Sync>>);

impl FaultHook {
    fn check(&self) -> io::Result<()> {
        self.0.as_ref().map_or(Ok(()), |check| check())
    }
}

pub struct Store {
    folder: PathBuf,
    /// A group holds it while each of its writes takes it again.
    database: ReentrantMutex<Connection>,
    /// Locked after `database`.
    history_writer: Mutex<HistoryWriter>,
    removals: Removals,
    fault_hook: FaultHook,
    /// Where a database that was found damaged has been put.
    set_aside: Option<PathBuf>,
    _lock: File,
}

impl Store {
    pub fn open(folder: &Path, fault_hook: FaultHook) -> Result<Self, StoreError> {
        let jobs = folder.join(job_files::FOLDER);
        DirBuilder::new().recursive(true).mode(0o700).create(&jobs).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => StoreError::NotAFolder(jobs.clone()),
            _ => error.into(),
        })?;
        let lock = File::create(folder.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse,
            TryLockError::Error(error) => error.into(),
        })?;
        damage::set_aside_folders(folder, &jobs)?;
        let (database, set_aside) = match open_database(folder) {
            Err(StoreError::Corrupt(_)) => {
                let place = damage::set_aside(folder)?;
                (open_database(folder)?, Some(place))
            }
            opened => (opened?, None),
        };
        Ok(Self {
            folder: folder.canonicalize()?,
            history_writer: Mutex::new(HistoryWriter::open(&database)),
            database: ReentrantMutex::new(database),
            removals: Removals::default(),
            fault_hook,
            set_aside,
            _lock: lock,
        })
    }

    pub fn set_aside(&self) -> Option<&Path> {
        self.set_aside.as_deref()
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Like every write, it is durable when it returns, or with its [`Self::group`].
    pub fn put(&self, table: Table, key: &str, record: &impl Serialize) -> Result<(), StoreError> {
        self.fault_hook.check()?;
        put(&self.database(), table.name(), key, record)
    }

    pub fn get<T: DeserializeOwned>(&self, table: Table, key: &str) -> Result<Option<T>, StoreError> {
        get(&self.database(), table.name(), key)
    }

    pub fn keys(&self, table: Table) -> Result<Vec<String>, StoreError> {
        keys(&self.database(), table.name())
    }

    /// Takes no note in the history, so it serves for a record that cannot be read.
    pub fn remove(&self, table: Table, key: &str) -> Result<(), StoreError> {
        self.fault_hook.check()?;
        let database = self.database();
        remove(&database, table.name(), key)?;
        format::fit_to_records(&database)
    }

    /// Whether another job could be stored, as far as can be told without writing.
    pub fn check_space(&self) -> Result<(), StoreError> {
        let jobs = self.folder.join(job_files::FOLDER);
        access(&jobs, AccessFlags::W_OK | AccessFlags::X_OK).or_else(|errno| match errno {
            Errno::ENOENT => Ok(DirBuilder::new().mode(0o700).create(&jobs)?),
            _ => Err(StoreError::Forbidden(jobs.clone(), errno.into())),
        })?;
        for path in [DATABASE, AGENTS].map(|name| self.folder.join(name)) {
            match access(&path, AccessFlags::W_OK) {
                Err(Errno::ENOENT) => {}
                Err(errno) => return Err(StoreError::Forbidden(path, errno.into())),
                Ok(()) if path.ends_with(AGENTS) && !path.is_dir() => return Err(StoreError::NotAFolder(path)),
                Ok(()) => {}
            }
        }
        let disk = statvfs(&jobs).map_err(io::Error::from)?;
        match (disk.blocks_available().saturating_mul(disk.fragment_size()), disk.files_available()) {
            (free, _) if free < RESERVE_BYTES => Err(StoreError::NearlyFull(free >> 20)),
            // A file system that has no fixed number of inodes reports none.
            (_, free) if free < RESERVE_INODES && disk.files() > 0 => Err(StoreError::NoInodes(free)),
            _ => Ok(()),
        }
    }

    /// Tries each kind of write that a job needs.
    pub fn check_writing(&self, now: DateTime<Utc>) -> Result<(), StoreError> {
        let mut file = tempfile::tempfile_in(self.folder.join(job_files::FOLDER))?;
        file.write_all(b"probe").and_then(|()| file.sync_data())?;
        self.put(Table::Facts, "write_check", &now)
    }

    fn database(&self) -> ReentrantMutexGuard<'_, Connection> {
        self.database.lock()
    }
}

/// Reads the records through, which finds damage that matters at the cost of a few pages.
fn open_database(folder: &Path) -> Result<Connection, StoreError> {
    let database = Connection::open(folder.join(DATABASE))?;
    format::read(&database)?;
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 250")?;
    // In KiB. The history only grows at its end, and would fill any cache with pages that are not read again.
    database.pragma_update(None, "cache_size", -512)?;
    database.execute_batch(SCHEMA)?;
    [Table::Builders, Table::Jobs, Table::Facts].into_iter().try_for_each(|table| damage::check(&database, table))?;
    format::fit_to_records(&database)?;
    Ok(database)
}

fn put(database: &Connection, table: &str, key: &str, record: &impl Serialize) -> Result<(), StoreError> {
    let statement = format!("INSERT OR REPLACE INTO {table} (key, record) VALUES (?, ?)");
    database.prepare_cached(&statement)?.execute((key, serde_json::to_string(record)?))?;
    Ok(())
}

fn remove(database: &Connection, table: &str, key: &str) -> Result<(), StoreError> {
    database.prepare_cached(&format!("DELETE FROM {table} WHERE key = ?"))?.execute([key])?;
    Ok(())
}

fn get<T: DeserializeOwned>(database: &Connection, table: &str, key: &str) -> Result<Option<T>, StoreError> {
    let statement = format!("SELECT record FROM {table} WHERE key = ?");
    let read = |row: &Row<'_>| Ok(serde_json::from_slice(row.get_ref(0)?.as_bytes().unwrap_or_default()));
    Ok(database.prepare_cached(&statement)?.query_one([key], read).optional()?.transpose()?)
}

fn keys(database: &Connection, table: &str) -> Result<Vec<String>, StoreError> {
    let mut statement = database.prepare(&format!("SELECT key FROM {table} ORDER BY key"))?;
    Ok(statement.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
}
