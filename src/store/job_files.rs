//! A job's payload and log. They hold secrets, so they are 0600 files and never rows.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use chrono::{DateTime, Utc};
use serde::{Serialize, de::DeserializeOwned};

use super::{JobKey, JobLog, Receipt, Store, StoreError, Table};
use crate::job::Secret;

pub(super) const FOLDER: &str = "jobs";
const PAYLOAD: &str = "payload";
const LOG: &str = "log";

impl Store {
    /// The job exists, for the next start, from the moment that this returns.
    pub fn put_payload<S: Serialize>(
        &self,
        key: JobKey,
        receipt: &Receipt<S>,
        payload: &Secret,
    ) -> Result<(), StoreError> {
        self.fuse.check()?;
        let text = format!("{}\n{}", serde_json::to_string(receipt)?, payload.expose());
        let mut file = self.open_job_file(key, PAYLOAD)?;
        file.write_all(text.as_bytes())?;
        file.sync_data()?;
        Ok(File::open(self.folder.join(FOLDER))?.sync_all()?)
    }

    pub fn payload<S: DeserializeOwned>(&self, key: JobKey) -> Result<(Receipt<S>, Secret), StoreError> {
        let text = fs::read_to_string(self.job_path(key, PAYLOAD))?;
        let (receipt, payload) = text.split_once('\n').unwrap_or((&text, ""));
        Ok((serde_json::from_str(receipt)?, payload.into()))
    }

    pub fn job_log(&self, key: JobKey) -> Result<JobLog, StoreError> {
        self.fuse.check()?;
        Ok(JobLog::open(self.open_job_file(key, LOG)?, self.fuse.clone())?)
    }

    /// The jobs in flight, oldest first. Finishes any removal that was cut short.
    pub fn job_keys(&self) -> Result<Vec<JobKey>, StoreError> {
        let mut names = self.keys(Table::Jobs)?;
        for entry in fs::read_dir(self.folder.join(FOLDER))? {
            names.extend(entry?.path().file_stem().map(|stem| stem.to_string_lossy().into_owned()));
        }
        let keys: std::collections::BTreeSet<JobKey> = names.iter().filter_map(|name| name.parse().ok()).collect();
        let (whole, remains): (Vec<_>, _) = keys.into_iter().partition(|key| self.job_path(*key, PAYLOAD).exists());
        remains.into_iter().try_for_each(|key| self.remove_job(key, None))?;
        Ok(whole)
    }

    /// The payload goes first: without its record it would look like a job that has not started.
    /// `now` is given for a job that has just been seen through.
    pub fn remove_job(&self, key: JobKey, now: Option<DateTime<Utc>>) -> Result<(), StoreError> {
        for kind in [PAYLOAD, LOG] {
            self.fuse.check()?;
            match fs::remove_file(self.job_path(key, kind)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
                _ => {}
            }
        }
        File::open(self.folder.join(FOLDER))?.sync_all()?;
        self.remove_job_record(key, now)
    }

    fn job_path(&self, key: JobKey, kind: &str) -> PathBuf {
        self.folder.join(FOLDER).join(format!("{key}.{kind}"))
    }

    fn open_job_file(&self, key: JobKey, kind: &str) -> io::Result<File> {
        OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(self.job_path(key, kind))
    }
}
