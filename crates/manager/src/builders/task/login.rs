//! Learns a new VM's host key, and logs in. Its guest agent may still be replacing the keys and making the user.

use std::{sync::Arc, time::Duration};

use spotrunner_cloud::{CloudError, HostKeys};
use spotrunner_job::{JobSettings, Preparation};
use spotrunner_link::{Link, LinkError};
use spotrunner_protocol::Access;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    BuilderTask,
    boot::{Failure, failed},
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(240);
/// A VM's guest attributes allow ten queries a minute, and its guest may use eight as it boots. So the manager
/// reads twice in this time, and soon after each other: keys that are not there at once are seldom long in coming.
const ATTRIBUTE_WINDOW: Duration = Duration::from_secs(61);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(900);
/// Added for each VM whose key is awaited, which holds all their reads together under ten a second.
const READ_SPACING: Duration = Duration::from_millis(100);

/// What OpenSSH, from 9.8 on, charges an address for a refused login and for a connection without one.
pub(super) const REFUSAL_PENALTY: Duration = Duration::from_secs(5);
const HANG_UP_PENALTY: Duration = Duration::from_secs(1);
/// It shuts the address out once more than 15 s are owed. This leaves room for a refusal, and for its rounding.
const MOST_OWED: Duration = Duration::from_secs(8);

struct KeySearch {
    found: HostKeys,
    attributes_due: Instant,
    last_read: Option<Instant>,
    console_due: Instant,
}

impl BuilderTask {
    pub(super) async fn install(
        &self,
        mut access: Access,
        job: &JobSettings,
        preparation: &Preparation,
    ) -> Result<(Access, Arc<dyn Link>), Failure> {
        let deadline = self.own_time.now() + LOGIN_TIMEOUT;
        let mut search = KeySearch {
            found: HostKeys::default(),
            attributes_due: Instant::now(),
            last_read: None,
            console_due: Instant::now(),
        };
        // The knock that found the port open is the first debt.
        let (mut paid_at, mut needs_keys) = (Instant::now() + HANG_UP_PENALTY, true);
        let mut unread = None;
        loop {
            let waiting = needs_keys.then(|| self.services.key_waiters.token());
            if needs_keys {
                unread = self.look_for_keys(&mut search).await.err().or(unread);
            }
            access.host_keys.clone_from(&search.found.keys);
            let failure = if access.host_keys.is_empty() {
                failed(
                    "reading its SSH host key",
                    unread.as_ref().map_or("none was published".into(), |error| {
                        format!("none was found, and a read failed: {error}")
                    }),
                    "The image needs Google's guest environment; one past its end of life may not work",
                )
            } else {
                let link = self.services.hosts.vm(&self.record.name, &access);
                let pulls = self.early_pulls(job, preparation).await;
                let Err(error) = link.install(&pulls).await else { return Ok((access, link)) };
                let penalty = if matches!(error, LinkError::LoginRefused) { REFUSAL_PENALTY } else { HANG_UP_PENALTY };
                (paid_at, needs_keys) =
                    (paid_at.max(Instant::now()) + penalty, matches!(error, LinkError::WrongHostKey));
                if matches!(error, LinkError::InstallFailed(_)) {
                    return Err(failure_of(error));
                }
                failure_of(error)
            };
            if self.own_time.now() > deadline {
                return Err(failure);
            }
            let crowd = if waiting.is_some() { self.services.key_waiters.len() } else { 1 };
            sleep(SHORTEST_PAUSE + READ_SPACING * crowd as u32).await;
            if let Some(due) = paid_at.checked_sub(MOST_OWED) {
                sleep_until(due).await;
            }
        }
    }

    /// The attributes come first, since most images fill them before they start sshd. The console has no budget.
    async fn look_for_keys(&self, search: &mut KeySearch) -> Result<(), CloudError> {
        let (cloud, known) = (&self.cloud, search.found.keys.clone());
        let mut of_attributes = Ok(());
        if Instant::now() >= search.attributes_due {
            of_attributes = search.found.read_attributes(cloud, &self.vm).await;
            let now = Instant::now();
            search.attributes_due = now + RETRY_INTERVAL;
            if let Some(before) = of_attributes.is_ok().then(|| search.last_read.replace(now)).flatten() {
                search.attributes_due = search.attributes_due.max(before + ATTRIBUTE_WINDOW);
            }
        }
        if search.found.keys != known || Instant::now() < search.console_due {
            return of_attributes;
        }
        let of_console = search.found.read_console(cloud, &self.vm).await;
        if matches!(of_console, Err(CloudError::Rejected(_))) {
            search.console_due = Instant::now() + ATTRIBUTE_WINDOW;
        }
        of_attributes.and(of_console)
    }
}

fn failure_of(error: LinkError) -> Failure {
    let (step, likely) = match error {
        LinkError::InstallFailed(_) => (
            "starting the agent",
            "The image must be for the machine type's processor, with gzip and passwordless sudo",
        ),
        LinkError::WrongHostKey => {
            ("checking its SSH host key", "Something else answers at its address, or the image replaces its keys")
        }
        _ => ("logging in", "Most likely a policy enforces OS Login, or the image lacks Google's guest agent"),
    };
    failed(step, error, likely)
}
