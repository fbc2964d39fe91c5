//! `--help`, with the commands grouped by task. clap has one heading for them all.

use clap::Command;

const TASKS: [(&str, &[&str]); 7] = [
    ("Try it and set it up", &["demo", "check", "scan", "doctor", "migrate", "run"]),
    ("See what it does", &["status", "pools", "builders", "jobs", "events", "machine"]),
    ("Steer it", &["scale", "drain", "resume", "reload"]),
    ("Count the cost", &["cost", "prices", "history"]),
    ("Make it cheaper or faster", &["sizes", "simulate", "tune", "bake"]),
    ("Manage runners and tokens", &["register", "verify", "list", "unregister", "reset-token", "save-tokens"]),
    ("Install beside it", &["completions", "man"]),
];

pub fn grouped(program: Command) -> Command {
    let (heading, literal) = (*program.get_styles().get_header(), *program.get_styles().get_literal());
    let mut commands = String::new();
    for (task, names) in TASKS {
        commands += &format!("{heading}{task}:{heading:#}\n");
        for command in names.iter().filter_map(|name| program.find_subcommand(name)) {
            let (name, about) = (command.get_name(), command.get_about().unwrap_or_default());
            commands += &format!("  {literal}{name:12}{literal:#} {about}\n");
        }
        commands.push('\n');
    }
    program.help_template(format!(
        "{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{commands}{heading}Options:{heading:#}\n{{options}}\n\n\
         `spotrunner COMMAND --help` says more."
    ))
}

#[test]
fn each_command_is_listed_once() {
    let program = <super::CommandLine as clap::CommandFactory>::command();
    let help = grouped(program.clone()).render_help().to_string();
    for name in program.get_subcommands().filter(|command| !command.is_hide_set()).map(Command::get_name) {
        assert_eq!(help.lines().filter(|line| line.starts_with(&format!("  {name} "))).count(), 1, "{name} in {help}");
    }
}
