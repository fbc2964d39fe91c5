//! Keeps the manager's resident memory down to what it uses.

/// Gives each large block pages of its own, so that it costs nothing once freed, as an upload's buffers soon are.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    for (setting, value) in [(libc::M_MMAP_THRESHOLD, 32 * 1024), (libc::M_TOP_PAD, 0), (libc::M_ARENA_MAX, 1)] {
        // SAFETY: no other thread has been started yet.
        unsafe { libc::mallopt(setting, value) };
    }
}
