//! What keeps this manager the same one to GitLab: its system id, and runner tokens that are renewed in time.

mod rotation;
mod system_id;

use chrono::{SubsecRound, Utc};
pub use rotation::{News, Rotation};
pub use system_id::{random_system_id, save_system_id, system_id};

use crate::{config::TokenLife, gitlab::Grant};

/// For a token that GitLab has just given or vouched for.
pub fn life_of(grant: &Grant) -> TokenLife {
    TokenLife { obtained_at: Some(Utc::now().trunc_subsecs(0)), expires_at: grant.expires_at }
}
