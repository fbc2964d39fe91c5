//! One job in flight, as the loop sees it.

use std::{sync::Arc, time::Duration};

use spotrunner_pool::{RunnerId, WaitingJob};
use spotrunner_status::JobState;
use spotrunner_store::Slot;
use tokio::{task::AbortHandle, time::Instant};

use crate::{
    event::{HostRequest, Offered},
    taken_job::TakenJob,
};

/// After this a result that GitLab will not take stops counting, so that one outage does not stall other runners.
const REPORTING_ALLOWANCE: Duration = Duration::from_secs(10);

pub struct TrackedJob {
    pub taken: Arc<TakenJob>,
    pub runner_id: RunnerId,
    pub(super) task: AbortHandle,
    pub needs: WaitingJob,
    pub standing: Standing,
    pub(super) slot: Option<Slot>,
}

pub enum Standing {
    /// Its supervisor has yet to ask for a host.
    Taken {
        has_host: bool,
    },
    Waiting(HostRequest),
    Running,
    Reporting {
        since: Instant,
    },
}

impl TrackedJob {
    /// Whether it counts towards `concurrent` and `limit`.
    pub fn is_counted(&self) -> bool {
        !matches!(self.standing, Standing::Reporting { since } if since.elapsed() > REPORTING_ALLOWANCE)
    }

    /// It will need a builder that the planner does not know of yet.
    pub fn is_unplanned(&self) -> bool {
        match &self.standing {
            Standing::Taken { has_host } => !has_host,
            Standing::Waiting(request) => request.is_rerun,
            _ => false,
        }
    }

    pub fn request(&self) -> Option<&HostRequest> {
        if let Standing::Waiting(request) = &self.standing { Some(request) } else { None }
    }

    pub fn shown_state(&self) -> JobState {
        match self.standing {
            Standing::Taken { has_host: false } | Standing::Waiting(_) => JobState::Waiting,
            Standing::Taken { has_host: true } | Standing::Running => JobState::Running,
            Standing::Reporting { .. } => JobState::Reporting,
        }
    }

    /// Ends the wait.
    pub fn offer(&mut self, offered: Offered) {
        if let Standing::Waiting(request) = std::mem::replace(&mut self.standing, Standing::Running) {
            // A supervisor that has given up says so next, which frees what it was offered.
            let _ = request.reply.send(offered);
        }
    }
}
