//! What the manager's loop says of itself.

use std::{sync::Mutex, time::Duration};

use tokio::time::Instant;

/// The loop turns every second.
const STUCK_AFTER: Duration = Duration::from_secs(30);

pub struct Health(Mutex<(Instant, Result<(), String>)>);

impl Default for Health {
    fn default() -> Self {
        Self(Mutex::new((Instant::now(), Err("starting".into()))))
    }
}

impl Health {
    pub(super) fn beat(&self, readiness: Result<(), String>) {
        *self.0.lock().expect("nothing panics under this lock") = (Instant::now(), readiness);
    }

    pub fn liveness(&self) -> Result<(), String> {
        match self.0.lock().expect("nothing panics under this lock").0.elapsed() {
            quiet if quiet > STUCK_AFTER => Err(format!("the manager's loop has not turned for {} s", quiet.as_secs())),
            _ => Ok(()),
        }
    }

    pub fn readiness(&self) -> Result<(), String> {
        self.liveness()?;
        self.0.lock().expect("nothing panics under this lock").1.clone()
    }
}
