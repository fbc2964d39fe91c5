//! Why a builder can take no job, in words that the manager may log.

use std::fmt::Display;

use regex::Regex;
use spotrunner_job::Preparation;
use spotrunner_protocol::HostStep;
use url::Url;

use crate::log::Masks;

const LONGEST_CAUSE: usize = 2000;

#[derive(Clone)]
pub struct Unfit {
    pub step: HostStep,
    pub cause: String,
}

impl Unfit {
    pub fn new(step: HostStep, cause: impl Display) -> Self {
        Self { step, cause: format!("{cause:#}") }
    }

    /// The cause quotes other programs, which may quote what they were given.
    pub fn masked(self, masks: &Masks) -> Self {
        // Bash prints the command that a signal has killed, after the signal's name.
        let killed = Regex::new(r"(line \d+: +\d+ \S+(?: \S+)*)  (?s:.*)").expect("the pattern is valid");
        Self { cause: masks.excerpt(&killed.replace(&self.cause, "$1"), LONGEST_CAUSE), ..self }
    }
}

/// For the secrets that an operator may have put in a builder's settings.
pub fn masks_for(Preparation { engine, helper_login, setup, .. }: &Preparation) -> Masks {
    let flags = engine.flags.iter().filter_map(|flag| Some(flag.split_once('=')?.1));
    let values = engine.environment.iter().map(|(_, value)| value.as_str());
    let named = engine.install_url.iter().chain(&setup.network_check_url).map(String::as_str);
    let urls: Vec<_> = flags.chain(values).chain(named).filter_map(|text| Url::parse(text).ok()).collect();
    let in_urls =
        urls.iter().flat_map(|url| [url.password().unwrap_or(url.username()), url.query().unwrap_or_default()]);
    let login = helper_login.iter().flat_map(|login| [&login.password].into_iter().chain(&login.identity_token));
    // A shell quotes the line that it cannot parse. Short ones, such as `fi`, would match anywhere.
    let commands = setup.ready_command.iter().chain(&setup.first_command);
    let lines = commands.flat_map(|command| command.lines()).filter(|line| line.trim().len() >= 12);
    Masks::of(in_urls.chain(login.map(|secret| secret.expose())).chain(lines))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::json;

    use super::*;

    fn shown(preparation: serde_json::Value, cause: &str) -> String {
        Unfit::new(HostStep::ReadyCommand, cause)
            .masked(&masks_for(&serde_json::from_value(preparation).unwrap()))
            .cause
    }

    #[test]
    fn a_cause_shows_no_secret_of_the_settings() {
        let engine = json!({
            "install_url": "https://example.invalid/get?key=SECRET1",
            "flags": ["--registry-mirror=https://SECRET2@mirror.invalid"],
            "environment": [["HTTP_PROXY", "http://me:SECRET3@proxy.invalid"]],
        });
        let preparation = json!({"engine": engine, "helper_login": {"password": "SECRET4"}});
        let cause = shown(preparation, "get?key=SECRET1, SECRET2@mirror, me:SECRET3@proxy, SECRET4, glpat-SECRET5");
        assert_eq!(cause, "get?[MASKED], [MASKED]@mirror, me:[MASKED]@proxy, [MASKED], glpat-[MASKED]");
    }

    #[test]
    fn a_ready_command_that_crashes_or_cannot_be_parsed_is_not_quoted() {
        for (command, said) in [("sh -c 'kill -KILL $$' SECRET; true", "Killed"), ("fetch SECRET; fi", "syntax error")]
        {
            let printed =
                String::from_utf8(Command::new("bash").args(["-c", command]).output().unwrap().stderr).unwrap();
            for key in ["ready_command", "first_command"] {
                let cause = shown(json!({"setup": {key: command}}), &printed);
                assert!(printed.contains("SECRET") && !cause.contains("SECRET") && cause.contains(said), "{cause}");
            }
        }
    }
}
