//! The admin token and the read-only one, and the key derived from each that opens only the page.

use std::{fs::File, io::Read, path::Path, sync::RwLock};

use anyhow::{Context, ensure};
use aws_lc_rs::{hmac, rand};
use spotrunner_job::Secret;
use tracing::warn;

const LONGEST_FILE: u64 = 4096;
const PAGE_PURPOSE: &[u8] = b"status page";

/// Only tags are compared, in constant time, so not even the token's length shows.
pub struct AdminToken(RwLock<hmac::Key>);

pub struct Tokens {
    pub(crate) admin: AdminToken,
    pub(crate) read_only: AdminToken,
}

impl Tokens {
    pub const READ_ONLY_FILE: &str = "read-only.token";

    pub fn find(admin: Option<&Path>, read_only: Option<&Path>, state_folder: &Path) -> anyhow::Result<Self> {
        let (admin, usual) = (AdminToken::find(admin, state_folder)?, state_folder.join(Self::READ_ONLY_FILE));
        let read_only = match read_only {
            Some(path) => AdminToken::read(path).context("[spotrunner] read_only_token_file is unusable")?,
            // Jobs must not wait for a token that nobody has asked for.
            None => read_or_make(&usual).or_else(|error| {
                warn!(error = format!("{error:#}"), "There is no read-only token until a reload can read or make it");
                random_token().map(Secret::from)
            })?,
        };
        ensure!(admin != read_only, "the read-only token is the admin token; give it another, or remove its file");
        Ok(Self { admin: AdminToken::new(&admin), read_only: AdminToken::new(&read_only) })
    }

    pub fn replace(&self, new: Self) {
        for (old, new) in [(&self.admin, new.admin), (&self.read_only, new.read_only)] {
            *old.0.write().expect("nothing panics under this lock") = new.0.into_inner().expect("it was never locked");
        }
    }

    pub(crate) fn either(&self, is_meant: impl Fn(&AdminToken) -> bool) -> Option<&AdminToken> {
        [&self.admin, &self.read_only].into_iter().find(|token| is_meant(token))
    }
}

impl AdminToken {
    pub const DEFAULT_FILE: &str = "admin.token";

    pub fn new(token: &Secret) -> Self {
        Self(RwLock::new(key(token.expose())))
    }

    /// Reads `named`, or else the state folder's file, which is made if it is missing.
    pub fn find(named: Option<&Path>, state_folder: &Path) -> anyhow::Result<Secret> {
        if let Some(path) = named {
            return Self::read(path).context("[spotrunner] admin_token_file is unusable");
        }
        read_or_make(&state_folder.join(Self::DEFAULT_FILE))
    }

    pub fn read(path: &Path) -> anyhow::Result<Secret> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut bytes));
        let length = read.with_context(|| format!("cannot read {}", path.display()))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let token = text.trim();
        ensure!(
            !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()) && (length as u64) < LONGEST_FILE,
            "{} must hold one word of ASCII, under {LONGEST_FILE} bytes. `openssl rand -hex 32` makes a good one",
            path.display()
        );
        Ok(token.into())
    }

    pub(crate) fn is(&self, offered: &str) -> bool {
        self.opens_page(&Self::new(&offered.into()).page_key())
    }

    /// Fit for a link or a cookie, which a browser sends to every port of a host: it gives no way to the token.
    pub fn page_key(&self) -> String {
        hex::encode(hmac::sign(&self.0.read().expect("nothing panics under this lock"), PAGE_PURPOSE))
    }

    pub(crate) fn opens_page(&self, offered: &str) -> bool {
        let key = self.0.read().expect("nothing panics under this lock");
        hex::decode(offered).is_ok_and(|tag| hmac::verify(&key, PAGE_PURPOSE, &tag).is_ok())
    }
}

/// Hashed first, since HMAC pads a short key with zeros, and so would take `token\0` for `token`.
fn key(token: &str) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, token.as_bytes()).as_ref())
}

fn read_or_make(path: &Path) -> anyhow::Result<Secret> {
    if !path.exists() {
        let written = spotrunner_files::write_secret(path, format!("{}\n", random_token()?).as_bytes());
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    AdminToken::read(path)
}

fn random_token() -> anyhow::Result<String> {
    let mut random = [0; 32];
    rand::fill(&mut random).ok().context("the system gives no random numbers")?;
    Ok(hex::encode(random))
}
