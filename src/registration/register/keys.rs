//! The flags of `register` that each set one key of the new runner.

use std::{collections::BTreeMap, env};

use anyhow::{Context, bail};
use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource};
use spotrunner_config::Draft;
use toml_edit::{Array, Value};

/// A heading is a table's path, and the beginnings of its flags and variables. Below it, each key has its kind, and
/// then its flags and variable wherever gitlab-runner does not derive them from the key's words. `-` is no variable.
const KEYS: &str = include_str!("keys.txt");

struct Key {
    /// From the runner, such as `docker.image`.
    path: String,
    kind: &'static str,
    flags: Vec<String>,
    variable: Option<String>,
}

/// The values given for each key, by its path.
pub struct KeyFlags(BTreeMap<String, Vec<String>>);

fn keys() -> Vec<Key> {
    let (mut keys, mut heading) = (Vec::new(), ["", "", ""]);
    for line in KEYS.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        let [table, flag_start, variable_start] = heading;
        match words[..] {
            [table, flags, variables] if table.starts_with('[') => {
                heading = [table.trim_matches(['[', ']']), flags.trim_start_matches('-'), variables];
            }
            [key, kind, ref own @ ..] => {
                let words = hyphenated(key);
                let mut flags: Vec<_> = own.iter().filter_map(|word| word.strip_prefix("--")).collect();
                if flags.is_empty() {
                    flags.push(&words);
                }
                let derived = format!("{variable_start}{}", words.to_uppercase().replace('-', "_"));
                let variable = own.iter().find(|word| !word.starts_with("--")).map_or(derived, ToString::to_string);
                keys.push(Key {
                    path: format!("{table}.{key}").trim_start_matches('.').into(),
                    kind,
                    flags: flags.iter().map(|flag| format!("{flag_start}{flag}")).collect(),
                    variable: Some(variable).filter(|name| name != "-"),
                });
            }
            _ => {}
        }
    }
    keys
}

/// `RoleARN` and `role_arn` are both `role-arn`.
fn hyphenated(key: &str) -> String {
    let mut words = String::new();
    for (before, letter) in std::iter::once('_').chain(key.chars()).zip(key.chars()) {
        if before.is_ascii_lowercase() && letter.is_ascii_uppercase() {
            words.push('-');
        }
        words.push(if letter == '_' { '-' } else { letter.to_ascii_lowercase() });
    }
    words
}

/// Go's spellings. Empty text, as from a template with nothing to fill in, is false.
pub fn switch(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" | "" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

impl Key {
    fn is_repeated(&self) -> bool {
        matches!(self.kind, "list" | "map" | "switches" | "lists")
    }

    fn argument(&self) -> Arg {
        let argument = Arg::new(&self.path)
            .long(&self.flags[0])
            .visible_aliases(&self.flags[1..])
            .short((self.path == "url").then_some('u'))
            .hide_env_values(true)
            .help_heading("Keys of the new runner")
            .help(format!("Sets {}{}", self.path, if self.is_repeated() { "; may be repeated" } else { "" }))
            .action(ArgAction::Append);
        let argument = self.variable.iter().fold(argument, Arg::env);
        match self.kind {
            "switch" => argument.value_name("BOOL").num_args(0..=1).default_missing_value("true"),
            "integer" | "number" => argument.value_name("NUMBER").allow_negative_numbers(true),
            "text" | "list" => argument.value_name("TEXT").allow_negative_numbers(true),
            _ => argument.value_name("KEY:VALUE"),
        }
    }

    /// No message quotes a value, which may be a secret.
    fn write(&self, values: &[String], draft: &mut Draft) -> anyhow::Result<()> {
        let Some(last) = values.last() else { return Ok(()) };
        match self.kind {
            "text" => draft.set(&self.path, last),
            "switch" => draft.set(&self.path, switch(last).map_err(anyhow::Error::msg)?),
            "integer" => draft.set(&self.path, last.trim().parse::<i64>().ok().context("write a whole number")?),
            "number" => draft.set(&self.path, last.trim().parse::<f64>().ok().context("write a number")?),
            "list" => draft.set(&self.path, Array::from_iter(values)),
            _ => {
                for (key, values) in pairs(values)? {
                    let last = values.last().map_or("", String::as_str);
                    let value: Value = match self.kind {
                        "switches" => switch(last).map_err(anyhow::Error::msg)?.into(),
                        "lists" => Array::from_iter(&values).into(),
                        _ => last.into(),
                    };
                    draft.set_in_map(&self.path, &key, value)?;
                }
                Ok(())
            }
        }
    }
}

/// From `KEY:VALUE`, or a JSON object.
fn pairs(texts: &[String]) -> anyhow::Result<BTreeMap<String, Vec<String>>> {
    let mut pairs = BTreeMap::<_, Vec<_>>::new();
    for text in texts {
        if let Ok(object) = serde_json::from_str::<BTreeMap<String, serde_json::Value>>(text) {
            for (key, value) in object {
                let items = value.as_array().cloned().unwrap_or(vec![value]);
                let plain = items.iter().map(|item| item.as_str().map_or(item.to_string(), String::from));
                pairs.entry(key).or_default().extend(plain);
            }
        } else if let Some((key, value)) = text.split_once(':').filter(|(key, _)| !key.is_empty()) {
            pairs.entry(key.into()).or_default().push(value.into());
        } else {
            bail!("write KEY:VALUE");
        }
    }
    Ok(pairs)
}

impl KeyFlags {
    pub fn write(&self, draft: &mut Draft) -> anyhow::Result<()> {
        for key in keys() {
            let values = self.0.get(&key.path).map_or(&[][..], Vec::as_slice);
            // The variable is often set for other reasons than a cache.
            let is_gcs = || draft.text("cache.Type").is_some_and(|kind| kind.to_lowercase().starts_with("gcs"));
            if key.path != "cache.gcs.CredentialsFile" || is_gcs() {
                key.write(values, draft).with_context(|| format!("--{}", key.flags[0]))?;
            }
        }
        Ok(())
    }
}

impl clap::Args for KeyFlags {
    fn augment_args(command: Command) -> Command {
        command.args(keys().iter().map(Key::argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for KeyFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let values = |key: Key| {
            // As with gitlab-runner, a list's flags add to its variable, which is one entry, commas and all.
            let adds = key.is_repeated() && matches.value_source(&key.path) == Some(ValueSource::CommandLine);
            let first = key.variable.filter(|_| adds).and_then(|name| env::var(name).ok());
            let given = matches.get_many::<String>(&key.path).into_iter().flatten().cloned();
            (key.path.clone(), first.into_iter().chain(given).filter(|value| !value.is_empty()).collect())
        };
        Ok(Self(keys().into_iter().map(values).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn flags_and_variables_are_spelt_as_gitlab_runner_spells_them() {
        let spelt: Vec<_> = keys()
            .iter()
            .map(|key| format!("{} --{} {}", key.path, key.flags[0], key.variable.as_deref().unwrap_or("-")))
            .collect();
        for expected in [
            "request_concurrency --request-concurrency RUNNER_REQUEST_CONCURRENCY",
            "cache.s3.ServerSideEncryptionKeyID --cache-s3-server-side-encryption-key-id CACHE_S3_SERVER_SIDE_ENCRYPTION_KEY_ID",
            "docker.userns_mode --docker-userns DOCKER_USERNS_MODE",
            "docker.enable_ipv6 --docker-enable-ipv6 -",
            "machine.IdleCount --machine-idle-nodes MACHINE_IDLE_COUNT",
            "machine.MachineName --machine-machine-name MACHINE_NAME",
        ] {
            assert!(spelt.iter().any(|line| line == expected), "{expected}");
        }
    }

    #[test]
    fn the_reader_knows_every_key_and_takes_its_kind() {
        for key in keys().iter().filter(|key| !["url", "executor", "machine.MachineDriver"].contains(&&*key.path)) {
            let mut draft = Draft::default();
            let kind = if key.path.starts_with("cache.s3") { "s3" } else { "gcs" };
            let base = [("token", "t"), ("executor", "docker+machine"), ("machine.MachineDriver", "google")];
            base.iter().chain(&[("cache.Type", kind)]).for_each(|(path, value)| draft.set(path, *value).unwrap());
            let value = if key.is_repeated() {
                "1:1"
            } else if key.kind == "text" {
                "1s"
            } else {
                "1"
            };
            key.write(&[value.into()], &mut draft).unwrap();
            let refusal = draft.load(Path::new("config.toml")).unwrap_err();
            let findings = format!("{refusal:?}");
            assert!(!findings.contains("not a known key") && !findings.contains("fit; write"), "{findings}");
        }
    }
}
