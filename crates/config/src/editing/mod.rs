//! Rewrites `config.toml`, and keeps the tokens that it cannot take.

pub(crate) mod document;
pub(crate) mod draft;
pub(crate) mod idle_keys;
pub(crate) mod idle_policies;
pub(crate) mod kept_tokens;
pub(crate) mod replacement;
pub(crate) mod roster;
