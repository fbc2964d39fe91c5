//! Finds the VMs that gitlab-runner had docker-machine make from this config, under any token.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use regex::Regex;
use spotrunner_cloud::Gce;
use spotrunner_config::Settings;

use super::fleet::{Machine, Origin};

const PREFIX: &str = "runner-";

pub fn could_be(name: &str) -> bool {
    name.starts_with(PREFIX)
}

pub async fn find(cloud: &Gce, settings: &Settings) -> anyhow::Result<Vec<Machine>> {
    let pools = settings.runners.iter().filter_map(|runner| Some((runner, runner.pool.as_ref()?)));
    let pools = pools.filter(|(_, pool)| !pool.executor.is_autoscaler());
    let pools: Vec<_> = pools.map(|(runner, pool)| (runner, pool, pattern(&pool.name_template))).collect();
    let projects: BTreeSet<_> = pools.iter().map(|(_, pool, _)| &pool.shape.project).collect();
    ensure!(!projects.is_empty(), "the config has no docker+machine runner, so there is no name pattern to look for");
    let mut machines = Vec::new();
    for project in projects {
        let vms = cloud.legacy_vms(project).await.with_context(|| format!("cannot list the VMs of {project}"))?;
        for (vm, placement) in vms {
            let in_project = pools.iter().filter(|(_, pool, _)| pool.shape.project == *project);
            let fitting = in_project.filter_map(|(runner, pool, pattern)| {
                let token = &pattern.captures(&vm.name.name)?[1];
                Some((runner, pool, is_same_token(token, &runner.short_token)))
            });
            if let Some((runner, pool, has_current_token)) = fitting.min_by_key(|(_, _, is_current)| !is_current) {
                machines.push(Machine {
                    name: vm.name.clone(),
                    pool: runner.id.to_string(),
                    manager_id: None,
                    origin: Origin::Legacy { has_current_token },
                    state: vm.power.into(),
                    address: pool.access_to(&vm, &placement.machine_type).map(|access| access.address),
                    placement,
                    vm: Some(vm),
                });
            }
        }
    }
    machines.sort_by(|one, other| one.name.name.cmp(&other.name.name));
    Ok(machines)
}

/// `runner-<short token>-<MachineName>`, where `%s` is `<unix seconds>-<8 hex digits>`.
fn pattern(name_template: &str) -> Regex {
    let (before, after) = name_template.split_once("%s").unwrap_or((name_template, ""));
    // The template has gained this prefix if MachineName does not begin with a letter.
    let as_written = before.strip_prefix(PREFIX).unwrap_or(before);
    let [before, as_written, after] = [before, as_written, after].map(regex::escape);
    let pattern = format!("^{PREFIX}([a-z0-9-]{{1,9}})-(?:{before}|{as_written})[0-9]{{10}}-[0-9a-f]{{8}}{after}$");
    Regex::new(&pattern).expect("all that varies is escaped")
}

/// Releases of gitlab-runner have kept eight or nine characters, less those that a VM's name cannot hold.
fn is_same_token(in_name: &str, short_token: &str) -> bool {
    let fit = |length| {
        let kept = short_token.chars().take(length).filter(|letter| letter.is_ascii_alphanumeric() || *letter == '-');
        kept.collect::<String>().to_lowercase()
    };
    [fit(8), fit(9)].iter().any(|token| token.trim_start_matches('-') == in_name.trim_start_matches('-'))
}

#[cfg(test)]
mod tests {
    use super::{is_same_token, pattern};

    #[test]
    fn the_pattern_takes_any_token_and_only_its_own_machine_name() {
        let cases = [
            ("ci-%s", "runner-ab3de-g8i-ci-1700000000-0a1b2c3d", true),
            ("ci-%s", "runner-ab3defg8-ci-1700000000-0a1b2c3d", true),
            ("ci-%s-eu", "runner-ab3defg8-ci-1700000000-0a1b2c3d-eu", true),
            ("runner-%s", "runner-ab3defg8-1700000000-0a1b2c3d", true),
            ("runner-%s", "runner-ab3defg8-runner-1700000000-0a1b2c3d", true),
            ("ci-%s", "runner-ab3defg8-large-ci-1700000000-0a1b2c3d", false),
            ("ci-%s", "runner-ab3defg8-ci-large-1700000000-0a1b2c3d", false),
            ("ci-%s", "runner-ab3defg8-ci-1700000000-0a1b2c3d-eu", false),
            ("ci-%s", "runner-ab3defg8-ci-manager", false),
            ("ci-%s", "ci-1700000000-0a1b2c3d", false),
        ];
        for (template, name, fits) in cases {
            assert_eq!(pattern(template).is_match(name), fits, "{template} {name}");
        }
    }

    #[test]
    fn a_token_is_known_in_each_form_that_names_hold() {
        assert!(is_same_token("ab3defg8", "aB3_deFg8") && is_same_token("ab3defg", "aB3_deFg8"));
        assert!(!is_same_token("ab3", "aB3_deFg8") && !is_same_token("zb3defg8", "aB3_deFg8"));
    }
}
