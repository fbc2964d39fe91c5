//! When a token was obtained, and when it expires.

use chrono::{SubsecRound, Utc};
use spotrunner_config::TokenLife;
use spotrunner_gitlab::IssuedToken;

/// For a token that GitLab has just given or vouched for.
pub fn life_of(grant: &IssuedToken) -> TokenLife {
    TokenLife { obtained_at: Some(Utc::now().trunc_subsecs(0)), expires_at: grant.expires_at }
}
