//! `MachineOptions`: docker-machine's flags, as `name=value` or a bare name.

use std::cell::RefCell;

use super::{
    findings::{Place, suggestion},
    table::{Table, Value},
};

const NO_DOCKER_PORT: &str = "Docker's port is never opened";
/// Options that are unnecessary here, with the reason.
const WITHOUT_EFFECT: [(&[&str], &str); 4] = [
    (
        &["google-skip-firewall-create", "google-open-port"],
        "spotrunner makes no firewall rules, and needs only port 22 of its builders",
    ),
    (&["tls-san", "google-cos-tls-via-metadata"], NO_DOCKER_PORT),
    (
        &[
            "google-operation-backoff-initial-interval",
            "google-operation-backoff-randomization-factor",
            "google-operation-backoff-multipler",
            "google-operation-backoff-max-interval",
            "google-operation-backoff-max-elapsed-time",
        ],
        "spotrunner paces its own calls",
    ),
    (
        &["google-flex-stockout-cooldown", "google-flex-stockout-probe-lease"],
        "a placement that is sold out is always passed over for 3 minutes, and then tried with one VM",
    ),
];
/// Any other name that begins so is only warned of.
const FAMILIES: [(&str, &str); 5] = [
    ("swarm", NO_DOCKER_PORT),
    ("google-operation-backoff-", "spotrunner paces its own calls"),
    ("google-flex-stockout-", "spotrunner paces its own calls"),
    ("google-cos-", "it is not a known option"),
    ("google-provisioned-", "it is not a known option"),
];
/// Those whose value may differ from one VM to the next.
const MAY_HOLD_THE_NAME: [&str; 6] =
    ["google-label", "google-metadata", "google-tags", "engine-label", "engine-opt", "engine-env"];

pub(crate) struct Options<'a> {
    pub place: Place<'a>,
    given: Vec<Given<'a>>,
    asked: RefCell<Vec<String>>,
}

#[derive(Clone)]
pub(crate) struct Given<'a> {
    pub place: Place<'a>,
    name: String,
    pub value: String,
    pub is_from_environment: bool,
    bare: bool,
}

impl<'a> Options<'a> {
    /// `vm_name` takes the place of `%s` in `MachineOptionsWithName`.
    pub fn read(machine: &Table<'a>, vm_name: &str) -> Self {
        let mut given: Vec<_> = machine.items("MachineOptions").into_iter().filter_map(Given::read).collect();
        for mut option in machine.items("MachineOptionsWithName").into_iter().filter_map(Given::read) {
            if !MAY_HOLD_THE_NAME.contains(&option.name.as_str()) {
                option.place.error(format!("only these may hold the VM's name: {}", MAY_HOLD_THE_NAME.join(", ")));
            } else if !option.value.contains("%s") {
                option.place.error("needs a %s for the VM's name; without one, move it to MachineOptions");
            } else {
                let parts: Vec<_> = option.value.split("%%").map(|part| part.replace("%s", vm_name)).collect();
                option.value = parts.join("%");
                given.push(option);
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

    /// For an option that is left out, with a warning, if its value is not understood.
    pub fn advisory<T>(&self, name: &str, fix: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let option = self.mentions(name).pop().filter(Given::is_set)?;
        let parsed = parse(option.value.trim());
        if parsed.is_none() {
            option.place.warn(format!("has no effect: the value is not valid; {fix}"));
        }
        parsed
    }

    /// Where the option is given, unless it is empty or off there.
    pub fn in_use(&self, name: &str) -> Option<Place<'a>> {
        self.mentions(name).pop().filter(Given::is_set).map(|option| option.place)
    }

    pub fn is_in_file(&self, name: &str) -> bool {
        self.given.iter().any(|option| option.name == name)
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
        for (names, reason) in WITHOUT_EFFECT {
            let mentions = names.iter().flat_map(|name| self.mentions(name)).filter(Given::is_set);
            mentions.for_each(|option| option.place.warn(format!("has no effect: {reason}")));
        }
        for option in self.mentions("google-use-existing").into_iter().filter(Given::is_set) {
            let report = if option.is_from_environment { Place::warn } else { Place::error };
            report(&option.place, "is not supported; spotrunner only uses VMs that it made");
        }
        let asked = self.asked.take();
        self.place.reading.vocabulary.learn("MachineOptions", asked.clone());
        for option in self.given.iter().filter(|option| !asked.contains(&option.name)) {
            let hint = match option.name.as_str() {
                "google-spot" | "google-provisioning-model" => "; google-preemptible makes Spot VMs".into(),
                name => suggestion(name, asked.iter().map(String::as_str)),
            };
            match FAMILIES.iter().find(|(beginning, _)| option.name.starts_with(beginning)) {
                Some(_) if !option.is_set() => {}
                Some((_, reason)) => option.place.warn(format!("has no effect: {reason}{hint}")),
                // docker-machine refuses these too, and a misspelt `google-use-internal-ip-only` must not pass.
                None => option.place.error(format!("is not a known option, so correct or remove it{hint}")),
            }
        }
    }

    /// From the file, or else from the variable that docker-machine reads, such as `GOOGLE_ZONE`.
    fn mentions(&self, name: &str) -> Vec<Given<'a>> {
        self.asked.borrow_mut().push(name.into());
        let in_file: Vec<_> = self.given.iter().filter(|option| option.name == name).cloned().collect();
        let usual = name.to_ascii_uppercase().replace('-', "_");
        let variables = (name == "engine-install-url").then(|| "MACHINE_DOCKER_INSTALL_URL".into()).into_iter();
        let mut set =
            variables.chain([usual]).filter_map(|variable| Some((self.place.reading.variable(&variable)?, variable)));
        let Some((text, variable)) = set.next().filter(|_| in_file.is_empty()) else { return in_file };
        let place = Place { key: format!("${variable}, which stands for {name}"), ..self.place.clone() };
        let is_list = ["engine-registry-mirror", "google-location-zone"].contains(&name);
        let values = if is_list { text.split(',').map(str::trim).collect() } else { vec![text.as_str()] };
        let given = |value: &str| Given {
            place: place.clone(),
            name: name.into(),
            value: value.into(),
            is_from_environment: true,
            bare: false,
        };
        values.into_iter().map(given).collect()
    }
}

impl<'a> Given<'a> {
    fn read(item: Value<'a>) -> Option<Self> {
        let text = item.text().filter(|text| !text.trim().is_empty())?;
        let (name, value) = text.split_once('=').unwrap_or((&text, ""));
        // What follows a space may be a value, and so a secret.
        let (name, misplaced) = name.trim().split_once(' ').unwrap_or((name.trim(), ""));
        let name = name.trim_start_matches('-');
        let key = format!("{}: {}", item.place.key, name.escape_debug().take(64).collect::<String>());
        let place = Place { key, ..item.place };
        if !misplaced.is_empty() {
            place.error("write `=` between the option and its value");
            return None;
        }
        Some(Self {
            place,
            name: name.into(),
            value: value.into(),
            is_from_environment: false,
            bare: !text.contains('='),
        })
    }

    fn is_set(&self) -> bool {
        self.bare || !["", "false"].contains(&self.value.as_str())
    }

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
