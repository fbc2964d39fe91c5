//! Where a runner keeps its caches.

use std::path::PathBuf;

use crate::job::Secret;

/// `[runners.cache]` with `Type = "gcs"`.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    pub name: String,
    /// `Path`, without slashes at its ends; may be empty.
    pub path: String,
    pub shared: bool,
    pub signing_key: SigningKey,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SigningKey {
    File(PathBuf),
    Inline {
        email: String,
        private_key: Secret,
    },
    /// The manager's own credentials.
    Default,
}
