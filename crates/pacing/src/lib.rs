//! When to make the next call: pauses between retries, and rate limits.

mod backoff;

pub use backoff::Backoff;
