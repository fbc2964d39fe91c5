//! Turns `config.toml` into validated settings.
//!
//! Reading never stops at a mistake: each is noted, a harmless value stands in, and all are reported together.

mod cache;
mod docker;
mod findings;
mod global;
mod job;
mod machine;
mod options;
mod runner;
mod schedule;
mod settings;
mod shape;
mod table;
#[cfg(test)]
mod tests;

use std::{fs::File, io::Read, path::Path};

pub use findings::{ConfigError, Finding};
pub use settings::*;
use toml::de::DeTable;

use self::{findings::Reading, table::Table};

const LARGEST_FILE: u64 = 4 * 1024 * 1024;

#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    pub warnings: Vec<Finding>,
}

pub fn load(path: &Path) -> Result<Loaded, ConfigError> {
    let bytes = read_at_most(path, LARGEST_FILE).map_err(|error| {
        ConfigError::whole_file(path, format!("{error}; name a readable config.toml with --config"))
    })?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count() + 1;
        return Err(ConfigError::whole_file(path, format!("line {line} is not UTF-8; save the file as UTF-8")));
    }
    parse(&text, path)
}

/// `path` names the file in messages, and `certs/` is looked for beside it.
pub fn parse(text: &str, path: &Path) -> Result<Loaded, ConfigError> {
    parse_with(text, path, &|name| std::env::var(name).ok())
}

fn parse_with(text: &str, path: &Path, environment: &dyn Fn(&str) -> Option<String>) -> Result<Loaded, ConfigError> {
    // A carriage return in a multi-line hook script would reach the shell.
    let text = text.replace("\r\n", "\n");
    let reading = Reading::new(&text, path, environment);
    let (document, syntax_errors) = DeTable::parse_recoverable(&text);
    for error in &syntax_errors {
        let place = reading.place(error.span().map_or(0, |span| span.start), String::new());
        place.error(format!("this is not valid TOML: {}", error.message()));
    }
    // What is recovered from broken syntax would only add misleading mistakes.
    let settings = syntax_errors.is_empty().then(|| global::read(Table::root(&reading, document.get_ref())));
    let warnings = reading.finish()?;
    Ok(Loaded { settings: settings.expect("a syntax error fails the reading"), warnings })
}

fn read_at_most(path: &Path, largest: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(largest + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > largest {
        return Err(std::io::Error::other(format!("the file is over the limit of {} KiB", largest / 1024)));
    }
    Ok(bytes)
}
