//! Reads jobs on a thread of its own, so that no payload holds up the logs and heartbeats of others.
//!
//! A file names the job that is being read. If the process dies, as for lack of memory, the next start finds the
//! name still there. It is not synced, since it need only outlast the process.

use std::{
    fs::{self, File, OpenOptions},
    future::{pending, poll_fn},
    io,
    os::unix::fs::FileExt,
    panic::resume_unwind,
    path::Path,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use spotrunner_store::JobKey;
use tokio::{
    runtime::{Builder, Handle},
    sync::{Semaphore, SemaphorePermit},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::containment::contain;

/// The job that is being read, or 0, and then one entry for each crash: all little-endian.
const FILE: &str = "reading";
const CRASHES_KEPT: usize = 64;
/// Far beyond what a job's budget allows, even on a throttled core.
const STUCK_AFTER: Duration = Duration::from_secs(120);
/// The payloads that may be on their way to builders at once. Each is held a few times over.
const ROOM_BYTES: u32 = 32 * 1024 * 1024;
/// A usual payload takes no room, so that it never waits behind a large one.
const USUAL_BYTES: u64 = 256 * 1024;

pub struct Reader {
    runtime: Handle,
    mark: Arc<Mutex<Mark>>,
    crashes: Vec<u64>,
    room: Semaphore,
}

struct Mark {
    /// Jobs are read all the same on a disk that will not have it.
    file: Option<File>,
    since: Option<Instant>,
}

impl Reader {
    pub fn on_own_thread(state_folder: &Path) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let reader = Self::on(runtime.handle().clone(), state_folder);
        thread::Builder::new().name("reader".into()).spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(reader)
    }

    /// The runtime must have one thread.
    pub fn on(runtime: Handle, state_folder: &Path) -> Self {
        let path = state_folder.join(FILE);
        let bytes = fs::read(&path).unwrap_or_default();
        let entries = bytes.as_chunks().0.iter().map(|entry| u64::from_le_bytes(*entry));
        let crashes: Vec<_> = entries.filter(|key| *key != 0).take(CRASHES_KEPT).collect();
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path).ok();
        let bytes: Vec<_> = [0].iter().chain(&crashes).flat_map(|key: &u64| key.to_le_bytes()).collect();
        let file = file.filter(|file| file.write_all_at(&bytes, 0).is_ok());
        Self {
            runtime,
            mark: Arc::new(Mutex::new(Mark { file, since: None })),
            crashes,
            room: Semaphore::new(ROOM_BYTES as usize),
        }
    }

    /// How many earlier processes died while they read this job.
    pub(crate) fn crashes_of(&self, job: JobKey) -> usize {
        self.crashes.iter().filter(|key| **key == job.0).count()
    }

    /// A panic of the work becomes the caller's. Other jobs are read while it waits.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        job: JobKey,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let mark = self.mark.clone();
        let marked = async move {
            let mut work = pin!(contain(work));
            poll_fn(|context| {
                lock(&mark).set(job.0);
                let step = work.as_mut().poll(context);
                lock(&mark).set(0);
                step
            })
            .await
        };
        match AbortOnDropHandle::new(self.runtime.spawn(marked.in_current_span())).await {
            Ok(result) => result.unwrap_or_else(|panic| resume_unwind(panic)),
            // The process is ending, which says nothing about the job.
            Err(_) => pending().await,
        }
    }

    /// To be held for as long as the payload is in memory.
    pub(crate) async fn room_for(&self, payload_bytes: u64) -> Option<SemaphorePermit<'_>> {
        let large = Some(payload_bytes).filter(|bytes| *bytes > USUAL_BYTES)?;
        self.room.acquire_many(large.min(ROOM_BYTES.into()) as u32).await.ok()
    }

    pub(crate) fn is_stuck(&self) -> bool {
        lock(&self.mark).since.is_some_and(|since| since.elapsed() > STUCK_AFTER)
    }

    /// For a stop that is no job's doing.
    pub(crate) fn close(&self) {
        let mut mark = lock(&self.mark);
        mark.set(0);
        mark.file = None;
    }
}

impl Mark {
    fn set(&mut self, job: u64) {
        self.since = (job != 0).then(Instant::now);
        if let Some(file) = &self.file {
            let _ = file.write_all_at(&job.to_le_bytes(), 0);
        }
    }
}

fn lock(mark: &Mutex<Mark>) -> MutexGuard<'_, Mark> {
    mark.lock().expect("nothing panics under this lock")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_death_in_the_midst_of_reading_counts_against_a_job() {
        let folder = tempfile::tempdir().unwrap();
        let (path, start) = (folder.path().join(FILE), || Reader::on(Handle::current(), folder.path()));
        for deaths in 0..3 {
            let reader = start();
            assert_eq!([reader.crashes_of(JobKey(7)), reader.crashes_of(JobKey(8))], [deaths, 0]);
            let file = path.clone();
            let at_death = reader.read(JobKey(7), async move { fs::read(file).unwrap() }).await;
            fs::write(&path, at_death).unwrap();
        }
        let reader = start();
        reader.read(JobKey(7), async {}).await;
        let waiting = tokio::time::timeout(Duration::from_millis(1), reader.read(JobKey(8), pending::<()>())).await;
        assert!(waiting.is_err());
        assert_eq!([start().crashes_of(JobKey(7)), start().crashes_of(JobKey(8))], [3, 0]);
    }

    #[tokio::test]
    async fn large_payloads_take_turns_and_usual_ones_pass_them() {
        let folder = tempfile::tempdir().unwrap();
        let reader = Reader::on(Handle::current(), folder.path());
        let first = reader.room_for(20 << 20).await;
        let mut second = pin!(reader.room_for(20 << 20));
        assert!(futures::poll!(&mut second).is_pending());
        assert!(futures::poll!(pin!(reader.room_for(50_000))).is_ready());
        drop(first);
        assert!(second.await.is_some());
    }

    #[tokio::test]
    async fn a_job_that_blocks_or_panics_while_it_is_read_stops_no_task_and_no_later_job() {
        let folder = tempfile::tempdir().unwrap();
        let reader = Reader::on_own_thread(folder.path()).unwrap();
        let ((began, has_begun), (go, may_go)) = (tokio::sync::oneshot::channel(), std::sync::mpsc::channel());
        let blocking = reader.read(JobKey(1), async move { began.send(()).map(|()| may_go.recv()) });
        let (read, sent) = tokio::join!(blocking, async { has_begun.await.map(|()| go.send(5)) });
        assert_eq!((read, sent), (Ok(Ok(5)), Ok(Ok(()))));
        assert!(contain(reader.read(JobKey(2), async { panic!("planted") })).await.is_err());
        assert_eq!(reader.read(JobKey(3), async { 6 }).await, 6);
    }
}
