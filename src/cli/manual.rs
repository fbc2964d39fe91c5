//! `spotrunner completions` and `spotrunner man`, both made from the command line's own definition.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::{
    Man,
    roff::{Roff, bold, roman},
};

use super::CommandLine;

const SIGNALS: [(&str, &str); 3] = [
    ("HUP", "Reload the config. A change to the file does the same."),
    ("QUIT", "Take no more jobs, wait for the running ones, and exit."),
    ("TERM, INT", "Exit. Jobs run on, and the next start picks them up."),
];
const FILES: [(&str, &str); 4] = [
    ("/etc/gitlab-runner/config.toml", "The config, in gitlab-runner's format."),
    ("/var/lib/spotrunner/admin.sock", "The admin API, which the commands use."),
    ("/var/lib/spotrunner/admin.token", "The token for the API and the status page on listen_address."),
    ("/var/lib/spotrunner/read-only.token", "The same for looking, without the right to change anything."),
];

pub fn completions(shell: Shell) -> ExitCode {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut CommandLine::command(), "spotrunner", &mut script);
    ended(io::stdout().write_all(&script))
}

pub fn man() -> ExitCode {
    ended(write_page(&mut io::stdout().lock()))
}

fn ended(result: io::Result<()>) -> ExitCode {
    super::admin::conclude(result.map_err(Into::into))
}

/// One page for all the commands, where `clap_mangen` would make one for each.
fn write_page(out: &mut dyn Write) -> io::Result<()> {
    let mut program = CommandLine::command().disable_help_subcommand(true);
    program.build();
    let top = Man::new(program.clone());
    top.render_title(out)?;
    top.render_name_section(out)?;
    top.render_synopsis_section(out)?;
    top.render_options_section(out)?;
    let mut page = Roff::new();
    page.control("SH", ["COMMANDS"]);
    describe_commands(&mut page, &program);
    for (title, entries) in [("SIGNALS", &SIGNALS[..]), ("FILES", &FILES)] {
        page.control("SH", [title]);
        entries.iter().for_each(|(term, meaning)| define(&mut page, term, meaning));
    }
    page.to_writer(out)
}

fn describe_commands(page: &mut Roff, parent: &Command) {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        let usage = command.clone().render_usage().to_string();
        page.control("SS", [usage.trim_start_matches("Usage: ").lines().next().unwrap_or_default()]);
        page.text([roman(command.get_about().unwrap_or_default().to_string())]);
        for argument in command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help") {
            let short = argument.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
            let mut meaning = argument.get_help().unwrap_or_default().to_string();
            if argument.get_action().takes_values() && !argument.is_hide_default_value_set() {
                meaning.extend(argument.get_default_values().iter().map(|it| format!(" [default: {}]", it.display())));
            }
            meaning.extend(argument.get_env().map(|name| format!(" [env: {}]", name.display())));
            define(page, &format!("{short}{argument}"), meaning.trim());
        }
        describe_commands(page, command);
    }
}

fn define(page: &mut Roff, term: &str, meaning: &str) {
    page.control("TP", []).text([bold(term)]).text([roman(meaning)]);
}
