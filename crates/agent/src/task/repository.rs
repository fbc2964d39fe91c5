//! Finds out whether a clone failed because the repository's server was away, and waits for its return.

use std::time::Duration;

use anyhow::anyhow;
use reqwest::{Response, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use spotrunner_job::{Secret, TlsPem};

use super::{
    exit,
    retry::{Kind, persist},
    transfer,
};
use crate::script::GIT_USER;

const ANSWER_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Serialize, Deserialize)]
pub struct Repository {
    pub url: String,
    /// GitLab asks for it even while the repository's storage is down.
    #[serde(default)]
    pub token: Secret,
    pub tls: TlsPem,
    pub patience: Duration,
    /// With no answer at all the fault may be this builder's, and then another is tried at once.
    pub may_move: bool,
}

impl Repository {
    /// Ends with 0 if the server has been there all along.
    pub(super) async fn await_server(&self) -> anyhow::Result<u8> {
        let client = transfer::client(&self.tls)?;
        let url = format!("{}/info/refs?service=git-upload-pack", self.url);
        let mut has_answered = false;
        let ask = async |number| {
            let request = client.get(&url).basic_auth(GIT_USER, Some(self.token.expose())).timeout(ANSWER_DEADLINE);
            let (kind, trouble) = match transfer::send(request).await.inspect(|_| has_answered = true) {
                Ok(answer) if is_away(&answer) => (Kind::Outage, anyhow!("it answered {}", answer.status())),
                // A server that disagrees about certificates is there, and will go on disagreeing.
                Err(error) if !format!("{error:#}").to_lowercase().contains("certificate") => {
                    (if self.may_move && !has_answered { Kind::Other } else { Kind::Outage }, error)
                }
                _ => return Ok(number),
            };
            Err(kind.of(trouble.context("The repository's server cannot be reached")))
        };
        Ok(match persist(self.patience, ask).await {
            Ok(1) => 0,
            Ok(_) => exit::OUTAGE_IS_OVER,
            Err(miss) if miss.kind == Kind::Outage => exit::OUTAGE,
            Err(_) => exit::UNREACHABLE,
        })
    }
}

/// A git server says yes, asks for credentials or refuses in plain text. A page is a proxy's.
fn is_away(answer: &Response) -> bool {
    let is_page = answer.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
    match answer.status().as_u16() {
        300..=399 | 401 => false,
        429 | 500.. => true,
        _ => is_page,
    }
}
