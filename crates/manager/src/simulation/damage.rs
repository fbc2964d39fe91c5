//! Damages the state folder while the manager is down, and notes what that excuses.

use std::{fs, path::Path};

use rusqlite::Connection;
use spotrunner_job::Ticket;

use super::world::State;

#[derive(Clone, Copy, Debug)]
pub enum Damage {
    CorruptDatabase,
    LoseDatabase,
    CorruptBuilderRecord,
    LoseBuilderRecord,
    CorruptJobRecord,
    LoseJobRecord,
    LoseCopy,
    LoseRecordAndCopy,
    LoseLog,
    CutLog,
    LosePayload,
    CutPayload,
    ChangePayload,
}

impl Damage {
    pub const ALL: [Self; 13] = [
        Self::CorruptDatabase,
        Self::LoseDatabase,
        Self::CorruptBuilderRecord,
        Self::LoseBuilderRecord,
        Self::CorruptJobRecord,
        Self::LoseJobRecord,
        Self::LoseCopy,
        Self::LoseRecordAndCopy,
        Self::LoseLog,
        Self::CutLog,
        Self::LosePayload,
        Self::CutPayload,
        Self::ChangePayload,
    ];
}

impl State {
    pub fn damage(&mut self, damage: Damage, folder: &Path) -> Option<()> {
        use Damage::*;
        match damage {
            CorruptDatabase | LoseDatabase => {
                ["state.db", "state.db-wal", "state.db-shm"].iter().for_each(|it| _ = fs::remove_file(folder.join(it)));
                if let CorruptDatabase = damage {
                    fs::write(folder.join("state.db"), [7; 9000]).unwrap();
                }
                self.forget_builders(|_| true);
                self.first_life_of_database = Some(self.life);
            }
            CorruptBuilderRecord | LoseBuilderRecord => {
                let name = self.random.choice(self.cloud.machines.keys().cloned().collect::<Vec<_>>())?;
                change_row(folder, "builders", &name, matches!(damage, LoseBuilderRecord));
                self.forget_builders(|other| other == name);
            }
            _ => self.damage_job(damage, folder)?,
        }
        self.is_damaged = true;
        self.note(format!("damage: {damage:?}"));
        self.count("damaged state folders");
        Some(())
    }

    fn damage_job(&mut self, damage: Damage, folder: &Path) -> Option<()> {
        use Damage::*;
        let mut files: Vec<_> = fs::read_dir(folder.join("jobs")).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.retain(|path| path.extension().is_some_and(|kind| kind == "payload"));
        files.sort();
        let path = self.random.choice(files)?;
        let (text, key) = (fs::read_to_string(&path).unwrap(), path.file_stem()?.to_str()?);
        let id = Ticket::read(text.split_once('\n')?.1.as_bytes())?.id;
        let (log, copy, job) = (path.with_extension("log"), path.with_extension("record"), self.jobs.get_mut(&id)?);
        // Before its first line, a job has only one witness.
        let is_new = fs::read(&log).unwrap_or_default().is_empty();
        job.may_be_unrecorded |= is_new && matches!(damage, CorruptJobRecord | LoseCopy);
        match damage {
            CorruptJobRecord | LoseJobRecord => change_row(folder, "jobs", key, matches!(damage, LoseJobRecord)),
            LoseCopy => _ = fs::remove_file(copy),
            LoseRecordAndCopy => {
                change_row(folder, "jobs", key, true);
                let _ = fs::remove_file(copy);
                job.may_be_unrecorded = true;
            }
            LoseLog | CutLog => {
                let bytes = fs::read(&log).unwrap_or_default();
                fs::write(&log, &bytes[..if let CutLog = damage { bytes.len() / 2 } else { 0 }]).unwrap();
                job.log_damage = Some(damage);
            }
            LosePayload => {
                fs::remove_file(&path).unwrap();
                job.is_written_off = true;
            }
            CutPayload | ChangePayload => {
                let damaged =
                    if let CutPayload = damage { &text[..text.len() - 9] } else { &text.replace("true\"", "halt\"") };
                fs::write(&path, damaged).unwrap();
                job.has_bad_payload = true;
            }
            _ => unreachable!(),
        }
        self.note(format!("the state of job {id} is damaged"));
        Some(())
    }

    fn forget_builders(&mut self, is_meant: impl Fn(&str) -> bool) {
        for (name, host) in self.hosts.iter_mut().filter(|(name, host)| !host.is_local && is_meant(name)) {
            host.is_forgotten = true;
            self.cloud.machines.get_mut(name).into_iter().for_each(|machine| machine.is_forgotten = true);
            for run in &host.unreleased {
                self.jobs.get_mut(&run.job).unwrap().has_forgotten_builder = true;
            }
        }
    }
}

fn change_row(folder: &Path, table: &str, key: &str, removes: bool) {
    let change = if removes { format!("DELETE FROM {table}") } else { format!("UPDATE {table} SET record = '{{'") };
    Connection::open(folder.join("state.db")).unwrap().execute(&format!("{change} WHERE key = ?"), [key]).unwrap();
}
