//! Writes `tracing` events to stderr in gitlab-runner's three formats, and keeps the latest for the admin API.

mod event;

use std::{
    collections::BTreeMap,
    fmt::{self, Write as _},
    io::{self, IsTerminal, Write as _},
    sync::{Arc, OnceLock, RwLock},
};

use chrono::{SecondsFormat, Utc};
use prometheus::IntCounterVec;
use serde_json::Value;
use spotrunner_config::LogFormat;
use spotrunner_status as status;
use spotrunner_status::{EventLevel, EventLog};
use tracing::{
    Event, Level, Subscriber,
    field::{Field, Visit},
    span,
};
use tracing_subscriber::{
    Layer,
    filter::{LevelFilter, Targets},
    layer::{Context, SubscriberExt},
    registry::LookupSpan,
    util::SubscriberInitExt,
};

/// A handle through which a reload changes the level and format.
#[derive(Clone)]
pub struct Logging {
    style: Arc<RwLock<(Level, LogFormat)>>,
    events: EventLog,
    errors: Arc<OnceLock<IntCounterVec>>,
}

impl Logging {
    pub fn start(level: Level, format: LogFormat) -> Self {
        let logging =
            Self { style: Arc::new(RwLock::new((level, format))), events: EventLog::default(), errors: Arc::default() };
        // Libraries stay quiet: their debug output holds tokens and signed URLs.
        let own = Targets::new().with_target(env!("CARGO_CRATE_NAME"), LevelFilter::DEBUG);
        tracing_subscriber::registry().with(logging.clone()).with(own).init();
        std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "spotrunner met a bug")));
        logging
    }

    pub fn events(&self) -> EventLog {
        self.events.clone()
    }

    /// Counts warnings and errors by level from now on.
    pub fn count_in(&self, errors: IntCounterVec) {
        ["warning", "error"].iter().for_each(|level| _ = errors.with_label_values(&[level]));
        let _ = self.errors.set(errors);
    }

    fn remember(&self, level: Level, fields: &Fields) {
        let level = match level {
            Level::ERROR => EventLevel::Error,
            Level::WARN => EventLevel::Warning,
            _ => EventLevel::Info,
        };
        if let Some(errors) = self.errors.get().filter(|_| level != EventLevel::Info) {
            errors.with_label_values(&[status::word(level)]).inc();
        }
        self.events.record(event::event(level, fields));
    }

    pub fn set(&self, level: Level, format: LogFormat) {
        *self.style.write().expect("nothing panics under this lock") = (level, format);
    }
}

#[derive(Clone, Default)]
struct Fields(BTreeMap<&'static str, Value>);

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0.insert(field.name(), format!("{value:?}").into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0.insert(field.name(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.insert(field.name(), value.into());
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Logging {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        context.span(id).into_iter().for_each(|span| span.extensions_mut().insert(fields.clone()));
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let (threshold, format) = *self.style.read().expect("nothing panics under this lock");
        let level = *event.metadata().level();
        if level > threshold.max(Level::INFO) {
            return;
        }
        let inherited = context.event_span(event).and_then(|span| span.extensions().get::<Fields>().cloned());
        let mut fields = inherited.unwrap_or_default();
        event.record(&mut fields);
        if level <= Level::INFO {
            self.remember(level, &fields);
        }
        if level <= threshold {
            // A closed stderr must not stop the jobs.
            let _ = io::stderr().write_all((line(format, level, fields) + "\n").as_bytes());
        }
    }
}

fn line(format: LogFormat, level: Level, Fields(mut fields): Fields) -> String {
    let message = fields.remove("message").unwrap_or_default();
    let time = Value::from(Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true));
    let (name, prefix, colour) = match level {
        Level::ERROR => ("error", "ERROR: ", "31;1"),
        Level::WARN => ("warning", "WARNING: ", "0;33"),
        Level::INFO => ("info", "", "0"),
        _ => ("debug", "", "37;1"),
    };
    let mut line = match format {
        LogFormat::Json => {
            fields.extend([("time", time), ("level", name.into()), ("msg", message)]);
            return serde_json::json!(fields).to_string();
        }
        LogFormat::Text => format!("time={time} level={name} msg={}", quoted(&message)),
        LogFormat::Runner => {
            let text = format!("{prefix}{}", message.as_str().unwrap_or_default()).replace(char::is_control, " ");
            if io::stderr().is_terminal() { format!("\x1b[{colour}m{text:50}\x1b[0m") } else { format!("{text:50}") }
        }
    };
    for (key, value) in &fields {
        let _ = write!(line, " {key}={}", quoted(value));
    }
    line
}

/// JSON's quoting keeps every value on its line.
fn quoted(value: &Value) -> String {
    let is_bare =
        |text: &&str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._/@+:".contains(c));
    value.as_str().filter(is_bare).map_or_else(|| value.to_string(), String::from)
}
