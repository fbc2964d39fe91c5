//! Writes a schedule of plain counts and times as the keys of `[runners.machine]`, and into a file.

use anyhow::Context;
use spotrunner_pool::{Idle, Period, Schedule};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table};

use super::document::{runners, set, spelling};
use crate::{Document, Runner, idle_policies};

/// To follow the heading `[runners.machine]`.
pub fn idle_keys(schedule: &Schedule) -> String {
    let keys = |idle: Idle, indent: &str| {
        format!("{indent}IdleCount = {}\n{indent}IdleTime = {}\n", idle.count, idle.time.as_secs())
    };
    let mut text = keys(schedule.otherwise(), "    ");
    for section in schedule.sections() {
        let periods: Vec<_> = section.periods.iter().map(Period::text).collect();
        text += "    [[runners.machine.autoscaling]]\n";
        text += &format!("      Periods = {periods:?}\n      Timezone = {:?}\n", section.zone.name());
        text += &keys(section.idle, "      ");
    }
    text
}

impl Document {
    /// The text, with the schedule in place of all the idle settings of these runners.
    pub fn with_schedule(&self, chosen: &[&Runner], schedule: &Schedule) -> anyhow::Result<String> {
        let (entries, (mut toml, key)) = (self.entries()?, self.parse()?);
        for (entry, runner) in entries.iter().zip(runners(&mut toml, &key)?.iter_mut()) {
            let is_entry =
                |it: &&&Runner| (&it.name, &it.token, it.executor()) == (&entry.name, &entry.token, &entry.executor);
            match chosen.iter().find(is_entry).and_then(|runner| runner.pool.as_ref()) {
                Some(pool) if pool.executor.is_autoscaler() => set_policies(headed(runner, "autoscaler")?, schedule)?,
                Some(_) => set_idle_keys(headed(runner, "machine")?, schedule)?,
                None => {}
            }
        }
        Ok(toml.to_string())
    }
}

/// An inline table cannot hold headed ones, so it is given a heading.
fn headed<'a>(runner: &'a mut Table, name: &str) -> anyhow::Result<&'a mut Table> {
    let key = spelling(runner, name);
    if runner.get(&key).is_some_and(Item::is_inline_table)
        && let Some(Ok(table)) = runner.remove(&key).map(Item::into_table)
    {
        runner.insert(&key, table.into());
    }
    runner.get_mut(&key).and_then(Item::as_table_mut).with_context(|| format!("a pool has no [runners.{name}]"))
}

fn set_idle_keys(machine: &mut Table, schedule: &Schedule) -> anyhow::Result<()> {
    let new: DocumentMut = idle_keys(schedule).parse()?;
    machine.retain(|key, _| {
        let key = key.to_lowercase();
        !(key.starts_with("offpeak") || ["idlecountmin", "idlescalefactor", "autoscaling"].contains(&&*key))
    });
    for key in ["IdleCount", "IdleTime"] {
        set(machine, key, new[key].as_value().context("the key was just written")?.clone(), 2);
    }
    if let Some(sections) = new.get("runners").and_then(|it| it["machine"]["autoscaling"].as_array_of_tables()) {
        machine.insert("autoscaling", sections.iter().map(unplaced).collect::<ArrayOfTables>().into());
    }
    Ok(())
}

fn set_policies(autoscaler: &mut Table, schedule: &Schedule) -> anyhow::Result<()> {
    let new: DocumentMut = idle_policies(schedule)?.parse()?;
    let policies = new["runners"]["autoscaler"]["policy"].as_array_of_tables().context("they were just written")?;
    autoscaler.retain(|key, _| !key.eq_ignore_ascii_case("policy"));
    autoscaler.insert("policy", policies.iter().map(unplaced).collect::<ArrayOfTables>().into());
    Ok(())
}

/// A parsed table would be printed at its position in the text that it came from.
fn unplaced(table: &Table) -> Table {
    let mut table = table.clone();
    table.set_position(None);
    table
}

#[cfg(test)]
mod tests {
    use std::{fs, time::Duration};

    use spotrunner_pool::Section;

    use super::*;
    use crate as config;

    #[test]
    fn a_schedule_replaces_the_chosen_runners_idle_settings_however_they_are_written() {
        let machine =
            r#"MachineDriver = "google"; MachineOptions = ["google-project=builds"]; MaxBuilds = 7; idlecount = 9"#;
        let runner = |token: &str| {
            format!("[[runners]]\nurl = 'https://a.test'\ntoken = '{token}'\nexecutor = 'docker+machine'\n")
        };
        let (headed, inline) = (machine.replace("; ", "\n"), machine.replace(';', ","));
        let section = "[[runners.machine.autoscaling]]\nPeriods = ['* * 1 * * * *']\nIdleCount = 8";
        let text = [
            format!("{}[runners.machine]\n{headed}\nIdleScaleFactor = 2.0\n{section}\n", runner("first")),
            format!("{}[runners.machine] # Stays.\n{headed}\n{section}\n", runner("second")),
            format!("{}machine = {{ {inline}, OffPeakPeriods = ['* * 1 * * * *'] }}\n", runner("third")),
        ];
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.toml");
        fs::write(&path, text.concat()).unwrap();
        let idle = |count| Idle { count, time: Duration::from_secs(30), ..Idle::default() };
        let periods = vec!["* * 9-17 * * mon-fri *".parse().unwrap()];
        let schedule = Schedule::new(idle(1), vec![Section { periods, zone: chrono_tz::Asia::Tokyo, idle: idle(4) }]);

        let before = config::load(&path).unwrap().settings.runners;
        let copy = Document::read(&path).unwrap().with_schedule(&[&before[0], &before[2]], &schedule).unwrap();
        let after = config::parse(&copy, &path).unwrap().settings.runners;
        assert!(copy.contains(&text[1]) && !copy.contains("OffPeak"), "{copy}");
        for policy in [0, 2].map(|index| &after[index].pool.as_ref().unwrap().policy) {
            assert_eq!(format!("{:?}", policy.schedule), format!("{schedule:?}"));
            assert_eq!(policy.max_builds, Some(7));
        }
    }
}
