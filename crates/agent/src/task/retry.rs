//! Tries a transfer again: for as long as a short outage lasts, if the server is away.

use std::{io, time::Duration};

use tokio::time::{Instant, sleep};

use super::Console;
use crate::log::LogWriter;

const FEWEST_TRIES: u32 = 3;
const LONGEST_PAUSE_SECONDS: u32 = 5;

/// A failed try.
pub(super) struct Miss {
    pub kind: Kind,
    pub error: anyhow::Error,
    /// As the server asked.
    pub pause: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// The server did not answer, something else answered in its place, or it said "later".
    Outage,
    /// The server's own final word.
    Refusal,
    Other,
}

impl Kind {
    pub fn of(self, error: impl Into<anyhow::Error>) -> Miss {
        Miss { kind: self, error: error.into(), pause: None }
    }
}

/// The network's errors come wrapped, so a bare I/O error is the disk's.
impl<E: Into<anyhow::Error>> From<E> for Miss {
    fn from(error: E) -> Self {
        let error = error.into();
        if error.is::<io::Error>() { Kind::Other } else { Kind::Outage }.of(error)
    }
}

impl Miss {
    pub fn context(self, context: String) -> Self {
        Self { error: self.error.context(context), ..self }
    }
}

/// `patience` counts from the first failure. `attempt` is told its number, from 1.
pub(super) async fn persist<T>(
    patience: Duration,
    mut attempt: impl AsyncFnMut(u32) -> Result<T, Miss>,
) -> Result<T, Miss> {
    let (mut number, mut first_failure) = (1, None);
    loop {
        let miss = match attempt(number).await {
            Ok(value) => return Ok(value),
            Err(miss) => miss,
        };
        let may_pass = miss.kind == Kind::Outage && first_failure.get_or_insert_with(Instant::now).elapsed() < patience;
        if miss.kind == Kind::Refusal || number >= FEWEST_TRIES && !may_pass {
            return Err(miss);
        }
        Console.warning(format_args!("{:#}. Trying again.", miss.error));
        sleep(miss.pause.unwrap_or(Duration::from_secs(number.min(LONGEST_PAUSE_SECONDS).into()))).await;
        number += 1;
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;
    use crate::task::OUTAGE_SECONDS;

    /// How the transfer ended, and after how many seconds.
    async fn against(kind: Kind, lasting_seconds: u64) -> (Result<(), Kind>, u64) {
        let began = Instant::now();
        let attempt = async |_| match began.elapsed().as_secs() < lasting_seconds {
            true => Err(kind.of(anyhow!("trouble"))),
            false => Ok(()),
        };
        let result = persist(Duration::from_secs(OUTAGE_SECONDS), attempt).await;
        (result.map_err(|miss| miss.kind), began.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_outage_is_waited_out_and_not_for_ever() {
        assert_eq!(against(Kind::Outage, 62).await, (Ok(()), 65));
        assert_eq!(against(Kind::Outage, 3600).await, (Err(Kind::Outage), 90));
        assert_eq!(against(Kind::Other, 62).await, (Err(Kind::Other), 3));
        assert_eq!(against(Kind::Refusal, 62).await, (Err(Kind::Refusal), 0));
    }
}
