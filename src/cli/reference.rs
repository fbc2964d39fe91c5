//! Holds docs/reference.md to the code.

use std::{collections::BTreeSet, env, fmt::Write, fs};

use clap::{Arg, Command, CommandFactory};
use spotrunner_config as config;
use spotrunner_metrics::Metrics;

use super::CommandLine;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference.md");
const GENERATED: &str = "\n## Commands\n";
const HEADINGS: &str = "| Argument | Variable | Meaning |\n|---|---|---|\n";
/// A flag of this many commands is described once.
const SHARED_FROM: usize = 5;

fn page() -> String {
    fs::read_to_string(PAGE).unwrap()
}

#[track_caller]
fn assert_agree<T: Ord + AsRef<str>>(code: BTreeSet<T>, page: BTreeSet<T>, fix: &str) {
    let lacks = |one: &BTreeSet<T>, other| one.difference(other).map(|row| format!("  {}\n", row.as_ref())).collect();
    let (missing, stale): (String, String) = (lacks(&code, &page), lacks(&page, &code));
    assert!(code == page, "docs/reference.md lacks:\n{missing}and has what the code lacks:\n{stale}{fix}");
}

#[test]
fn the_page_has_the_keys_and_options_that_the_reader_asks_for() {
    let (page, mut table, mut listed) = (page(), None, BTreeSet::new());
    for line in page.lines() {
        if line.starts_with('#') {
            table = match line.trim_start_matches(['#', ' ']) {
                "The top of the file" => Some(""),
                "Machine options" => Some("MachineOptions"),
                heading => heading.strip_prefix("`[").map(|name| name.trim_matches(['[', ']', '`'])),
            };
        } else if let (Some(table), Some(cell)) =
            (table, line.strip_prefix("| `").and_then(|row| row.split('|').next()))
        {
            listed.extend(cell.split('`').step_by(2).map(|key| format!("[{table}] {key}")));
        }
    }
    let asked = config::vocabulary().into_iter().map(|(table, key)| format!("[{table}] {key}"));
    assert_agree(asked.collect(), listed, "Each belongs in the first cell of a row, under its table's heading.");
}

#[test]
fn the_page_has_the_commands_and_metrics() {
    let (page, expected) = (page(), commands() + &metrics());
    let (written, generated) = page.split_once(GENERATED).expect("the page has the heading");
    if env::var_os("UPDATE_REFERENCE").is_some() {
        return fs::write(PAGE, format!("{written}{GENERATED}{expected}")).unwrap();
    }
    let fix = "Run: UPDATE_REFERENCE=1 cargo test --lib reference";
    assert_agree(expected.lines().collect(), generated.lines().collect(), fix);
    assert!(expected == generated, "a row of docs/reference.md is under another heading, or out of order. {fix}");
}

fn commands() -> String {
    let (root, mut commands) = (CommandLine::command(), Vec::new());
    gather(&root, "spotrunner".into(), &mut commands);
    let rows: Vec<_> = commands.iter().flat_map(|(_, command)| arguments(command)).map(row).collect();
    let is_shared = |row: &String| rows.iter().filter(|other| *other == row).count() >= SHARED_FROM;
    let shared: BTreeSet<_> = rows.iter().filter(|row| is_shared(row)).map(String::as_str).collect();
    let mut page = format!("\nMany commands share these flags.\n\n{HEADINGS}{}", String::from_iter(shared));
    for (name, command) in commands {
        let (shared, own): (Vec<_>, Vec<_>) = arguments(command).partition(|argument| is_shared(&row(argument)));
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        write!(page, "\n### `{name}`\n\n{}.", about.trim_end_matches('.')).unwrap();
        if !shared.is_empty() {
            let flags: Vec<_> = shared.iter().map(|flag| format!("`--{}`", flag.get_long().unwrap())).collect();
            write!(page, " It takes {}.", flags.join(", ")).unwrap();
        }
        page.push('\n');
        if !own.is_empty() {
            write!(page, "\n{HEADINGS}{}", own.into_iter().map(row).collect::<String>()).unwrap();
        }
    }
    page
}

fn gather<'a>(command: &'a Command, name: String, all: &mut Vec<(String, &'a Command)>) {
    all.push((name.clone(), command));
    for command in command.get_subcommands().filter(|command| !command.is_hide_set()) {
        gather(command, format!("{name} {}", command.get_name()), all);
    }
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|argument| !argument.is_hide_set())
}

fn row(argument: &Arg) -> String {
    let named = argument.get_value_names().and_then(|names| names.first()).map(ToString::to_string);
    let value = named.unwrap_or_else(|| argument.get_id().as_str().to_uppercase());
    let value = match argument.get_num_args() {
        _ if !argument.get_action().takes_values() => String::new(),
        _ if argument.is_positional() => value,
        Some(range) if range.min_values() == 0 => format!("[={value}]"),
        _ => format!(" {value}"),
    };
    let short = argument.get_short().map(|letter| format!("`-{letter}`, ")).unwrap_or_default();
    let long = argument.get_long().map(|long| format!("--{long}")).unwrap_or_default();
    let aliases: String =
        argument.get_visible_aliases().iter().flatten().map(|alias| format!(", `--{alias}`")).collect();
    let variable = argument.get_env().map(|name| format!("`{}`", name.display())).unwrap_or_default();
    let mut help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    if help.is_empty() {
        let choices = argument.get_possible_values();
        help = choices.iter().map(|choice| choice.get_name()).collect::<Vec<_>>().join(", ");
    }
    if let Some(default) = argument.get_default_values().first().filter(|_| !argument.is_hide_default_value_set()) {
        write!(help, " [default: {}]", default.display()).unwrap();
    }
    format!("| {short}`{long}{value}`{aliases} | {variable} | {} |\n", cell(&help))
}

fn metrics() -> String {
    let registry = Metrics::default().with_process();
    let mut metrics = registry.descriptions();
    metrics.sort_by_key(|metric| (!metric.name.starts_with("spotrunner"), metric.name.clone()));
    let mut page = "\n## Metrics\n\n| Name | Type | Labels | Meaning |\n|---|---|---|---|\n".to_owned();
    for metric in metrics {
        let labels: Vec<_> = metric.labels.iter().map(|label| format!("`{label}`")).collect();
        writeln!(page, "| `{}` | {} | {} | {} |", metric.name, metric.kind, labels.join(", "), cell(&metric.help))
            .unwrap();
    }
    let exposed = registry.render().unwrap();
    let names = exposed.lines().filter_map(|line| line.strip_prefix("# TYPE process_")?.split(' ').next());
    let names: Vec<_> = names.map(|name| format!("`process_{name}`")).collect();
    format!("{page}\nPrometheus's usual {} are there too, also with `spotrunner_` in front.\n", names.join(", "))
}

fn cell(text: &str) -> String {
    text.replace('|', "\\|").replace('\n', " ")
}
