//! Every runner of a file as GitLab knows it, whatever its executor and whatever else is wrong with the file.

use std::path::Path;

use spotrunner_gitlab::Server;
use spotrunner_job::Secret;

use crate::{ConfigError, Environment, TokenLife, read_with, reader::table::Table, sections::credentials};

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: String,
    pub executor: String,
    /// GitLab's number for the runner.
    pub id: Option<i64>,
    pub server: Server,
    pub token: Secret,
    pub token_life: TokenLife,
    /// The file has `$NAME` in place of the token.
    pub token_is_variable: bool,
}

impl Entry {
    /// Enough of the token to find the runner in GitLab, and never all of it.
    pub fn short_token(&self) -> String {
        let token = self.token.expose();
        credentials::shorten(token).chars().take(token.len() / 2).collect()
    }
}

/// In the file's order, one for each `[[runners]]`.
pub(crate) fn read(text: &str, path: &Path, environment: Environment<'_>) -> Result<Vec<Entry>, ConfigError> {
    let entries = |file: Table<'_>| {
        let tables = file.place.reading.leniently(|| file.tables("runners"));
        let entries = tables.map(|tables| tables.into_iter().map(entry).collect());
        let is_whole = !file.place.reading.is_flooded();
        file.skip();
        entries.filter(|_| is_whole)
    };
    let (entries, _) = read_with(text, path, environment, entries)?;
    entries
        .ok_or_else(|| ConfigError::whole_file(path, "its runners cannot be read; `spotrunner check` says why".into()))
}

fn entry(table: Table<'_>) -> Entry {
    let entry = Entry {
        name: table.text("name").unwrap_or_default(),
        executor: table.text("executor").unwrap_or_default(),
        id: table.integer("id").filter(|id| *id > 0),
        server: credentials::server(&table),
        token: credentials::token(&table).into(),
        token_life: credentials::life(&table),
        token_is_variable: table.text("token").is_some_and(|token| token.contains('$')),
    };
    table.skip();
    entry
}
