//! What the manager says of itself without being asked, so that it can be read even while its loop is stuck.

use std::{sync::Mutex, time::Duration};

use spotrunner_status::{Configuration, EventLog, Problems};
use tokio::time::Instant;

/// The loop turns every second.
const STUCK_AFTER: Duration = Duration::from_secs(30);

pub struct Health {
    /// When the loop last turned and whether it was ready, or since when it has been awaited.
    beat: Mutex<(Instant, Option<Result<(), String>>)>,
    configuration: Mutex<Configuration>,
    pub problems: Problems,
    pub events: EventLog,
}

impl Default for Health {
    fn default() -> Self {
        Self::new(EventLog::default())
    }
}

impl Health {
    pub fn new(events: EventLog) -> Self {
        let (configuration, problems) = Default::default();
        Self { beat: Mutex::new((Instant::now(), None)), configuration, problems, events }
    }

    pub(crate) fn beat(&self, readiness: Result<(), String>) {
        *self.beat.lock().expect("nothing panics under this lock") = (Instant::now(), Some(readiness));
    }

    pub fn liveness(&self) -> Result<(), String> {
        match self.beat.lock().expect("nothing panics under this lock").0.elapsed() {
            quiet if quiet > STUCK_AFTER => Err(format!("the manager's loop has not turned for {} s", quiet.as_secs())),
            _ => Ok(()),
        }
    }

    pub fn has_started(&self) -> Result<(), String> {
        self.last_word().map(drop)
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.last_word()?
    }

    pub fn configuration(&self) -> Configuration {
        self.configuration.lock().expect("nothing panics under this lock").clone()
    }

    pub fn set_configuration(&self, configuration: Configuration) {
        *self.configuration.lock().expect("nothing panics under this lock") = configuration;
    }

    fn last_word(&self) -> Result<Result<(), String>, String> {
        self.liveness()?;
        self.beat.lock().expect("nothing panics under this lock").1.clone().ok_or_else(|| "starting".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_stuck_loop_is_unhealthy() {
        let health = Health::default();
        assert_eq!((health.liveness(), health.has_started()), (Ok(()), Err("starting".into())));
        health.beat(Err("draining".into()));
        tokio::time::advance(STUCK_AFTER).await;
        assert_eq!(
            (health.liveness(), health.has_started(), health.readiness()),
            (Ok(()), Ok(()), Err("draining".into()))
        );
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(health.liveness(), Err("the manager's loop has not turned for 31 s".into()));
    }
}
