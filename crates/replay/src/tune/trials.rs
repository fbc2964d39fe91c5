//! Replays candidates on one part of the history, each only once.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use super::{Candidate, Question, Stage};
use crate::{Figures, HOUR, Millis, ReplayError, TracedJob, replay};

#[derive(Debug)]
pub struct Trial {
    pub candidate: Candidate,
    pub figures: Figures,
    /// The mean of the jobs' penalties.
    pub(super) penalty: f64,
    /// The same, with a margin for chance.
    pub(super) outlook: f64,
    /// For each hour from the first arrival's to the last one's.
    pub(super) hours: Vec<Toll>,
}

/// What some stretch of time cost.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Toll {
    pub jobs: f64,
    pub penalty: f64,
    pub spare_hours: f64,
}

pub(super) struct Trials<'a> {
    pub jobs: &'a [TracedJob],
    pub question: &'a Question<'a>,
    done: Mutex<BTreeMap<Candidate, Arc<Trial>>>,
    stage: Mutex<Stage>,
}

pub(super) type Tried = Result<Arc<Trial>, ReplayError>;

impl Trial {
    pub(super) fn cost(&self) -> f64 {
        self.figures.spare_vm_hours
    }
}

impl std::ops::AddAssign for Toll {
    fn add_assign(&mut self, other: Self) {
        self.jobs += other.jobs;
        self.penalty += other.penalty;
        self.spare_hours += other.spare_hours;
    }
}

impl<'a> Trials<'a> {
    pub fn new(jobs: &'a [TracedJob], question: &'a Question<'a>, stage: Stage) -> Self {
        Self { jobs, question, done: Mutex::default(), stage: Mutex::new(stage) }
    }

    pub fn enter(&self, stage: Stage) {
        *lock(&self.stage) = stage;
    }

    /// So large that the search takes bigger steps, to end in good time.
    pub fn is_large(&self) -> bool {
        self.question.trace.jobs().len() > 30_000
    }

    pub fn first_hour(&self) -> Millis {
        self.jobs[0].queued_at - self.jobs[0].queued_at.rem_euclid(HOUR)
    }

    pub fn run(&self, candidate: Candidate) -> Tried {
        if let Some(trial) = lock(&self.done).get(&candidate) {
            return Ok(trial.clone());
        }
        let Question { setup, conditions, target, zone, progress, .. } = self.question;
        let outcome = replay(self.jobs, &setup.with_schedule(&candidate.schedule(*zone)), *conditions)?;
        let hour_of = |moment: Millis| ((moment - self.first_hour()) / HOUR) as usize;
        let mut hours = vec![Toll::default(); hour_of(self.jobs[self.jobs.len() - 1].queued_at) + 1];
        for (job, wait) in self.jobs.iter().zip(&outcome.waits) {
            hours[hour_of(job.queued_at)] += Toll { jobs: 1.0, penalty: target.penalty(*wait), spare_hours: 0.0 };
        }
        let (timeline, last) = (&outcome.timeline, hours.len() - 1);
        for (index, slice) in timeline.slices.iter().enumerate() {
            let hour = hour_of(timeline.start + index as Millis * timeline.width).min(last);
            hours[hour].spare_hours += slice.spare() as f64 / HOUR as f64;
        }
        let penalty = hours.iter().map(|hour| hour.penalty).sum::<f64>() / self.jobs.len() as f64;
        let (figures, outlook) = (outcome.figures(), target.outlook(penalty, &hours));
        let trial = Arc::new(Trial { candidate: candidate.clone(), figures, penalty, outlook, hours });
        lock(&self.done).insert(candidate, trial.clone());
        progress(*lock(&self.stage));
        Ok(trial)
    }

    /// Those without a schedule, in order of `IdleCount`, then of `IdleTime`.
    pub fn fixed(&self) -> Vec<Arc<Trial>> {
        lock(&self.done).values().filter(|trial| trial.candidate.periods.is_empty()).cloned().collect()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under this lock")
}
