//! The messages. The manager opens any number of connections; each starts with the agent's `Hello`.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use spotrunner_job::{Assignment, Outcome, Preparation, WantedImage};
use spotrunner_sizing::Usage;

use crate::{HostStep, Progress};

/// Raised only by a change that the other side could not skip. A manager refuses any other.
pub const VERSION: u32 = 1;
/// The agent sends something on every connection at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(3);
/// How long the agent gathers a talkative job's lines. Each frame wakes the manager, whatever its size.
pub const LOG_PAUSE: Duration = Duration::from_secs(1);
/// The same while nobody watches the log. Its frames then come just in time to stand in for heartbeats.
pub const UNWATCHED_LOG_PAUSE: Duration = Duration::from_millis(2800);

/// One attempt at one job. An agent holds at most one, unless it was prepared with more slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub job: u64,
    pub attempt: u32,
}

/// A step that must never happen twice, so the agent asks first and the manager records its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    Script,
    Uploads,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cancel {
    /// Stop the script, then run `after_script` and the on-failure uploads.
    Graceful,
    Abort,
}

/// Every message is safe to repeat.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToAgent {
    /// Make the builder fit for jobs. Answered by `Ready` or `NotReady`.
    Prepare {
        preparation: Box<Preparation>,
    },
    /// Begin the run unless it has begun already. Has no answer; `Attach` follows it.
    /// An agent with one slot first ends the run that it holds. One with more leaves the others alone.
    Start {
        run: RunId,
        assignment: Box<Assignment>,
        /// Its `manager_roots` are left out, since they are those that `Hello` named.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_held_roots: bool,
    },
    /// Send this connection the run's log from `offset`, any open `Ask`, and at last `Finished`.
    /// Answered by `NoSuchRun` if the agent does not hold the run.
    Attach {
        run: RunId,
        offset: u64,
    },
    /// Whether someone watches the log that this connection follows, as is taken for granted at first. Has no answer.
    Watched {
        is_watched: bool,
    },
    Grant {
        run: RunId,
        grant: Grant,
    },
    Cancel {
        run: RunId,
        how: Cancel,
    },
    /// Abort the run that the agent holds, if any, clean up after it and wipe its spool.
    /// Answered by `Ready` or `NotReady`; an agent started with `--once` then exits.
    ///
    /// An agent with several slots ends only the run that is named, may have many of these under way, and answers
    /// each with `Released`.
    Release {
        /// The run that is meant. Once that is released, a copy that was delayed leaves a later run alone.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        run: Option<RunId>,
    },
    /// Pull these images, in order, until a job comes. Has no answer.
    Warm {
        images: Vec<WantedImage>,
    },
    /// A job that waits for this builder needs these. Pull them side by side as soon as Docker is ready, in place of
    /// any that were expected before. Has no answer.
    Expect {
        images: Vec<WantedImage>,
    },
    /// For a builder that is to become an image: pull this one into it. Answered by `Pulled`.
    Pull {
        image: WantedImage,
    },
    /// Remove all that is this VM's own from its disk, and stop writing to it. No job runs here afterwards, and one
    /// that has run is a reason to refuse. Answered by `Ready` or `NotReady`.
    Scrub {
        /// Docker's files may then be on another disk than the one that becomes the image.
        has_more_disks: bool,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromAgent {
    Hello {
        protocol: u32,
        /// It can be prepared with several slots.
        #[serde(default)]
        shares: bool,
        /// The checksum of the manager's roots, as it last got them.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        roots: Option<u32>,
    },
    Heartbeat,
    Ready,
    NotReady {
        step: HostStep,
        cause: String,
    },
    /// The run's slot is free. Also the answer for a run that the agent does not hold.
    Released {
        run: RunId,
        /// Why the builder should get no more jobs. Those that it has carry on.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        unfit: Option<String>,
    },
    /// Sent after the log that precedes it.
    Ask {
        run: RunId,
        grant: Grant,
    },
    /// Sent when it changes, and in its last form before `Finished`.
    Progress {
        progress: Progress,
    },
    /// Sent after the whole log. Never sent for a failure once the VM is known to be going down.
    Finished {
        run: RunId,
        outcome: Outcome,
        /// Set only under `Assignment::may_move`: the failure came before the script, and another builder might not
        /// meet it. The log then lacks its last line, and nothing was uploaded. Masked, as in "cannot pull alpine".
        #[serde(default, skip_serializing_if = "Option::is_none")]
        setback: Option<String>,
        /// Set only under `Sizing::may_grow`: it failed for want of the builder's memory. The log lacks its last line.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_outgrown: bool,
        /// Set only under `Assignment::hold`: its containers stay until `Release`, or a little past that time.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_held: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        usage: Option<Box<Usage>>,
    },
    NoSuchRun {
        run: RunId,
    },
    /// The VM is being preempted or shut down. Sent at once on every connection, and after `Hello` on new ones.
    GoingDown {
        /// Only earlier managers read it, and they require it.
        at: DateTime<Utc>,
        preempted: bool,
    },
    /// Google has given a long notice, and `GoingDown` follows when that is over. Sent like `GoingDown`.
    Preempting,
    Pulled {
        name: String,
        /// Its size in bytes, or why it cannot be had.
        result: Result<u64, String>,
        /// False if the image is missing, closed to the login, or too large.
        may_pass: bool,
    },
    /// The builder should get no more jobs. Sent like `GoingDown`.
    Sick {
        cause: String,
    },
    #[serde(other)]
    Unknown,
}
