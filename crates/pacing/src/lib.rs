//! When to make the next call: pauses between retries, and rate limits.

mod backoff;
mod rate_limit;

pub use backoff::Backoff;
pub use rate_limit::RateLimit;
