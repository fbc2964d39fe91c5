//! The idle settings in force at a given moment.

use chrono::{DateTime, Utc};

use super::Idle;

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    otherwise: Idle,
}

impl Schedule {
    pub fn constant(idle: Idle) -> Self {
        Self { otherwise: idle }
    }

    pub fn at(&self, _now: DateTime<Utc>) -> Idle {
        self.otherwise
    }
}
