//! The config that a seed stands for, and the operator's edits of it.

use std::path::Path;

use sha2::{Digest, Sha256};
use spotrunner_config as config;
use spotrunner_config::Settings;

use super::sizes::SIZES;

const JUMP_HOST: &str = r#", jump_host = "ci@jump.test", jump_host_key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcH""#;
pub const ZONES: [&str; 2] = ["europe-north1-a", "europe-north1-b"];
pub const RUNNERS: usize = 3;

#[derive(Clone, Debug)]
pub struct Setup {
    pub concurrent: u32,
    pub limit: u32,
    pub max_builds: u32,
    pub slots: u32,
    /// For jobs that name none. `None` if the pools have no sizes.
    pub size: Option<&'static str>,
    pub on_demand_limit: u32,
    pub long_polling: bool,
    pub idle_count: u32,
    pub min_builders: u32,
    pub has_jump_host: bool,
    /// Raised for each change of the shape, and of the image behind the family.
    pub shape: u32,
    pub image: u32,
    idle_time: u32,
    max_growth_rate: u32,
    request_concurrency: u32,
    pub entries: Vec<Entry>,
    /// How often each runner's token has been rotated.
    rotations: [u32; RUNNERS],
}

/// One `[[runners]]` table.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// As GitLab knows it, by its token. Entries may share one.
    pub runner: usize,
    pub is_local: bool,
    pub is_present: bool,
    /// Entries may share one, too.
    name: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Edit {
    Rename,
    RotateToken,
    Swap,
    /// Or put back.
    Remove,
    Reshape,
    Reslot,
    NewImage,
}

impl Setup {
    pub fn choose(random: &mut fastrand::Rng) -> Self {
        let limit = random.u32(..5);
        let entry = |runner, is_local, name| Entry { runner, is_local, is_present: true, name };
        let mut entries = vec![entry(0, false, 0), entry(1, true, random.u32(..2))];
        if random.bool() {
            entries.push(entry(random.usize(..RUNNERS), random.bool(), random.u32(..3)));
        }
        random.shuffle(&mut entries);
        Self {
            concurrent: random.u32(1..7),
            limit,
            min_builders: random.u32(..6).saturating_sub(2).min(if limit == 0 { 3 } else { limit }),
            has_jump_host: random.u32(..4) == 0,
            shape: 0,
            image: 0,
            max_builds: [0, 0, 0, 1, 2, 5][random.usize(..6)],
            slots: choose_slots(random),
            size: ["auto", "auto", "auto", "default", "small"].get(random.usize(..10)).copied(),
            on_demand_limit: random.u32(..2),
            long_polling: random.bool(),
            idle_count: random.u32(..3),
            idle_time: random.u32(..40),
            max_growth_rate: random.u32(..4),
            request_concurrency: random.u32(1..4),
            entries,
            rotations: [0; RUNNERS],
        }
    }

    pub fn edit(&mut self, edit: Edit, random: &mut fastrand::Rng) {
        let (index, other) = (random.usize(..self.entries.len()), random.usize(..self.entries.len()));
        let is_the_last = self.entries.iter().filter(|entry| entry.is_present).count() == 1;
        let entry = &mut self.entries[index];
        match edit {
            Edit::Rename => entry.name = random.u32(..4),
            Edit::RotateToken => self.rotations[entry.runner] += 1,
            Edit::Swap => self.entries.swap(index, other),
            Edit::Remove => entry.is_present = !entry.is_present || is_the_last,
            Edit::Reshape => self.shape += 1,
            Edit::Reslot => (self.slots, self.shape) = (choose_slots(random), self.shape + 1),
            Edit::NewImage => self.image += 1,
        }
    }

    pub fn edition(&self) -> (u32, u32) {
        (self.shape, self.image)
    }

    /// Each has its own limits and floor, and they may pass builders among them.
    pub fn pools_of(&self, runner: usize) -> u32 {
        self.entries.iter().filter(|entry| entry.runner == runner && !entry.is_local).count() as u32
    }

    pub fn settings(&self) -> Settings {
        let tables: String = self.entries.iter().filter(|it| it.is_present).map(|it| self.table(it)).collect();
        let text = format!("concurrent = {}\n{tables}", self.concurrent);
        let mut settings = config::parse(&text, Path::new("/nonexistent/config.toml")).unwrap().settings;
        for runner in &mut settings.runners {
            let owner = runner_of(runner.token.expose());
            let former = (0..self.rotations[owner]).map(|rotation| hex::encode(Sha256::digest(token(owner, rotation))));
            runner.former_tokens = former.collect();
        }
        settings
    }

    fn table(&self, &Entry { runner, is_local, name, .. }: &Entry) -> String {
        let Self { limit, max_builds, slots, on_demand_limit, min_builders, shape, idle_count, idle_time, .. } = self;
        let ([first, second], requests, rate) = (ZONES, self.request_concurrency, self.max_growth_rate);
        let jump = if self.has_jump_host { JUMP_HOST } else { "" };
        let sizes = self.size.map(|size| format!(r#", size = "{size}", {SIZES}"#)).unwrap_or_default();
        let token = token(runner, self.rotations[runner]);
        let head = format!(
            r#"
            [[runners]]
            name = "ci-{name}"
            url = "http://gitlab.test"
            token = "{token}"
            output_limit = 8
            feature_flags = {{ FF_TIMESTAMPS = false }}
            "#
        );
        if is_local {
            return head + "executor = \"shell\"\n";
        }
        format!(
            r#"{head}
            executor = "docker+machine"
            limit = {limit}
            request_concurrency = {requests}
            docker = {{ image = "alpine", privileged = true }}
            spotrunner = {{ jobs_per_builder = {slots}, on_demand_limit = {on_demand_limit}, min_builders = {min_builders}{jump}{sizes} }}
            [runners.machine]
            MachineDriver = "google"
            MachineName = "ci-%s"
            MachineOptions = ["google-project=simulated", "google-zone={first}", "google-zone={second}", "google-machine-type=n2-standard-2", "google-preemptible", "google-label=shape:{shape}", "google-label=runner:{runner}"]
            IdleCount = {idle_count}
            IdleTime = {idle_time}
            MaxBuilds = {max_builds}
            MaxGrowthRate = {rate}
            "#
        )
    }
}

fn choose_slots(random: &mut fastrand::Rng) -> u32 {
    [1, 1, 2, 3, 4, 64][random.usize(..6)]
}

fn token(runner: usize, rotation: u32) -> String {
    format!("{runner}-{rotation}-token")
}

/// Of a token, or of its start.
pub fn runner_of(token: &str) -> usize {
    token[..1].parse().unwrap()
}
