//! The keys that the reader has asked each kind of table for.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

#[derive(Default)]
pub(crate) struct Vocabulary {
    /// By the table's path, such as `runners.docker`.
    pub tables: RefCell<BTreeMap<String, BTreeSet<String>>>,
    /// Most runners are asked the same, and sorting that again for each would double the time of a large file.
    learnt: RefCell<BTreeMap<String, Vec<String>>>,
}

impl Vocabulary {
    pub fn learn(&self, table: &str, keys: Vec<String>) {
        if !keys.is_empty() && self.learnt.borrow().get(table) != Some(&keys) {
            self.tables.borrow_mut().entry(table.into()).or_default().extend(keys.clone());
            self.learnt.borrow_mut().insert(table.into(), keys);
        }
    }

    /// Where a key that is unknown in `table` would be read, as the end of a warning. The nearest table wins.
    pub fn home_of(&self, table: &str, key: &str) -> Option<String> {
        let tables = self.tables.borrow();
        let homes = tables.iter().filter(|(_, keys)| keys.iter().any(|known| known.eq_ignore_ascii_case(key)));
        let shared = |home: &str| home.split('.').zip(table.split('.')).take_while(|(one, other)| one == other).count();
        let home = homes.map(|(home, _)| home.as_str()).min_by_key(|home| (usize::MAX - shared(home), home.len()))?;
        Some(match home {
            "" => "; it belongs at the top of the file, before any table".into(),
            _ if tables.contains_key(&format!("{home}.{key}")) => format!("; its heading begins with `{home}.`"),
            "MachineOptions" => format!(r#"; write it in MachineOptions, as "{key}=…""#),
            "runners" => "; it belongs directly under [[runners]], before that runner's other tables".into(),
            _ => format!("; it belongs directly under [{home}]"),
        })
    }
}

/// Each table's path with each of its keys, as they are asked of runners of every kind. Tables count by their keys.
pub fn vocabulary() -> BTreeSet<(String, String)> {
    let runner = |executor: &str, cache: &str| {
        format!(
            "[[runners]]\ntoken = 't'\nexecutor = '{executor}'\ncache.Type = '{cache}'\ndocker.services = [{{}}]\n\
             machine = {{ MachineDriver = 'google', autoscaling = [{{}}] }}\n\
             autoscaler = {{ plugin = 'googlecloud', policy = [{{}}] }}\n"
        )
    };
    let text =
        runner("docker+machine", "gcs") + &runner("docker", "s3") + &runner("shell", "") + &runner("instance", "");
    let read = |file: crate::Table<'_>| {
        let reading = file.place.reading;
        crate::sections::global::read(file);
        reading.vocabulary.tables.take()
    };
    let (tables, _) = crate::read_with(&text, "config.toml".as_ref(), &|_| None, read).unwrap();
    let keys = tables.iter().flat_map(|(table, keys)| keys.iter().map(move |key| (table.clone(), key.clone())));
    keys.filter(|(table, key)| !tables.contains_key(format!("{table}.{key}").trim_start_matches('.'))).collect()
}
