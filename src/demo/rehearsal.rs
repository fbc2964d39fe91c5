//! The config that the demo's manager gets.
//!
//! It is written anew from a few settings, so nothing else in a user's file can take effect.

use std::{collections::BTreeSet, path::Path};

use anyhow::ensure;
use serde_json::json;
use spotrunner_config as config;
use spotrunner_config::{Pool, Runner, Settings};
use spotrunner_pool::{Idle, Policy, Reuse, Section};
use spotrunner_sandbox::compute::{Conditions, Group};
use spotrunner_sizing::Sizes;
use toml::{Table, Value, toml};

/// Every builder is a process on this machine.
const MOST_POOLS: usize = 10;
const MOST_OPTIONS: usize = 100;
const MOST_IDLE: u32 = 3;
const MOST_CONCURRENT: u32 = 8;
const MOST_CHOICES: usize = 10;
/// The name and zone of the stand-in for every instance group.
const GROUP: [&str; 2] = ["stand-in", "europe-north1-a"];

pub struct Rehearsal {
    concurrent: u32,
    /// `[[runners]]` tables, without address or token.
    runners: Vec<Table>,
    /// The idle count that the pool soon falls to, if it is worth waiting for.
    pub settles_at: Option<usize>,
    pub shows_sizes: bool,
    /// What the cloud never has, so that a stock-out can be tried.
    pub sold_out: Vec<String>,
    pub notes: Vec<String>,
}

impl Rehearsal {
    pub fn built_in() -> Self {
        let runner = toml! {
            name = "demo"
            limit = 8
            spotrunner = { jobs_per_builder = 2, size = "auto", sizes = { small = ["e2-small"] } }
            [machine]
            IdleCount = 1
            IdleTime = 4
            MachineDriver = "google"
            MachineName = "builder-%s"
            MachineOptions = [
                "google-project=demo", "google-zone=europe-north1-a", "google-machine-type=n2-standard-2",
                "google-preemptible", "google-no-service-account",
            ]
        };
        let note = "The pool runs 2 jobs on a builder, keeps 1 builder idle, and deletes others after 4 s unused.\n\
            It measures each job, and gives it the size `small` once that is known to do.\n";
        Self {
            concurrent: 4,
            runners: vec![runner],
            settles_at: Some(1),
            shows_sizes: true,
            sold_out: vec!["europe-north1-c SPOT".into()],
            notes: vec![note.into()],
        }
    }

    pub fn of(path: &Path) -> anyhow::Result<Self> {
        let settings = config::load(path)?.settings;
        let pools: Vec<_> =
            settings.runners.iter().filter_map(|runner| Some((runner, runner.pool.as_ref()?))).collect();
        if pools.is_empty() {
            return Self::without_pools(path, &settings);
        }
        let mut notes =
            vec![format!("Rehearsing the pools of {}, without its URLs, tokens, keys or scripts.", path.display())];
        let has_many_idle = pools.iter().any(|(_, Pool { policy, .. })| {
            policy.schedule.largest_idle_count() > most_idle(policy) || policy.min_builders > MOST_IDLE
        });
        if pools.len() > MOST_POOLS || has_many_idle || settings.concurrent > MOST_CONCURRENT {
            notes.push(format!(
                "To spare this machine, it is cut down to {MOST_CONCURRENT} jobs at once, \
                 {MOST_IDLE} idle builders a pool and {MOST_POOLS} pools."
            ));
        }
        if pools.iter().any(|(_, pool)| pool.executor.is_autoscaler()) {
            notes.push("A stand-in takes the place of each instance group, with a plain template.".into());
        }
        if pools.iter().any(|(_, pool)| {
            pool.shape.template.is_some()
                || pool.jump.is_some()
                || pool.setup.waits() > 0
                || !pool.setup.sysctls.is_empty()
        }) {
            notes.push(
                "Its builders are processes here, so no template, jump host, sysctl or readiness check is used.".into(),
            );
        }
        notes.push(String::new());
        let runners = pools.into_iter().take(MOST_POOLS).map(|(runner, pool)| runner_table(runner, pool)).collect();
        Ok(Self {
            concurrent: settings.concurrent.min(MOST_CONCURRENT),
            runners,
            settles_at: None,
            shows_sizes: false,
            sold_out: Vec::new(),
            notes,
        })
    }

    fn without_pools(path: &Path, settings: &Settings) -> anyhow::Result<Self> {
        let path = path.display();
        ensure!(!settings.runners.is_empty(), "{path} has no runner to rehearse. `spotrunner check` says why");
        let in_shell = |runner: &Runner| {
            toml! {
                name = (runner.id.as_str())
                executor = "shell"
                limit = (runner.limit.unwrap_or(0))
                request_concurrency = (runner.request_concurrency)
            }
        };
        let note = format!(
            "{path} has no pool, so no VM is made. Its runners' jobs run in a shell beside the manager,\n\
             at most {MOST_CONCURRENT} at once, without its URLs, tokens, keys or scripts.\n"
        );
        Ok(Self {
            concurrent: settings.concurrent.min(MOST_CONCURRENT),
            runners: settings.runners.iter().take(MOST_POOLS).map(in_shell).collect(),
            settles_at: None,
            shows_sizes: false,
            sold_out: Vec::new(),
            notes: vec![note],
        })
    }

    /// Gives the fake cloud the group that the config names.
    pub fn furnish(conditions: &mut Conditions) {
        let [name, place] = GROUP.map(String::from);
        let image = "projects/cos-cloud/global/images/family/cos-stable";
        let template = json!({
            "machineType": "e2-standard-2",
            "disks": [{ "boot": true, "autoDelete": true, "initializeParams": { "sourceImage": image } }],
            "networkInterfaces": [{ "network": "global/networks/default" }],
        });
        conditions.templates.insert(name.clone(), template);
        conditions.groups.insert(name.clone(), Group { place, template: name, ..Group::default() });
    }

    pub fn tokens(&self) -> Vec<String> {
        (1..=self.runners.len()).map(|number| format!("glrt-demo{number:05}-stand-in")).collect()
    }

    pub fn config(&self, gitlab_url: &str, key_file: &str) -> String {
        let complete = |(runner, token): (&Table, String)| {
            let mut table = toml! {
                url = gitlab_url
                token = token
                executor = "docker+machine"
                [cache]
                Type = "gcs"
                Shared = true
                gcs = { BucketName = "demo-cache", CredentialsFile = key_file }
            };
            table.extend(runner.clone());
            table
        };
        let runners: Vec<_> = self.runners.iter().zip(self.tokens()).map(complete).collect();
        let config = toml! {
            concurrent = (self.concurrent)
            check_interval = 1
            log_format = "json"
            listen_address = "127.0.0.1:0"
            runners = runners
        };
        config.to_string()
    }
}

fn runner_table(runner: &Runner, pool: &Pool) -> Table {
    let policy = &pool.policy;
    let reuse = match policy.reuse {
        Reuse::Any => "any",
        Reuse::Protect => "protect",
        Reuse::SameProject => "same-project",
    };
    let mut own = toml! {
        reuse = reuse
        jobs_per_builder = (policy.new_slots())
        min_builders = (policy.min_builders.min(MOST_IDLE))
        on_demand_limit = (policy.on_demand_limit)
        max_age = (format!("{}s", policy.max_age.as_secs()))
    };
    own.extend(size_keys(&policy.sizes));
    let mut table = toml! {
        name = (runner.id.as_str())
        executor = (runner.executor())
        request_concurrency = (runner.request_concurrency)
    };
    if pool.executor.is_autoscaler() {
        table.extend(toml! {
            limit = (runner.limit.unwrap_or(0))
            autoscaler = (autoscaler_table(pool))
        });
        own.extend(placement_keys(pool));
    } else {
        table.extend(toml! {
            limit = (policy.limit.unwrap_or(0))
            machine = (machine_table(pool))
        });
    }
    if runner.job.docker.is_some() {
        table.extend(toml! { docker = { privileged = (policy.privileged) } });
    }
    table.insert("spotrunner".into(), own.into());
    table
}

fn size_keys(sizes: &Sizes) -> Table {
    let named: Table =
        sizes.all()[1..].iter().map(|size| (size.name.clone(), size.machine_types[..1].to_vec().into())).collect();
    toml! {
        size = (sizes.usual_name())
        sizes = named
    }
}

fn machine_table(pool: &Pool) -> Table {
    let policy = &pool.policy;
    let mut machine = toml! {
        MachineDriver = "google"
        MachineName = (pool.name_template.as_str())
        MachineOptions = (options(pool))
        MaxBuilds = (policy.max_builds.unwrap_or(0))
        MaxGrowthRate = (policy.max_growth_rate.unwrap_or(0))
        autoscaling = (policy.schedule.sections().iter().map(section_table).collect::<Vec<_>>())
    };
    machine.extend(idle_keys(policy.schedule.otherwise()));
    machine
}

fn autoscaler_table(Pool { policy, shape, .. }: &Pool) -> Table {
    let timed = policy.schedule.sections().iter().map(|section| {
        let mut table = policy_table(section.idle, policy);
        table.extend(toml! {
            periods = (Vec::from_iter(section.periods.iter().map(|period| period.text())))
            timezone = (section.zone.name())
        });
        table
    });
    let policies = Vec::from_iter([policy_table(policy.schedule.otherwise(), policy)].into_iter().chain(timed));
    let [name, zone] = GROUP;
    toml! {
        plugin = "googlecloud"
        max_use_count = (policy.max_builds.unwrap_or(0))
        max_instances = (policy.limit.unwrap_or(0))
        policy = policies
        [plugin_config]
        name = name
        project = (shape.project.as_str())
        zone = zone
    }
}

fn policy_table(idle: Idle, policy: &Policy) -> Table {
    toml! {
        idle_count = (idle.count.min(most_idle(policy)))
        idle_time = (format!("{}s", idle.time.as_secs()))
        scale_factor = (idle.scale_factor)
        scale_factor_limit = (idle.scale_limit.unwrap_or(0).min(most_idle(policy)))
    }
}

/// In the unit of the pool's schedule.
fn most_idle(policy: &Policy) -> u32 {
    MOST_IDLE * if policy.idle_counts_slots { policy.new_slots() } else { 1 }
}

fn placement_keys(Pool { policy, shape, .. }: &Pool) -> Table {
    let first = |names: Vec<String>| {
        let mut seen = BTreeSet::new();
        Vec::from_iter(names.into_iter().filter(|name| seen.insert(name.clone())).take(MOST_CHOICES))
    };
    toml! {
        zones = (first(policy.placements.iter().map(|placement| placement.zone.replace('*', "a")).collect()))
        machine_types = (first(shape.selections.iter().filter(|it| it.variant.size.is_none()).filter_map(|selection| selection.machine_type.clone()).collect()))
        spot = (shape.spot)
    }
}

/// The fake has neither the user's template nor their address, so those VMs are plain ones here.
fn options(Pool { policy, shape, .. }: &Pool) -> Vec<String> {
    let mut options = vec![
        format!("google-project={}", shape.project),
        format!("google-machine-image={}", shape.image),
        format!("google-disk-size={}", shape.disk_size_gb.map(|size| size.to_string()).unwrap_or_default()),
        format!("google-disk-type={}", shape.disk_type.as_deref().unwrap_or_default()),
        format!("google-min-cpu-platform={}", shape.min_cpu_platform.as_deref().unwrap_or_default()),
        format!("google-preemptible={}", shape.spot),
        "google-no-service-account".into(),
    ];
    for placement in policy.placements.iter().filter(|placement| placement.is_default()) {
        let (zone, machine_type) = (placement.zone.replace('*', "a"), &placement.machine_type);
        let disk = placement.variant.disk_type.as_ref().map(|name| format!(",disk-type={name}")).unwrap_or_default();
        options.push(format!("google-flex-selection=machine-type={machine_type},zone={zone}{disk}"));
    }
    options.truncate(MOST_OPTIONS);
    options
}

fn section_table(section: &Section) -> Table {
    let mut table = idle_keys(section.idle);
    table.insert("Periods".into(), Value::Array(section.periods.iter().map(|period| period.text().into()).collect()));
    table.insert("Timezone".into(), section.zone.name().into());
    table
}

fn idle_keys(idle: Idle) -> Table {
    toml! {
        IdleCount = (idle.count.min(MOST_IDLE))
        IdleCountMin = (idle.count_min)
        IdleScaleFactor = (idle.scale_factor)
        IdleTime = (idle.time.as_secs() as i64)
    }
}
