//! The steps from spotrunner back to gitlab-runner.

use std::{path::Path, time::Duration};

use anyhow::ensure;
use spotrunner_config::KeptTokens;

use super::{
    Arguments, Plan, STATE_FOLDER, admin_command,
    drop_in::{ENVIRONMENT_FILE, Fence, OurService},
    old_service::{self, OldService},
    record::Record,
    remove,
    unit::{Unit, reload_units},
};

pub fn plan(arguments: &Arguments) -> anyhow::Result<Plan> {
    let mut plan = Plan::default();
    let Some(old) = Record::read()?.old else {
        plan.result = "There is nothing to undo: no migration is in force on this machine.".into();
        return Ok(plan);
    };
    let (ours, timeout) = (Unit::ours(), arguments.timeout);

    let unit = old.unit.clone();
    plan.step(format!("Drain {ours}: wait while its jobs finish and its builders are deleted"), move || {
        drain(&unit, timeout)
    });
    plan.step(format!("Stop {ours}"), || Unit::ours().order("stop"));
    let unit = old.unit.clone();
    plan.step(format!("Unmask {unit}"), move || unmask(&unit, timeout));
    let unit = old.unit.clone();
    plan.step(format!("Write any token that spotrunner has rotated into {}", old.config.display()), move || {
        hand_over_tokens(&unit)
    });
    let unit = old.unit.clone();
    plan.step(format!("Disable {ours}, and start {unit}"), move || start(&unit));
    let mut lines = vec![format!("Remove {} and {ENVIRONMENT_FILE}", OurService::path().display())];
    lines.extend(
        Record::read()?.grants.iter().map(|grant| format!("restore the group and mode of {}", grant.path.display())),
    );
    plan.step(lines.join("\n"), clear_up);
    plan.result = format!(
        "{} runs again. spotrunner stays drained until `spotrunner migrate --apply` or `spotrunner resume`.",
        old.unit
    );
    Ok(plan)
}

fn drain(old: &Unit, timeout: Duration) -> anyhow::Result<()> {
    let ours = Unit::ours();
    if ours.properties()?.main_process().is_none() {
        let has_taken_over = ours.boot_link().exists() && old.properties()?.main_process().is_none();
        if !has_taken_over {
            return Ok(());
        }
        // Jobs and builders outlive the service. That it cannot start may be the very reason for going back.
        if ours.order("start").is_err() {
            println!(
                "     It does not start, so it cannot be drained. `spotrunner machine ls` shows any builders that are left."
            );
            return Ok(());
        }
    }
    Record::change(|record| record.drained = true)?;
    admin_command(&["drain", "--wait", "--timeout", &format!("{}s", timeout.as_secs().max(1))])
}

fn unmask(unit: &Unit, timeout: Duration) -> anyhow::Result<()> {
    // After an interrupted migration it may still be finishing jobs, and will exit when they end.
    if Fence(unit).path().exists() {
        reload_units()?;
        old_service::let_finish(unit, timeout)?;
    }
    unit.unmask()?;
    reload_units()?;
    ensure!(unit.properties()?.is_loaded(), "{unit} is gone; install gitlab-runner again");
    Ok(())
}

/// Reads the unit anew, since a token that comes from a variable must be changed there by hand.
fn hand_over_tokens(unit: &Unit) -> anyhow::Result<()> {
    let old = OldService::read(unit, &unit.properties()?)?;
    let variables = old.variables();
    KeptTokens::read(Path::new(STATE_FOLDER))?.save_to_with(&old.config, &|name| variables.get(name).cloned())?;
    Ok(())
}

fn start(unit: &Unit) -> anyhow::Result<()> {
    Unit::ours().order("disable")?;
    remove(&Fence(unit).path())?;
    reload_units()?;
    unit.order("start")
}

fn clear_up() -> anyhow::Result<()> {
    remove(&OurService::path())?;
    remove(Path::new(ENVIRONMENT_FILE))?;
    reload_units()?;
    Record::read()?.grants.iter().rev().try_for_each(|grant| grant.take_back())?;
    Record::change(|record| (record.old, record.grants) = (None, Vec::new()))
}
