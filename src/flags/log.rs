//! gitlab-runner's flags for the log, which stand before the command.

use anyhow::anyhow;
use clap::{Args, ValueEnum, builder::FalseyValueParser};
use spotrunner_config::LogFormat;
use tracing::Level;

/// Kept as text, since a job's own `LOG_LEVEL` must not stop `spotrunner agent`.
#[derive(Args)]
pub struct LogFlags {
    /// Log at the debug level
    #[arg(long, env = "RUNNER_DEBUG", value_parser = FalseyValueParser::new())]
    debug: bool,
    /// Overrides the config's log_level: debug, info, warn or error
    #[arg(short, long, env = "LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<String>,
    /// Overrides the config's log_format: runner, text or json
    #[arg(long, env = "LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<String>,
}

#[derive(Clone, Copy)]
pub struct LogChoice {
    pub level: Option<Level>,
    pub format: Option<LogFormat>,
}

impl LogFlags {
    pub fn choice(&self) -> anyhow::Result<LogChoice> {
        let given = |text: &Option<String>| text.as_deref().filter(|text| !text.is_empty()).map(str::to_lowercase);
        let level = given(&self.log_level).map(|name| match name.as_str() {
            "warning" => Ok(Level::WARN),
            "fatal" | "panic" => Ok(Level::ERROR),
            name => name.parse().map_err(|_| anyhow!("--log-level or LOG_LEVEL must be debug, info, warn or error")),
        });
        let format = given(&self.log_format).map(|name| {
            LogFormat::from_str(&name, false)
                .map_err(|_| anyhow!("--log-format or LOG_FORMAT must be runner, text or json"))
        });
        Ok(LogChoice { level: self.debug.then_some(Level::DEBUG).or(level.transpose()?), format: format.transpose()? })
    }
}
