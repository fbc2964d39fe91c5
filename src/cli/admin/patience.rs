//! Bears with a manager that is restarting.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::admin_client::Failure;

pub const POLL_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_ABSENCE: Duration = Duration::from_secs(120);

pub struct Patience {
    is_hasty: bool,
    absent_since: Option<Instant>,
}

impl Patience {
    pub fn unless(is_hasty: bool) -> Self {
        Self { is_hasty, absent_since: None }
    }

    pub async fn insist<T>(&mut self, ask: impl AsyncFn() -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            match self.bear(ask().await)? {
                Some(answer) => return Ok(answer),
                None => sleep(POLL_INTERVAL).await,
            }
        }
    }

    /// `None` means: ask again.
    pub fn bear<T>(&mut self, answer: Result<T, Failure>) -> Result<Option<T>, Failure> {
        let failure = match answer {
            Ok(answer) => {
                self.absent_since = None;
                return Ok(Some(answer));
            }
            Err(refusal @ (Failure::Refused { status: 400..=428, .. } | Failure::Closed(_))) => return Err(refusal),
            Err(failure) if self.is_hasty => return Err(failure),
            Err(failure) => failure,
        };
        let since = self.absent_since.get_or_insert_with(|| {
            eprintln!("The manager does not answer. Waiting up to {} s for it to return", LONGEST_ABSENCE.as_secs());
            Instant::now()
        });
        if since.elapsed() < LONGEST_ABSENCE { Ok(None) } else { Err(failure) }
    }
}
