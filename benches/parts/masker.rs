//! Both masks that a job's output passes through, with the default rules for tokens.

use spotrunner_agent::log::{
    secret_mask::{SecretMask, Secrets},
    token_mask::{TokenMask, TokenRules},
};

pub struct Masker {
    secrets: (Secrets, SecretMask),
    tokens: (TokenRules, TokenMask),
}

impl Masker {
    pub fn new(secrets: &[String]) -> Self {
        Self {
            secrets: (Secrets::new(secrets.iter().map(String::as_str)), SecretMask::default()),
            tokens: (TokenRules::new(&[], true), TokenMask::default()),
        }
    }

    pub fn mask(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.tokens.1.mask(&self.tokens.0, self.secrets.1.mask(&self.secrets.0, bytes, false))
    }
}
