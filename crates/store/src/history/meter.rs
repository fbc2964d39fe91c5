//! Cuts a builder's life into spans, from the changes to its record. Each moment is given out once, in equal shares to
//! the jobs that held it.

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::BuilderEntry;
use crate::{BootPhase, BuilderEnd, BuilderRecord, Claim, EndKind, Occupant};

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
    Busy(User),
    /// By two jobs or more.
    Shared(Vec<User>),
    Deleting,
    /// There is no VM, or it does not run.
    Off,
}

#[derive(Clone, Serialize, Deserialize)]
struct User {
    claim: Claim,
    project: String,
    #[serde(default)]
    job: String,
}

impl State {
    fn used_by(mut users: Vec<User>) -> Self {
        match users.len() {
            0 => Self::Idle,
            1 => Self::Busy(users.remove(0)),
            _ => Self::Shared(users),
        }
    }

    fn users(&self) -> &[User] {
        match self {
            Self::Busy(user) => std::slice::from_ref(user),
            Self::Shared(users) => users,
            _ => &[],
        }
    }
}

/// One of `count` equal parts.
#[derive(Clone, Copy)]
pub struct Share {
    place: i64,
    count: i64,
}

impl Share {
    /// The parts add up to the whole, whatever the remainder.
    pub fn of(self, whole: i64) -> i64 {
        whole * (self.place + 1) / self.count - whole * self.place / self.count
    }
}

pub struct Span {
    pub share: Share,
    pub from: DateTime<Utc>,
    pub to: DateTime<Utc>,
    pub purpose: Purpose,
    /// Empty unless it was spent on a job.
    pub project: String,
    pub job: String,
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
            spans.extend(self.turn(State::Idle, record.idle_since));
            self.entry.ready_at = Some(self.since);
        }
        let is_there = |user: &User| record.occupants.iter().any(|occupant| occupant.claim == user.claim);
        if !self.state.users().is_empty() && !self.state.users().iter().any(is_there) {
            spans.extend(self.turn(State::Idle, record.idle_since));
        }
        let is_in_service = matches!(self.state, State::Idle | State::Busy(_) | State::Shared(_));
        if is_in_service && !self.state.users().iter().map(|it| it.claim).eq(record.occupants.iter().map(|it| it.claim))
        {
            let by_id = || format!("project {}", record.last_project.map_or(0, |id| id.0));
            let user = |it: &Occupant| User {
                claim: it.claim,
                project: it.project.clone().unwrap_or_else(by_id),
                job: it.name.clone(),
            };
            spans.extend(self.turn(State::used_by(record.occupants.iter().map(user).collect()), now));
        }
        if let Some(end) = record.end.as_ref().filter(|_| self.entry.ending.is_none()) {
            spans.extend(self.lose(end, record));
        }
        spans
    }

    /// The last spans of a builder that is gone, or the open ones of a builder that lives.
    pub fn stop(&mut self, now: DateTime<Utc>, absence: Option<Absence>) -> Vec<Span> {
        self.entry.ended_at = Some(now.max(self.since));
        let unwatched = absence.filter(|_| matches!(self.state, State::Deleting));
        let end = unwatched.map_or(now, |absence| now.min(absence.from.max(self.since) + DELETION));
        self.turn(State::Off, end)
    }

    fn lose(&mut self, end: &BuilderEnd, record: &BuilderRecord) -> Vec<Span> {
        self.entry.ending = Some(end.kind);
        let is_idle = matches!(self.state, State::Idle);
        match end.kind {
            // The cloud made no VM.
            EndKind::SoldOut | EndKind::OverQuota | EndKind::Rejected => self.turn(State::Off, self.since),
            EndKind::Preempted => {
                let has_finished = |claim| record.occupants.iter().any(|it| Some(it.claim) == claim && it.has_finished);
                self.turn_losing(State::Off, end.at, |claim| !is_idle && !has_finished(claim))
            }
            EndKind::Vanished => self.turn(State::Off, end.at),
            _ => {
                let spans = self.turn(State::Deleting, end.at);
                self.since = self.since.max(end.at);
                spans
            }
        }
    }

    fn turn(&mut self, next: State, at: DateTime<Utc>) -> Vec<Span> {
        self.turn_losing(next, at, |_| false)
    }

    /// `since` never goes back, whatever the clock does.
    fn turn_losing(&mut self, next: State, at: DateTime<Utc>, is_lost: impl Fn(Option<Claim>) -> bool) -> Vec<Span> {
        let (from, to) = (self.since, at.min(self.ends_at).max(self.since));
        let (state, entry) = (std::mem::replace(&mut self.state, next), &mut self.entry);
        self.since = to;
        let count = state.users().len().max(1);
        let share_out = |place| {
            let user: Option<&User> = state.users().get(place);
            let (total, purpose) = match state {
                State::Off => return None,
                _ if is_lost(user.map(|user| user.claim)) => (&mut entry.lost, Purpose::Lost),
                State::Booting => (&mut entry.booting, Purpose::Booting),
                State::Idle => (&mut entry.idle, Purpose::Idle),
                State::Busy(_) | State::Shared(_) => (&mut entry.busy, Purpose::Busy),
                // A failed boot costs until its VM is gone.
                State::Deleting if entry.ready_at.is_none() && !entry.booting.is_zero() => {
                    (&mut entry.deleting, Purpose::Booting)
                }
                State::Deleting => (&mut entry.deleting, Purpose::Idle),
            };
            *total += (to - from).to_std().unwrap_or_default() / count as u32;
            let (project, job) = user.map(|user| (user.project.clone(), user.job.clone())).unwrap_or_default();
            let share = Share { place: place as i64, count: count as i64 };
            (to > from).then_some(Span { share, from, to, purpose, project, job })
        };
        (0..count).filter_map(share_out).collect()
    }
}
