//! Keeps the manager's resident memory down to what it uses.

use std::time::Duration;

/// By now the builders are adopted and the first requests made.
const START_UP: Duration = Duration::from_secs(2);
/// The largest that Linux uses on a supported processor.
const PAGE_BYTES: usize = 64 * 1024;

unsafe extern "C" {
    /// The linker's marks for the program's first byte, and the end of its code.
    safe static __ehdr_start: u8;
    safe static etext: u8;
}

/// Gives each large block pages of its own, so that it costs only those that it touches, and none once freed.
/// An SSH session has four queues of 19 kB that stay nearly empty, and an upload's buffers are soon gone.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_MMAP_THRESHOLD, 16 * 1024), (libc::M_TOP_PAD, 0), (libc::M_ARENA_MAX, 1)] {
        // SAFETY: no other thread has been started yet.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// The kernel maps a program 64 KiB at a time, so reading the flags and the config leaves half of it resident.
/// Pages that are unmapped are the first to be reclaimed, and come back if they are used again.
pub async fn release_start_up_code() {
    tokio::time::sleep(START_UP).await;
    let start = &raw const __ehdr_start;
    let length = ((&raw const etext).addr() - start.addr()) / PAGE_BYTES * PAGE_BYTES;
    // SAFETY: nothing before `etext` is ever written, so the file holds the same bytes.
    unsafe { libc::madvise(start.cast_mut().cast(), length, libc::MADV_DONTNEED) };
}
