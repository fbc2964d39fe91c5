//! A builder's state, and every way in which it may change. No I/O and no clock.

use chrono::{DateTime, Utc};
use spotrunner_pool::{Removal, State};
use spotrunner_status as status;
use spotrunner_store::BuilderRecord;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lifecycle {
    pub life: Life,
    pub occupancy: Occupancy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Life {
    /// `stalled` means that the cloud does not answer.
    Ordered {
        stalled: bool,
    },
    Booting,
    /// It was ready before the manager's restart, and has not answered since.
    Adopting,
    Ready,
    Unreachable {
        since: Instant,
    },
    Deleting(Deletion),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deletion {
    pub was_created: bool,
    pub removal: Removal,
    pub is_failing: bool,
    /// The cloud says that the VM runs no more.
    pub is_halted: bool,
}

/// Follows from the builder's occupants.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Occupancy {
    Free,
    /// At least one job.
    Running,
    CleaningUp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    Stalled,
    Created,
    Booted,
    Answered,
    FellSilent(Instant),
    Ended,
    Removal(Removal),
    DeleteFailing,
    Halted,
}

impl Deletion {
    fn asked(was_created: bool) -> Self {
        Self { was_created, removal: Removal::Asked, is_failing: false, is_halted: false }
    }
}

impl Life {
    /// For a new record, or one from before a restart.
    pub fn of(record: &BuilderRecord) -> Self {
        match (&record.end, &record.access) {
            (Some(_), access) => Life::Deleting(Deletion::asked(access.is_some())),
            (None, Some(_)) => Life::Adopting,
            (None, None) => Life::Ordered { stalled: false },
        }
    }
}

impl Lifecycle {
    /// `None` if the transition is not legal in this state.
    pub fn after(self, transition: Transition) -> Option<Self> {
        use Life::*;
        use Transition as T;
        let life = match (self.life, transition) {
            (Ordered { .. }, T::Stalled) => Ordered { stalled: true },
            (Ordered { .. }, T::Created) => Booting,
            (Booting, T::Booted) | (Adopting | Unreachable { .. }, T::Answered) => Ready,
            (Adopting | Ready | Unreachable { .. }, T::FellSilent(since)) => Unreachable { since },

            (Deleting(it), T::Removal(removal)) => Deleting(Deletion { removal, ..it }),
            (Deleting(it), T::DeleteFailing) => Deleting(Deletion { is_failing: true, ..it }),
            (Deleting(it), T::Halted) => Deleting(Deletion { is_halted: true, ..it }),
            // Its task's earlier news may still be on the way.
            (Deleting(it), T::Created) => Deleting(Deletion { was_created: true, ..it }),
            (Deleting(_), T::Stalled | T::Booted | T::Answered | T::FellSilent(_) | T::Ended) => self.life,
            (_, T::Ended) => Deleting(Deletion::asked(self.was_created())),
            _ => return None,
        };
        Some(Self { life, ..self })
    }

    pub fn deletion(self) -> Option<Deletion> {
        if let Life::Deleting(deletion) = self.life { Some(deletion) } else { None }
    }

    pub fn was_created(self) -> bool {
        self.deletion().map_or(!matches!(self.life, Life::Ordered { .. }), |deletion| deletion.was_created)
    }

    /// Its task listens for its heartbeat.
    pub fn is_watched(self) -> bool {
        matches!(self.life, Life::Adopting | Life::Ready | Life::Unreachable { .. })
    }

    pub fn for_planner(self, idle_since: DateTime<Utc>) -> State {
        match (self.life, self.occupancy) {
            (Life::Deleting(deletion), _) => State::Deleting(deletion.removal),
            (_, Occupancy::Running) => State::Busy,
            (Life::Ordered { stalled }, _) => State::Ordered { stalled },
            (Life::Booting, _) => State::Booting,
            (Life::Unreachable { .. }, _) => State::Unreachable,
            (Life::Ready, Occupancy::Free) => State::Idle { since: idle_since },
            (Life::Ready | Life::Adopting, _) => State::Settling,
        }
    }

    pub fn for_operator(self) -> status::BuilderState {
        use status::BuilderState as Shown;
        match self.for_planner(DateTime::default()) {
            _ if self.deletion().is_some_and(|deletion| deletion.is_failing) => Shown::DeleteStuck,
            State::Ordered { .. } | State::Booting => Shown::Booting,
            State::Idle { .. } => Shown::Idle,
            State::Busy | State::Settling => Shown::Busy,
            State::Unreachable => Shown::Unreachable,
            State::Deleting(Removal::Stuck) => Shown::DeleteStuck,
            State::Deleting(_) => Shown::Deleting,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::{Debug, Write};

    use super::{Transition as T, *};

    /// Without its fields.
    fn name(value: impl Debug) -> String {
        format!("{value:?}").chars().take_while(char::is_ascii_alphabetic).collect()
    }

    fn brief(state: Lifecycle) -> String {
        let details = match state.life {
            Life::Ordered { stalled: true } => " (stalled)".into(),
            Life::Deleting(Deletion { was_created, removal, is_failing, is_halted }) => {
                let flags = [(!was_created, ", never created"), (is_failing, ", failing"), (is_halted, ", halted")];
                format!(" ({removal:?}{})", flags.map(|(is_set, text)| if is_set { text } else { "" }).concat())
            }
            _ => String::new(),
        };
        format!("{}{details}, {:?}", name(state.life), state.occupancy)
    }

    /// Every state that a new or adopted builder can reach, with its views and its legal transitions.
    #[test]
    fn transitions() {
        let transitions = [
            T::Stalled,
            T::Created,
            T::Booted,
            T::Answered,
            T::FellSilent(Instant::now()),
            T::Ended,
            T::Removal(Removal::Stuck),
            T::Removal(Removal::Accepted),
            T::DeleteFailing,
            T::Halted,
        ];
        let mut states = [
            (Life::Ordered { stalled: false }, Occupancy::Free),
            (Life::Adopting, Occupancy::Free),
            (Life::Adopting, Occupancy::Running),
            (Life::Adopting, Occupancy::CleaningUp),
        ]
        .map(|(life, occupancy)| Lifecycle { life, occupancy })
        .to_vec();
        let (mut table, mut index) = (String::new(), 0);
        while let Some(&state) = states.get(index) {
            let (planned, shown) = (state.for_planner(DateTime::default()), state.for_operator());
            writeln!(table, "{}: planned as {}, shown as {shown:?}", brief(state), name(planned)).unwrap();
            for (transition, next) in transitions.iter().filter_map(|it| Some((it, state.after(*it)?))) {
                writeln!(table, "    {} -> {}", name(transition), brief(next)).unwrap();
                // The details of a deletion change no transition.
                let is_new = !states.contains(&next) && (state.deletion().is_none() || next.life == state.life);
                states.extend(is_new.then_some(next));
            }
            index += 1;
        }
        insta::assert_snapshot!(table);
    }
}
