//! A job's log. Bytes reach the spool only through a [`Stream`], which masks, decodes and stamps them.

pub mod secret_mask;
mod spool;
mod stream;
pub mod token_mask;

use std::{
    fmt::Display,
    sync::{Arc, Mutex},
    time::Instant,
};

use chrono::Utc;
use secret_mask::{SecretMask, Secrets};
pub use spool::Spool;
use spotrunner_job::{
    Assignment, Job,
    colour::{CYAN, GREEN, RED, RESET, YELLOW},
    payload::Payload,
};
use spotrunner_protocol::{JobStage, Progress};
pub use stream::Stream;
use token_mask::{TokenMask, TokenRules};
use tokio::sync::watch;

pub const CLEAR_LINE: &str = "\r\x1b[0K";

/// GitLab's numbers for the sources of a log's lines.
#[derive(Clone, Copy)]
pub enum Source {
    Runner = 0x00,
    Script = 0x01,
    Service = 0x0f,
}

/// What must not be shown.
#[derive(Default)]
pub struct Masks {
    secrets: Secrets,
    tokens: TokenRules,
}

impl Masks {
    pub fn of<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        Self { secrets: Secrets::new(secrets), tokens: TokenRules::new(&[], true) }
    }

    /// How many earlier lines must be seen to mask a later one.
    pub fn lines_of_context(&self) -> usize {
        self.secrets.most_lines()
    }

    /// For text that goes to the manager past the log. It is cut only afterwards, since half a secret is not found.
    pub fn excerpt(&self, text: &str, most_characters: usize) -> String {
        let shown = SecretMask::default().mask(&self.secrets, text.as_bytes(), true);
        let shown = TokenMask::default().mask(&self.tokens, shown);
        String::from_utf8_lossy(&shown).chars().take(most_characters).collect()
    }
}

#[derive(Clone)]
pub struct Log {
    spool: Arc<Spool>,
    masks: Arc<Masks>,
    own: Arc<Mutex<Stream>>,
    sections: bool,
    progress: watch::Sender<Progress>,
}

/// A process's standard output and error.
pub struct Output {
    pub out: Stream,
    pub err: Stream,
}

/// The runner's own lines, whether written by the agent or by one of its tasks.
pub trait LogWriter {
    fn line(&self, text: impl Display);

    fn notice(&self, text: impl Display) {
        self.line(format_args!("{GREEN}{text}{RESET}"));
    }

    fn warning(&self, text: impl Display) {
        self.line(warning(text));
    }

    fn error(&self, text: impl Display) {
        self.line(format_args!("{RED}ERROR: {text}{RESET}"));
    }
}

pub fn warning(text: impl Display) -> String {
    format!("{YELLOW}WARNING: {text}{RESET}")
}

impl Log {
    pub fn for_job(spool: Arc<Spool>, progress: watch::Sender<Progress>, job: &Job, assignment: &Assignment) -> Self {
        let variables =
            job.variables.definitions().iter().chain(job.payload.services.iter().flat_map(|it| &it.variables));
        let secrets = variables
            .filter(|variable| variable.masked)
            .map(|variable| &variable.value)
            .chain([&job.payload.token])
            .chain(job.payload.dependencies.iter().map(|dependency| &dependency.token))
            .chain(&assignment.tls.key);
        let masks = Masks {
            secrets: Secrets::new(secrets.map(|secret| secret.expose())),
            tokens: TokenRules::new(&job.payload.features.token_mask_prefixes, job.flag("FF_MASK_ALL_DEFAULT_TOKENS")),
        };
        Self { sections: job.payload.features.trace_sections, progress, ..Self::with_masks(spool, masks) }
    }

    /// For a job that was refused, in words that may quote its variables.
    pub fn for_refusal(spool: Arc<Spool>, assignment: &Assignment) -> Self {
        let payload = Payload::read(assignment.payload.expose()).ok();
        let variables = payload.iter().flat_map(|payload| &payload.variables).chain(&assignment.secrets);
        let values = variables.filter(|variable| variable.masked).map(|variable| &variable.value);
        let secrets = values.chain(payload.iter().map(|payload| &payload.token));
        Self::with_masks(spool, Masks::of(secrets.map(|secret| secret.expose())))
    }

    fn with_masks(spool: Arc<Spool>, masks: Masks) -> Self {
        let masks = Arc::new(masks);
        let own = Stream::new(spool.clone(), masks.clone(), Source::Runner, 'O');
        Self { spool, masks, own: Arc::new(Mutex::new(own)), sections: false, progress: watch::Sender::default() }
    }

    pub fn output(&self, source: Source) -> Output {
        let stream = |kind| Stream::new(self.spool.clone(), self.masks.clone(), source, kind);
        Output { out: stream('O'), err: stream('E') }
    }

    pub fn masks(&self) -> &Masks {
        &self.masks
    }

    pub fn length(&self) -> watch::Receiver<u64> {
        self.spool.length()
    }

    pub fn progress(&self) -> &watch::Sender<Progress> {
        &self.progress
    }

    /// Prints a stage's title, and makes it a section of the log until the guard is dropped.
    pub fn section(&self, stage: JobStage, title: &str) -> Section {
        self.named_section(stage, &stage.to_string(), title)
    }

    /// For a stage that has several sections.
    pub fn named_section(&self, stage: JobStage, name: &str, title: &str) -> Section {
        let name: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
        self.progress.send_modify(|progress| progress.stage = stage);
        self.line(format_args!("{}{CYAN}{title}{RESET}", self.marker("start", &name)));
        Section { log: self.clone(), name, stage, began: Instant::now() }
    }

    /// Shown even past `output_limit`.
    pub fn last_line(&self, say: impl FnOnce(&Self)) {
        self.spool.make_room_for_last_line();
        say(self);
        self.own.lock().expect("no panic under this lock").flush();
    }

    fn marker(&self, edge: &str, name: &str) -> String {
        if self.sections {
            format!("section_{edge}:{}:{name}{CLEAR_LINE}", Utc::now().timestamp())
        } else {
            String::new()
        }
    }

    fn write(&self, text: &str) {
        self.own.lock().expect("no panic under this lock").write(text.as_bytes());
    }
}

impl LogWriter for Log {
    fn line(&self, text: impl Display) {
        self.spool.end_line();
        self.write(&format!("{text}\n"));
    }
}

pub struct Section {
    log: Log,
    name: String,
    stage: JobStage,
    began: Instant,
}

impl Drop for Section {
    fn drop(&mut self) {
        self.log.progress.send_modify(|progress| progress.spend(self.stage, self.began.elapsed()));
        self.log.spool.end_line();
        self.log.write(&self.log.marker("end", &self.name));
    }
}
