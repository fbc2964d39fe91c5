//! Where a log waits for the manager: a file without a name, which goes with the run.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Mutex, MutexGuard},
};

use chrono::Utc;
use spotrunner_job::{LogStyle, Tone};
use tokio::sync::watch;

use super::CLEAR_LINE;

const STAMP_BYTES: usize = 32;
const ROOM_FOR_LAST_LINE: u64 = 3000;

pub struct Spool {
    contents: Mutex<Contents>,
    length: watch::Sender<u64>,
    limit: u64,
    stamped: bool,
}

struct Contents {
    file: Option<File>,
    in_file: u64,
    /// All that came after the disk filled, so that the job can still be told about that.
    overflow: Vec<u8>,
    room: u64,
    full: bool,
    closing: bool,
    mid_line: bool,
}

impl Spool {
    /// `used` bytes of `limit` are spent already.
    pub fn new(folder: &Path, limit: u64, used: u64, stamped: bool) -> Self {
        let contents = Contents {
            file: tempfile::tempfile_in(folder).ok(),
            in_file: 0,
            overflow: Vec::new(),
            room: limit.saturating_sub(used),
            full: false,
            closing: false,
            mid_line: false,
        };
        Self { contents: Mutex::new(contents), length: watch::Sender::new(0), limit, stamped }
    }

    pub fn length(&self) -> watch::Receiver<u64> {
        self.length.subscribe()
    }

    /// At most `most` bytes from `offset`, ending at a line's end if they must be cut.
    pub fn read(&self, offset: u64, most: usize) -> io::Result<Vec<u8>> {
        let contents = self.contents();
        let mut bytes = match &contents.file {
            Some(file) if offset < contents.in_file => {
                let mut bytes = vec![0; (contents.in_file - offset).min(most as u64) as usize];
                file.read_exact_at(&mut bytes, offset)?;
                bytes
            }
            _ => contents.overflow.iter().skip((offset - contents.in_file) as usize).take(most).copied().collect(),
        };
        if bytes.len() == most {
            let line_end = bytes.iter().rposition(|byte| *byte == b'\n').map(|at| at + 1);
            let last_character = || bytes.iter().rposition(|byte| byte & 0xc0 != 0x80).filter(|at| *at > 0);
            bytes.truncate(line_end.or_else(last_character).unwrap_or(most));
        }
        Ok(bytes)
    }

    pub(super) fn is_stamped(&self) -> bool {
        self.stamped
    }

    pub(super) fn is_full(&self) -> bool {
        self.contents().full
    }

    pub(super) fn append(&self, text: &str) {
        let mut contents = self.contents();
        if contents.full || text.is_empty() {
            return;
        }
        if text.len() as u64 <= contents.room {
            contents.room -= text.len() as u64;
            return self.store(&mut contents, text);
        }
        let mut kept = &text[..text.floor_char_boundary(contents.room as usize)];
        let line_start = kept.rfind('\n').map_or(0, |at| at + 1);
        if self.stamped && kept.len() - line_start < STAMP_BYTES {
            kept = &kept[..line_start];
        }
        self.store(&mut contents, kept);
        if contents.mid_line {
            self.store(&mut contents, "\n");
        }
        if !contents.closing {
            let notice = format!(
                "Job's log exceeded limit of {} bytes.\nThe job goes on, but no more of its output is kept. \
                 Print less, or raise the runner's `output_limit`.",
                self.limit
            );
            let style = LogStyle { timestamps: self.stamped, debug_trace: false };
            self.store(&mut contents, &style.lines(Utc::now(), Tone::Warning, &notice));
        }
        contents.full = true;
    }

    /// Keeps the runner's next words off the end of a script's unfinished line.
    pub(super) fn end_line(&self) {
        if self.contents().mid_line {
            self.append("\n");
        }
    }

    pub(super) fn make_room_for_last_line(&self) {
        let mut contents = self.contents();
        contents.room = if contents.full { ROOM_FOR_LAST_LINE } else { contents.room.max(ROOM_FOR_LAST_LINE) };
        (contents.full, contents.closing) = (false, true);
    }

    fn store(&self, contents: &mut Contents, text: &str) {
        if text.is_empty() {
            return;
        }
        let file = contents.file.as_ref().filter(|_| contents.overflow.is_empty());
        if file.is_some_and(|file| file.write_all_at(text.as_bytes(), contents.in_file).is_ok()) {
            contents.in_file += text.len() as u64;
        } else {
            contents.overflow.extend_from_slice(text.as_bytes());
        }
        contents.mid_line = !text.ends_with('\n') && !text.ends_with(CLEAR_LINE);
        self.length.send_modify(|length| *length += text.len() as u64);
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().expect("no panic under this lock")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_cuts_between_characters_and_lets_the_last_line_through() {
        let spool = Spool::new(&std::env::temp_dir(), 10, 4, false);
        ["ab€€", "lost\n"].iter().for_each(|text| spool.append(text));
        spool.make_room_for_last_line();
        spool.append("the end\n");
        let log = String::from_utf8(spool.read(0, 1000).unwrap()).unwrap();
        assert!(log.starts_with("ab€\n") && log.ends_with("\nthe end\n") && !log.contains("lost"), "{log}");
        assert!(log.contains("Job's log exceeded limit of 10 bytes."));
    }

    #[test]
    fn a_log_that_the_disk_refuses_is_kept_in_memory() {
        let spool = Spool::new(Path::new("/nonexistent"), 100, 0, false);
        spool.append("one\ntwo\nthree\n");
        assert_eq!(spool.read(4, 6).unwrap(), b"two\n");
    }
}
