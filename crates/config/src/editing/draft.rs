//! A `[[runners]]` table in the making.

use std::path::Path;

use anyhow::{Context, ensure};
use spotrunner_job::Secret;
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, TableLike, Value};

use super::{
    document,
    document::{runners, spelling},
    roster,
};
use crate::{ConfigError, Document, Entry, Loaded, TokenLife};

/// The keys that come first, as gitlab-runner writes them.
const HEAD: [&str; 7] = ["name", "url", "id", "token", "token_obtained_at", "token_expires_at", "executor"];

/// Keys are named by their path from the runner, such as `docker.image`, and match in any letter case.
#[derive(Clone, Default)]
pub struct Draft(Table);

impl Draft {
    /// The template's one runner with its comments, and the names of the keys around it, which are not taken.
    pub fn from_template(path: &Path) -> anyhow::Result<(Self, Vec<String>)> {
        let (mut toml, key) = Document::read(path)?.parse()?;
        let others = toml.iter().map(|(name, _)| name.to_owned()).filter(|name| *name != key).collect();
        let runners = runners(&mut toml, &key)?;
        ensure!(runners.len() == 1, "it has {} [[runners]], and must have exactly one", runners.len());
        let mut draft = Self(runners.get(0).cloned().unwrap_or_default());
        ["id", "token", "token_obtained_at", "token_expires_at"].iter().for_each(|key| draft.remove(key));
        Ok((draft, others))
    }

    pub fn get(&self, path: &str) -> Option<&Value> {
        let (tables, key) = split(path);
        let mut table: &dyn TableLike = &self.0;
        for name in tables {
            table = table.get(&spelling(table, name))?.as_table_like()?;
        }
        table.get(&spelling(table, key))?.as_value()
    }

    pub fn text(&self, path: &str) -> Option<String> {
        self.get(path)?.as_str().filter(|text| !text.is_empty()).map(String::from)
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.0.get(&spelling(&self.0, name)).and_then(Item::as_table_like).is_some_and(|table| !table.is_empty())
    }

    pub fn set(&mut self, path: &str, value: impl Into<Value>) -> anyhow::Result<()> {
        let (tables, key) = split(path);
        document::set(self.table(&tables)?, key, value.into(), tables.len() + 1);
        Ok(())
    }

    /// For a table whose keys are the user's own, and keep their case.
    pub fn set_in_map(&mut self, path: &str, key: &str, value: Value) -> anyhow::Result<()> {
        let tables: Vec<_> = path.split('.').collect();
        let map = self.table(&tables)?;
        map.insert(key, value.into());
        map.key_mut(key).iter_mut().for_each(|key| key.leaf_decor_mut().set_prefix("  ".repeat(tables.len() + 1)));
        Ok(())
    }

    pub fn remove(&mut self, key: &str) {
        self.0.remove(&spelling(&self.0, key));
    }

    pub fn set_token(&mut self, token: &Secret, life: TokenLife) {
        document::set_token(&mut self.0, token, life);
    }

    /// What it would mean, alone in the file at `path`.
    pub fn load(&self, path: &Path) -> Result<Loaded, ConfigError> {
        crate::parse(&self.render("runners"), path)
    }

    pub fn entry(&self, path: &Path) -> anyhow::Result<Entry> {
        roster::read(&self.render("runners"), path, &crate::variable)?.pop().context("there is no runner")
    }

    /// `key` is the file's spelling of `runners`.
    pub(crate) fn render(&self, key: &str) -> String {
        let rank = |key: &str| HEAD.iter().position(|head| head.eq_ignore_ascii_case(key)).unwrap_or(HEAD.len());
        let mut runner = self.0.clone();
        runner.sort_values_by(|one, _, other, _| rank(one).cmp(&rank(other)));
        let mut toml = DocumentMut::new();
        toml.insert(key, ArrayOfTables::from_iter([runner]).into());
        toml.to_string().trim_start().into()
    }

    fn table(&mut self, names: &[&str]) -> anyhow::Result<&mut dyn TableLike> {
        let mut table: &mut dyn TableLike = &mut self.0;
        for (depth, name) in names.iter().enumerate() {
            let mut new = Table::new();
            new.set_implicit(true);
            new.decor_mut().set_prefix("  ".repeat(depth + 1));
            let item = table.entry(&spelling(table, name)).or_insert(Item::Table(new));
            table = item.as_table_like_mut().with_context(|| format!("the template's `{name}` must be a table"))?;
        }
        Ok(table)
    }
}

fn split(path: &str) -> (Vec<&str>, &str) {
    let mut tables: Vec<_> = path.split('.').collect();
    let key = tables.pop().unwrap_or_default();
    (tables, key)
}
