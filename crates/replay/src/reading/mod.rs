//! Reads a trace from a file's bytes: a CSV, or the JSON of GitLab's jobs API.

mod ambiguity;
mod cell;
mod gitlab;
mod sheet;

use std::{collections::BTreeSet, sync::Arc};

use crate::{Millis, Trace, TraceError};

pub const LARGEST_FILE: u64 = 256 * 1024 * 1024;

/// `origin` is the moment from which a CSV's plain seconds count.
pub fn read(bytes: &[u8], origin: Option<Millis>) -> Result<Trace, TraceError> {
    const PACKED: [(&[u8], &str); 3] = [
        (b"PK\x03\x04", "it is a workbook or a zip archive; save it as CSV"),
        (b"\xd0\xcf\x11\xe0", "it is a workbook; save it as CSV"),
        (b"\x1f\x8b", "it is compressed; unpack it with gunzip"),
    ];
    if let Some((_, cause)) = PACKED.iter().find(|(start, _)| bytes.starts_with(start)) {
        return Err(TraceError((*cause).into()));
    }
    // This follows a byte order mark to UTF-16. Bytes of another encoding can only be in names.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    match text.trim_start().chars().next() {
        None => Err(TraceError("it is empty".into())),
        Some('[' | '{') if !is_header(text.trim_start()) => gitlab::read(&text),
        Some(_) => sheet::read(&text, origin),
    }
}

/// Of a text that begins like JSON, in which a name is always quoted.
fn is_header(text: &str) -> bool {
    text.split(['\n', '\r', '"']).next().is_some_and(|start| start.to_lowercase().contains("queued"))
}

pub fn too_large() -> TraceError {
    let mebibytes = LARGEST_FILE / 1024 / 1024;
    TraceError(format!("it is over the limit of {mebibytes} MiB; keep only the latest jobs, or fewer fields"))
}

/// Keeps one copy of each runner's or job's name.
#[derive(Default)]
struct Names(BTreeSet<Arc<str>>);

impl Names {
    fn share(&mut self, name: &str) -> Option<Arc<str>> {
        if !name.is_empty() && !self.0.contains(name) {
            self.0.insert(name.into());
        }
        self.0.get(name).cloned()
    }
}

fn note_count(notes: &mut Vec<String>, count: usize, what: &str) {
    notes.extend((count > 0).then(|| format!("{what}: {count}")));
}
