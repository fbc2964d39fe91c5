//! Finds out whether a clone failed because the repository's server was away, and waits for its return.

use std::time::Duration;

use anyhow::anyhow;
use reqwest::StatusCode;
use serde::{Deserialize, Serialize};

use super::{
    exit,
    retry::{Kind, persist},
    transfer,
};
use crate::protocol::TlsPem;

const ANSWER_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Serialize, Deserialize)]
pub struct Repository {
    /// Without credentials: a demand for them is answer enough.
    pub url: String,
    pub tls: TlsPem,
    pub patience: Duration,
}

impl Repository {
    /// Ends with 0 if the server has been there all along.
    pub(super) async fn await_server(&self) -> anyhow::Result<u8> {
        let client = transfer::client(&self.tls)?;
        let url = format!("{}/info/refs?service=git-upload-pack", self.url);
        let ask = async |number| {
            let trouble = match transfer::send(client.get(&url).timeout(ANSWER_DEADLINE)).await {
                Ok(answer) if is_away(answer.status()) => anyhow!("it answered {}", answer.status()),
                // A server that disagrees about certificates is there, and will go on disagreeing.
                Err(error) if !format!("{error:#}").to_lowercase().contains("certificate") => error,
                _ => return Ok(number),
            };
            Err(Kind::Outage.of(trouble.context("The repository's server cannot be reached")))
        };
        Ok(match persist(self.patience, ask).await {
            Ok(1) => 0,
            Ok(_) => exit::OUTAGE_IS_OVER,
            Err(_) => exit::OUTAGE,
        })
    }
}

fn is_away(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 502..=504 | 520..)
}
