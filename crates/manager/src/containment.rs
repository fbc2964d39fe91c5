//! Keeps a panic within the job that it came from. Any other leaves the manager in an unknown state.

use std::{panic::AssertUnwindSafe, thread};

use futures::FutureExt;

tokio::task_local! {
    static IN_A_JOB: ();
}

/// An `async fn` would hold room for the work twice.
pub fn contain<T>(work: impl Future<Output = T>) -> impl Future<Output = thread::Result<T>> {
    IN_A_JOB.scope((), AssertUnwindSafe(work).catch_unwind())
}

/// For a panic hook: whether this panic will cost one job and no more.
pub fn is_panic_contained() -> bool {
    IN_A_JOB.try_with(|()| ()).is_ok()
}
