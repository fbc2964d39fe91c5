//! Where a task's output goes: to the log, but for the figures that a cache task writes to standard error.

use spotrunner_protocol::CacheUse;

use super::Context;
use crate::{
    log::{Output, Source},
    task::Work,
};

const LONGEST_REPORT: usize = 16 * 1024;

pub struct TaskOutput<'a> {
    context: &'a Context,
    log: Output,
    report: Option<Vec<u8>>,
}

impl<'a> TaskOutput<'a> {
    /// `None` for a script.
    pub fn new(context: &'a Context, work: Option<&Work>) -> Self {
        let report = matches!(work, Some(Work::RestoreCaches(..) | Work::SaveCaches(..))).then(Vec::new);
        Self { context, log: context.log.output(Source::Script), report }
    }

    pub fn out(&mut self, bytes: &[u8]) {
        self.log.out.write(bytes);
    }

    pub fn err(&mut self, bytes: &[u8]) {
        match &mut self.report {
            Some(report) if report.len() < LONGEST_REPORT => report.extend(bytes),
            _ => self.log.err.write(bytes),
        }
    }
}

impl Drop for TaskOutput<'_> {
    fn drop(&mut self) {
        for line in self.report.iter().flat_map(|report| report.split_inclusive(|byte| *byte == b'\n')) {
            match serde_json::from_slice::<CacheUse>(line) {
                Ok(more) => self.context.log.progress().send_modify(|progress| progress.caches.add(more)),
                Err(_) => self.log.err.write(line),
            }
        }
    }
}
