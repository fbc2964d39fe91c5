//! Rotated tokens, kept in the state folder because `config.toml` may be read-only or be written again from a template.

use std::{
    fs::{self, DirBuilder},
    io::ErrorKind,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use spotrunner_job::Secret;

use super::replacement::Replacement;
use crate::{Document, Entry, Environment, Runner, Settings, TokenLife, sections::credentials::shorten};

/// Beyond this the middle of a token's ancestry is forgotten; the first is the one that templates hold.
const MOST_ANCESTORS: usize = 50;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeptTokens {
    tokens: Vec<Kept>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Kept {
    /// The SHA-256 of each token before it, oldest first.
    replaces: Vec<String>,
    token: Secret,
    #[serde(flatten)]
    life: TokenLife,
}

impl KeptTokens {
    pub fn file(state_folder: &Path) -> PathBuf {
        state_folder.join("tokens.json")
    }

    pub fn read(state_folder: &Path) -> anyhow::Result<Self> {
        let file = Self::file(state_folder);
        let tokens = match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(error.into()),
            // The parser's message may quote a token.
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(|_| anyhow!("it is damaged; restore or delete it")),
        };
        tokens.with_context(|| format!("cannot read the rotated tokens in {}", file.display()))
    }

    /// Reads, changes and replaces the file, with no other writer in between.
    pub fn change(state_folder: &Path, change: impl FnOnce(&mut Self)) -> anyhow::Result<Self> {
        let file = Self::file(state_folder);
        let cannot_write = || format!("cannot write {}", file.display());
        DirBuilder::new().recursive(true).mode(0o700).create(state_folder).with_context(cannot_write)?;
        let replacement = Replacement::private(&file).with_context(cannot_write)?;
        let mut tokens = Self::read(state_folder)?;
        change(&mut tokens);
        replacement.commit(&serde_json::to_vec_pretty(&tokens)?).with_context(cannot_write)?;
        Ok(tokens)
    }

    /// Safe to repeat.
    pub fn replace(&mut self, old: &Secret, token: Secret, life: TokenLife) {
        let earlier = self.position(old).map(|index| self.tokens.remove(index));
        let mut replaces = earlier.iter().flat_map(|earlier| earlier.replaces.clone()).collect::<Vec<_>>();
        let last = fingerprint(earlier.as_ref().map_or(old, |earlier| &earlier.token));
        if last != fingerprint(&token) {
            replaces.push(last);
        }
        if replaces.len() > MOST_ANCESTORS {
            replaces.remove(1);
        }
        self.tokens.push(Kept { replaces, token, life });
    }

    pub fn forget(&mut self, token: &Secret) {
        self.tokens.retain(|kept| kept.token != *token);
    }

    pub fn life_of(&self, token: &Secret) -> Option<TokenLife> {
        self.successor(token).map(|kept| kept.life)
    }

    pub fn has_replaced(&self, token: &Secret) -> bool {
        self.successor(token).is_some_and(|kept| kept.token != *token)
    }

    pub fn apply(&self, settings: &mut Settings) {
        settings.runners.iter_mut().for_each(|runner| self.apply_to(runner));
    }

    pub fn apply_to(&self, runner: &mut Runner) {
        if let Some(kept) = self.successor(&runner.token) {
            (runner.token, runner.token_life) = (kept.token.clone(), kept.life);
            (runner.short_token, runner.former_tokens) = (shorten(kept.token.expose()), kept.replaces.clone());
        }
    }

    /// The entry with the token that is now in force.
    pub fn current(&self, entry: &Entry) -> Entry {
        match self.successor(&entry.token) {
            Some(kept) => Entry { token: kept.token.clone(), token_life: kept.life, ..entry.clone() },
            None => entry.clone(),
        }
    }

    /// Writes them over the tokens that they replaced, and says how many runners that changed.
    pub fn save_to(&self, config: &Path) -> anyhow::Result<usize> {
        self.save_to_with(config, &crate::variable)
    }

    /// The environment gives the tokens that the file names by variable.
    pub fn save_to_with(&self, config: &Path, environment: Environment<'_>) -> anyhow::Result<usize> {
        let outdated = |document: &Document| -> anyhow::Result<Vec<(usize, Entry)>> {
            let entries = document.entries_with(environment)?.into_iter().enumerate();
            let both = entries.map(|(index, written)| (index, self.current(&written), written));
            Ok(both
                .filter(|(_, now, written)| now.token != written.token)
                .map(|(index, now, _)| (index, now))
                .collect())
        };
        let found = if self.tokens.is_empty() { Vec::new() } else { outdated(&Document::read(config)?)? };
        if found.iter().any(|(_, entry)| !entry.token_is_variable) {
            Document::change(config, |document| {
                let mut literal = outdated(document)?.into_iter().filter(|(_, entry)| !entry.token_is_variable);
                literal.try_for_each(|(index, entry)| document.set_token(index, &entry.token, entry.token_life))
            })?;
        }
        if let Some((_, Entry { name, .. })) = found.iter().find(|(_, entry)| entry.token_is_variable) {
            bail!(
                "the runner {name:?} takes its token from a variable; set that to the new token, which \
                 `spotrunner list --show-tokens` prints where the variable has the old one"
            );
        }
        Ok(found.len())
    }

    fn successor(&self, token: &Secret) -> Option<&Kept> {
        self.tokens.get(self.position(token)?)
    }

    fn position(&self, token: &Secret) -> Option<usize> {
        let wanted = fingerprint(token);
        self.tokens.iter().position(|kept| kept.token == *token || kept.replaces.contains(&wanted))
    }
}

pub(crate) fn fingerprint(token: &Secret) -> String {
    hex::encode(Sha256::digest(token.expose()))
}
