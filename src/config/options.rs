//! `MachineOptions`: docker-machine's flags, as `name=value` or a bare name.

use std::cell::RefCell;

use super::{
    findings::{Place, suggestion},
    table::Table,
};

/// Names, or their beginnings, with the reason that they have no effect.
const WITHOUT_EFFECT: [(&[&str], &str); 6] = [
    (
        &["google-skip-firewall-create", "google-open-port"],
        "spotrunner makes no firewall rules, and needs only port 22 of its builders",
    ),
    (&["tls-san", "google-cos-tls-via-metadata", "swarm"], "Docker's port is never opened"),
    (&["google-operation-backoff-", "google-flex-stockout-"], "spotrunner paces its own calls"),
    (&["google-bulk-insert"], "builders are created side by side anyway"),
    (&["google-cos-"], "a builder is ready once it has pulled the helper image"),
    (
        &["google-accelerator", "google-maintenance-policy", "google-provisioned-"],
        "it is not supported, and VMs are made without it",
    ),
];
/// Dropping one of these would put VMs where their owner does not expect them.
const REFUSED: [(&[&str], &str); 3] = [
    (&["google-address"], "builders cannot share one address, so use Cloud NAT"),
    (&["google-use-existing"], "spotrunner only uses VMs that it made"),
    (
        &["google-region", "google-location-zone", "google-flex-selection"],
        "repeat google-zone and google-machine-type in order of preference",
    ),
];

pub(super) struct Options<'a> {
    pub place: Place<'a>,
    given: Vec<Given<'a>>,
    asked: RefCell<Vec<String>>,
}

#[derive(Clone)]
pub(super) struct Given<'a> {
    pub place: Place<'a>,
    name: String,
    pub value: String,
    bare: bool,
}

impl<'a> Options<'a> {
    pub fn read(machine: &Table<'a>) -> Self {
        let mut given = Vec::new();
        for item in machine.items("MachineOptions") {
            let Some(text) = item.text().filter(|text| !text.trim().is_empty()) else { continue };
            let (name, value) = text.split_once('=').unwrap_or((&text, ""));
            // What follows a space may be a value, and so a secret.
            let (name, misplaced) = name.trim().split_once(' ').unwrap_or((name.trim(), ""));
            let name = name.trim_start_matches('-');
            let key = format!("{}: {}", item.place.key, name.escape_debug().take(64).collect::<String>());
            let place = Place { key, ..item.place };
            if misplaced.is_empty() {
                given.push(Given { place, name: name.into(), value: value.into(), bare: !text.contains('=') });
            } else {
                place.error("write `=` between the option and its value");
            }
        }
        Self { place: machine.at("MachineOptions"), given, asked: RefCell::default() }
    }

    /// The option's values in order, leaving out empty ones.
    pub fn all(&self, name: &str) -> Vec<Given<'a>> {
        let mut all = self.mentions(name);
        all.iter().filter(|option| option.bare).for_each(|option| option.place.error(format!("write {name}=VALUE")));
        all.retain(|option| !option.value.is_empty());
        all
    }

    /// The last value, as docker-machine takes it.
    pub fn one(&self, name: &str) -> Option<Given<'a>> {
        let mut all = self.all(name);
        let last = all.pop()?;
        for earlier in all.iter().filter(|earlier| earlier.value != last.value) {
            earlier.place.warn("has no effect: the option is given again, and the last one wins");
        }
        Some(last)
    }

    pub fn checked(&self, name: &str, fits: impl Fn(&str) -> bool, fix: &str) -> Option<String> {
        let option = self.one(name)?;
        if !fits(&option.value) {
            option.reject(fix);
        }
        Some(option.value)
    }

    pub fn is_on(&self, name: &str) -> bool {
        let Some(option) = self.mentions(name).pop() else { return false };
        match option.value.to_ascii_lowercase().as_str() {
            "" => option.bare,
            "true" | "t" | "1" => true,
            "false" | "f" | "0" => false,
            _ => {
                option.reject("write true or false");
                false
            }
        }
    }

    pub fn report_the_rest(self) {
        let asked = self.asked.take();
        for option in self.given.iter().filter(|option| !asked.contains(&option.name)) {
            let reason_in = |table: &[(&[&str], &'static str)]| {
                let row = table.iter().find(|(names, _)| names.iter().any(|name| option.name.starts_with(name)));
                row.map(|&(_, reason)| reason)
            };
            let is_off = !option.bare && ["", "false"].contains(&option.value.as_str());
            match (reason_in(&WITHOUT_EFFECT), reason_in(&REFUSED)) {
                (Some(_), _) | (_, Some(_)) if is_off => {}
                (Some(reason), _) => option.place.warn(format!("has no effect: {reason}")),
                (_, Some(fix)) => option.place.error(format!("is not supported; {fix}")),
                // docker-machine refuses these too, and a misspelt `google-use-internal-ip-only` must not pass.
                (None, None) => {
                    let hint = suggestion(&option.name, asked.iter().map(String::as_str));
                    option.place.error(format!("is not a known option, so correct or remove it{hint}"));
                }
            }
        }
    }

    /// From the file, or else from the variable that docker-machine reads, such as `GOOGLE_ZONE`.
    fn mentions(&self, name: &str) -> Vec<Given<'a>> {
        self.asked.borrow_mut().push(name.into());
        let mut mentions: Vec<_> = self.given.iter().filter(|option| option.name == name).cloned().collect();
        let variable = name.to_ascii_uppercase().replace('-', "_");
        if let Some(value) = self.place.reading.variable(&variable).filter(|_| mentions.is_empty()) {
            let place = Place { key: format!("${variable}, which stands for {name}"), ..self.place.clone() };
            mentions.push(Given { place, name: name.into(), value, bare: false });
        }
        mentions
    }
}

impl Given<'_> {
    pub fn reject(&self, fix: &str) {
        let joined = self.value.contains(",google-") || self.value.contains(",engine-");
        let fix = if joined { "it holds several options joined by commas, so give each its own quotes" } else { fix };
        self.place.error(format!("the value is not valid; {fix}"));
    }

    pub fn pair(&self, separator: char) -> Option<(String, String)> {
        let pair = self.value.split_once(separator).filter(|(key, _)| !key.is_empty());
        if pair.is_none() {
            self.reject(&format!("write {}=KEY{separator}VALUE", self.name));
        }
        pair.map(|(key, value)| (key.into(), value.into()))
    }

    pub fn comma_list(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }
}
