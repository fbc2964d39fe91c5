//! Mistakes and warnings, each tied to its place in the file.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    fmt,
    path::{Path, PathBuf},
};

use serde::Serialize;

use super::vocabulary::Vocabulary;

const MOST_FINDINGS: usize = 10_000;
/// How the keys begin that keep jobs from something.
const RESTRICTIONS: [&str; 8] =
    ["allowed_", "cap_drop", "disable_", "limit", "reuse", "secret_servers", "security_opt", "services_limit"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    file: String,
    line: Option<usize>,
    key: String,
    message: String,
    /// It is why a runner that names a bucket has none.
    #[serde(skip)]
    pub disables_bucket: bool,
}

impl Finding {
    pub(crate) fn whole_file(path: &Path, message: String) -> Self {
        Self { file: path.display().to_string(), line: None, key: String::new(), message, disables_bucket: false }
    }

    /// Without file and line, for text that is in no file yet.
    pub fn unplaced(&self) -> String {
        format!("{}: {}", self.key, self.message)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.file)?;
        if let Some(line) = self.line {
            write!(formatter, ":{line}")?;
        }
        if !self.key.is_empty() {
            write!(formatter, ": {}", self.key)?;
        }
        write!(formatter, ": {}", self.message)
    }
}

#[derive(Debug)]
pub struct ConfigError {
    pub mistakes: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

impl ConfigError {
    pub(crate) fn whole_file(path: &Path, message: String) -> Self {
        Self { mistakes: vec![Finding::whole_file(path, message)], warnings: Vec::new() }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the configuration cannot be used:")?;
        self.mistakes.iter().try_for_each(|mistake| write!(formatter, "\n  {mistake}"))
    }
}

impl std::error::Error for ConfigError {}

/// One pass over one file.
pub(crate) struct Reading<'a> {
    pub path: PathBuf,
    environment: &'a dyn Fn(&str) -> Option<String>,
    line_ends: Vec<usize>,
    mistakes: RefCell<Vec<Finding>>,
    warnings: RefCell<Vec<Finding>>,
    /// Reported last, when it is known where each key belongs.
    unknown: RefCell<Vec<UnknownKey>>,
    pub vocabulary: Vocabulary,
    pub files: RefCell<BTreeSet<PathBuf>>,
    pub skipped: RefCell<Vec<String>>,
}

struct UnknownKey {
    /// Its message is the hint for a typo.
    finding: Finding,
    table: String,
    key: String,
}

impl<'a> Reading<'a> {
    pub fn new(text: &str, path: &Path, environment: &'a dyn Fn(&str) -> Option<String>) -> Self {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Self {
            path: path.into(),
            environment,
            line_ends,
            mistakes: RefCell::default(),
            warnings: RefCell::default(),
            unknown: RefCell::default(),
            vocabulary: Vocabulary::default(),
            files: RefCell::default(),
            skipped: RefCell::default(),
        }
    }

    pub fn place(&'a self, offset: usize, key: String) -> Place<'a> {
        Place { reading: self, offset, key }
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        (self.environment)(name).filter(|value| !value.is_empty())
    }

    /// For what a runner can do without: mistakes in it are warnings, and there is no result.
    pub fn leniently<T>(&self, read: impl FnOnce() -> T) -> Option<T> {
        let (result, mistakes) = self.apart(read);
        let is_sound = mistakes.is_empty();
        self.soften(mistakes, "is ignored");
        is_sound.then_some(result)
    }

    /// The mistakes that `read` finds do not count until they are upheld or softened.
    pub fn apart<T>(&self, read: impl FnOnce() -> T) -> (T, Vec<Finding>) {
        let before = self.mistakes.borrow().len();
        let result = read();
        (result, self.mistakes.borrow_mut().split_off(before))
    }

    pub fn uphold(&self, mistakes: Vec<Finding>) {
        self.mistakes.borrow_mut().extend(mistakes);
    }

    pub fn soften(&self, mistakes: Vec<Finding>, consequence: &str) {
        let soften = |mistake: Finding| Finding { message: format!("{consequence}: {}", mistake.message), ..mistake };
        self.warnings.borrow_mut().extend(mistakes.into_iter().map(soften));
    }

    /// Such a file is refused, so it is no use to look for more.
    pub fn is_flooded(&self) -> bool {
        self.mistakes.borrow().len() + self.warnings.borrow().len() + self.unknown.borrow().len() > MOST_FINDINGS
    }

    /// The warnings, if there was no mistake.
    pub fn finish(&self) -> Result<Vec<Finding>, ConfigError> {
        if self.is_flooded() {
            let message =
                format!("it has over {MOST_FINDINGS} mistakes and unknown keys; check that it is the right file");
            return Err(ConfigError::whole_file(&self.path, message));
        }
        for UnknownKey { finding, table, key } in self.unknown.take() {
            let hint = self.vocabulary.home_of(&table, &key).unwrap_or(finding.message);
            let is_restriction = RESTRICTIONS
                .iter()
                .any(|start| key.to_lowercase().starts_with(start) || hint.contains(&format!("`{start}")));
            let effect = if is_restriction { "the restriction is not in force" } else { "is ignored" };
            let message = format!("is not a known key, and {effect}{hint}");
            self.warnings.borrow_mut().push(Finding { message, ..finding });
        }
        let [mistakes, warnings] = [&self.mistakes, &self.warnings].map(|findings| {
            let mut findings = findings.take();
            findings.sort();
            findings.dedup();
            findings
        });
        if mistakes.is_empty() { Ok(warnings) } else { Err(ConfigError { mistakes, warnings }) }
    }
}

#[derive(Clone)]
pub(crate) struct Place<'a> {
    pub reading: &'a Reading<'a>,
    pub offset: usize,
    pub key: String,
}

impl Place<'_> {
    pub fn error(&self, message: impl Into<String>) {
        self.reading.mistakes.borrow_mut().push(self.finding(message.into()));
    }

    pub fn warn(&self, message: impl Into<String>) {
        self.reading.warnings.borrow_mut().push(self.finding(message.into()));
    }

    pub fn disable_bucket(&self, cause: &str, fix: Option<&str>) {
        let fix = fix.map(|fix| format!("; {fix}")).unwrap_or_default();
        let finding = self.finding(format!("{cause}, so caches stay on the machine that made them{fix}"));
        self.reading.warnings.borrow_mut().push(Finding { disables_bucket: true, ..finding });
    }

    pub fn is_unknown(&self, table: &str, key: &str, typo_hint: String) {
        let unknown = UnknownKey { finding: self.finding(typo_hint), table: table.into(), key: key.into() };
        self.reading.unknown.borrow_mut().push(unknown);
    }

    /// The value, or `None` with the mistake noted.
    pub fn accept<T>(&self, result: Result<T, impl Into<String>>) -> Option<T> {
        result.map_err(|message| self.error(message)).ok()
    }

    /// A key or a script that was pasted in the place of its file's name must not be quoted, here or later.
    pub fn file_name(&self, text: String) -> PathBuf {
        let is_content = text.contains(['\n', '\r'])
            || ["{", "-----BEGIN", "#!", "glrt-"].iter().any(|start| text.trim_start().starts_with(start))
            || text.len() > 512;
        if !is_content || Path::new(&text).exists() {
            return text.into();
        }
        self.warn("holds a file's content, and not its name; save that in a file, and write the file's path here");
        "(not shown)".into()
    }

    /// Only a warning, since a file is often checked on another machine than the one it is for.
    pub fn expect_file(&self, path: &Path, consequence: &str) {
        self.reading.files.borrow_mut().insert(path.into());
        if let Err(error) = std::fs::File::open(path) {
            self.warn(format!("{} cannot be read on this machine: {error}. {consequence}", path.display()));
        }
    }

    /// For a file whose content is part of the settings.
    pub fn read_file(&self, path: &Path, largest: u64) -> std::io::Result<Vec<u8>> {
        self.reading.files.borrow_mut().insert(path.into());
        crate::read_at_most(path, largest)
    }

    fn finding(&self, message: String) -> Finding {
        let line = self.reading.line_ends.partition_point(|&end| end < self.offset) + 1;
        Finding {
            file: self.reading.path.display().to_string(),
            line: Some(line),
            key: self.key.clone(),
            message,
            disables_bucket: false,
        }
    }
}

/// "; did you mean `…`?" if one of `known` is close to `written`, else nothing.
pub(crate) fn suggestion<'k>(written: &str, known: impl IntoIterator<Item = &'k str>) -> String {
    let letters = |name: &str| name.chars().take(64).collect::<String>().to_lowercase().replace(['_', '-'], "");
    let written = letters(written);
    let distances = known.into_iter().map(|name| (strsim::osa_distance(&written, &letters(name)), name));
    let closest = distances.min().filter(|&(distance, _)| distance <= (written.len() / 4).clamp(1, 3));
    closest.map(|(_, name)| format!("; did you mean `{name}`?")).unwrap_or_default()
}
