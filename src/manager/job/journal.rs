//! One job's durable state: its record and its log, changed together.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    gitlab::Feed,
    job::Tone,
    manager::Services,
    store::{Cursor, JobKey, JobLog, JobRecord, StoreError, Table},
};

/// GitLab has ended the job, so there is nothing left to do for it.
pub struct Over;

pub struct Journal<'a> {
    pub services: &'a Services,
    pub key: JobKey,
    pub record: JobRecord,
    pub log: &'a JobLog,
    pub feed: &'a Feed,
}

impl Journal<'_> {
    /// How much of this attempt's log is stored.
    pub fn agent_offset(&self) -> u64 {
        self.log.len().saturating_sub(self.record.cursor.note_end())
    }

    pub async fn append(&self, bytes: &[u8]) -> Result<(), Over> {
        self.persist(|| self.log.append(bytes)).await
    }

    /// Durable, along with the log so far, when it returns.
    pub async fn commit(&mut self, change: impl FnOnce(&mut JobRecord)) -> Result<(), Over> {
        let mut record = self.record.clone();
        change(&mut record);
        record.date_changes(&self.record, self.services.now());
        self.persist(|| self.log.settle()).await?;
        self.persist(|| self.services.store.put(Table::Jobs, &self.key.to_string(), &record)).await?;
        self.record = record;
        Ok(())
    }

    /// Commits a change with the lines that announce it. They are stored in the record first, so a
    /// crash neither loses nor doubles them. Only between attempts, since the agent's log starts after them.
    pub async fn announce(&mut self, tone: Tone, text: &str, change: impl FnOnce(&mut JobRecord)) -> Result<(), Over> {
        let lines = self.record.style.unwrap_or_default().lines(self.services.now(), tone, text);
        let note = if self.log.is_mid_line() { format!("\n{lines}") } else { lines };
        let cursor = Cursor { log_offset: self.log.len(), note };
        self.commit(|record| {
            change(record);
            record.cursor = cursor;
        })
        .await?;
        self.complete_note().await?;
        self.feed.flush();
        Ok(())
    }

    pub async fn complete_note(&self) -> Result<(), Over> {
        let Cursor { log_offset, note } = &self.record.cursor;
        match note.as_bytes().get(self.log.len().saturating_sub(*log_offset) as usize..) {
            Some(rest @ [_, ..]) => self.append(rest).await,
            _ => Ok(()),
        }
    }

    /// Waits out a full disk. The uploader keeps the job alive meanwhile, until GitLab times it out.
    pub async fn persist(&self, write: impl Fn() -> Result<(), StoreError>) -> Result<(), Over> {
        while self.services.written(write()).is_none() {
            self.feed.over.run_until_cancelled(sleep(Duration::from_secs(1))).await.ok_or(Over)?;
        }
        Ok(())
    }
}
