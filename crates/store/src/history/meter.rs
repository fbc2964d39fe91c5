//! Cuts a builder's life into spans, from the changes to its record. Each moment goes into one span.

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::BuilderEntry;
use crate::{BootPhase, BuilderEnd, BuilderRecord, Claim, EndKind};

/// How long a deletion that nobody watched is taken to have lasted.
const DELETION: TimeDelta = TimeDelta::minutes(2);
/// A manager that starts finds out within this long which of its builders are gone.
const ROLL_CALL: TimeDelta = TimeDelta::minutes(5);

#[derive(Serialize, Deserialize)]
pub struct Meter {
    pub entry: BuilderEntry,
    state: State,
    /// All time before this has been given out.
    since: DateTime<Utc>,
    /// When Compute Engine ends the VM by itself.
    ends_at: DateTime<Utc>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Booting,
    Idle,
    Busy {
        claim: Claim,
        project: String,
    },
    Deleting,
    /// There is no VM, or it does not run.
    Off,
}

pub struct Span {
    pub from: DateTime<Utc>,
    pub to: DateTime<Utc>,
    pub purpose: Purpose,
    /// Empty unless it was spent on a job.
    pub project: String,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Busy,
    Booting,
    Idle,
    Lost,
}

/// A time without a manager, in which a deletion may have ended unseen.
#[derive(Clone, Copy)]
pub struct Absence {
    pub from: DateTime<Utc>,
}

impl Absence {
    pub fn just_ended(from: DateTime<Utc>, to: DateTime<Utc>, now: DateTime<Utc>) -> Option<Self> {
        (now < to + ROLL_CALL).then_some(Self { from })
    }
}

impl Meter {
    /// A builder that is past its boot has a past that nobody metered, and counts from `now`.
    pub fn start(record: &BuilderRecord, now: DateTime<Utc>) -> Self {
        let entry = BuilderEntry {
            name: record.name.to_string(),
            pool: record.pool.to_string(),
            zone: record.placement.zone.clone(),
            machine_type: record.placement.machine_type.clone(),
            spot: record.placement.spot,
            created_at: record.created_at,
            ..BuilderEntry::default()
        };
        let (state, since) =
            if record.access.is_none() { (State::Booting, record.created_at) } else { (State::Idle, now) };
        Self { entry, state, since, ends_at: record.created_at + record.life }
    }

    /// The spans that the record shows to be over. One write may hold several changes.
    pub fn follow(&mut self, record: &BuilderRecord, now: DateTime<Utc>) -> Vec<Span> {
        let mut spans = Vec::new();
        self.entry.uses = record.uses;
        for (known, phase) in self.entry.phases.iter_mut().zip(BootPhase::ALL) {
            *known = record.notes.boot_phases.get(phase.name()).copied().or(*known);
        }
        if matches!(self.state, State::Booting) && record.access.is_some() {
            spans.extend(self.turn(State::Idle, record.idle_since, false));
            self.entry.ready_at = Some(self.since);
        }
        if matches!(self.state, State::Busy { claim, .. } if record.claim != Some(claim)) {
            spans.extend(self.turn(State::Idle, record.idle_since, false));
        }
        if let (State::Idle, Some(claim)) = (&self.state, record.claim) {
            let by_id = || format!("project {}", record.last_project.map_or(0, |id| id.0));
            let busy = State::Busy { claim, project: record.notes.project.clone().unwrap_or_else(by_id) };
            spans.extend(self.turn(busy, now, false));
        }
        if let Some(end) = record.end.as_ref().filter(|_| self.entry.ending.is_none()) {
            spans.extend(self.lose(end, record));
        }
        spans
    }

    /// The last span of a builder that is gone, or the open one of a builder that lives.
    pub fn stop(&mut self, now: DateTime<Utc>, absence: Option<Absence>) -> Option<Span> {
        self.entry.ended_at = Some(now.max(self.since));
        let unwatched = absence.filter(|_| matches!(self.state, State::Deleting));
        let end = unwatched.map_or(now, |absence| now.min(absence.from.max(self.since) + DELETION));
        self.turn(State::Off, end, false)
    }

    fn lose(&mut self, end: &BuilderEnd, record: &BuilderRecord) -> Option<Span> {
        self.entry.ending = Some(end.kind);
        let is_idle = matches!(self.state, State::Idle);
        match end.kind {
            // The cloud made no VM.
            EndKind::SoldOut | EndKind::OverQuota | EndKind::Rejected => self.turn(State::Off, self.since, false),
            EndKind::Preempted => {
                let has_finished = record.claim.is_some() && record.claim == record.notes.finished;
                self.turn(State::Off, end.at, !is_idle && !has_finished)
            }
            EndKind::Vanished => self.turn(State::Off, end.at, false),
            _ => {
                let span = self.turn(State::Deleting, end.at, false);
                self.since = self.since.max(end.at);
                span
            }
        }
    }

    /// `since` never goes back, whatever the clock does.
    fn turn(&mut self, next: State, at: DateTime<Utc>, is_lost: bool) -> Option<Span> {
        let (from, to) = (self.since, at.min(self.ends_at).max(self.since));
        let (state, entry) = (std::mem::replace(&mut self.state, next), &mut self.entry);
        self.since = to;
        let (total, purpose) = match state {
            State::Off => return None,
            _ if is_lost => (&mut entry.lost, Purpose::Lost),
            State::Booting => (&mut entry.booting, Purpose::Booting),
            State::Idle => (&mut entry.idle, Purpose::Idle),
            State::Busy { .. } => (&mut entry.busy, Purpose::Busy),
            // A failed boot costs until its VM is gone.
            State::Deleting if entry.ready_at.is_none() && !entry.booting.is_zero() => {
                (&mut entry.deleting, Purpose::Booting)
            }
            State::Deleting => (&mut entry.deleting, Purpose::Idle),
        };
        *total += (to - from).to_std().unwrap_or_default();
        let project = if let State::Busy { project, .. } = state { project } else { String::new() };
        (to > from).then_some(Span { from, to, purpose, project })
    }
}
