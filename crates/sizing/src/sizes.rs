//! A pool's sizes, and what a job or the config asks of them.

use crate::Machine;

pub const DEFAULT: &str = "default";
pub const AUTO: &str = "auto";

#[derive(Clone, Debug, PartialEq)]
pub struct Size {
    pub name: String,
    /// In order of preference.
    pub machine_types: Vec<String>,
    /// What each of those has at least. `None` if one is not known.
    pub machine: Option<Machine>,
    /// Of the first, in a unit that serves only to compare the pool's sizes.
    pub price: Option<f64>,
}

/// The first is `default`. A size's place in the list stands for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Sizes {
    list: Vec<Size>,
    /// For a job that asks for none.
    pub usual: Wish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    Size(usize),
    Auto,
}

impl Default for Sizes {
    fn default() -> Self {
        Self::new(Vec::new(), [], |_| None)
    }
}

impl Sizes {
    /// Prices count only if every size has one, since they cannot be compared with vCPUs.
    pub fn new(
        default_types: Vec<String>,
        named: impl IntoIterator<Item = (String, Vec<String>)>,
        price: impl Fn(&str) -> Option<f64>,
    ) -> Self {
        let size = |(name, machine_types): (String, Vec<String>)| {
            let machines: Option<Vec<_>> = machine_types.iter().map(|name| Machine::of(name)).collect();
            let machine = machines.and_then(|machines| machines.into_iter().reduce(Machine::least));
            Size { name, machine, price: machine_types.first().and_then(|name| price(name)), machine_types }
        };
        let mut list: Vec<_> = [(DEFAULT.into(), default_types)].into_iter().chain(named).map(size).collect();
        if list.iter().any(|size| size.price.is_none()) {
            for size in &mut list {
                size.price = size.machine_types.first().and_then(|name| Machine::of(name)).map(Machine::weight);
            }
        }
        Self { list, usual: Wish::Size(0) }
    }

    pub fn all(&self) -> &[Size] {
        &self.list
    }

    /// Whether there is any but `default`.
    pub fn has_choice(&self) -> bool {
        self.list.len() > 1
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.list.iter().position(|size| size.name.eq_ignore_ascii_case(name))
    }

    /// `None` if the text is neither empty, nor `auto`, nor a size's name.
    pub fn wish(&self, text: &str) -> Option<Wish> {
        match text.trim() {
            "" => Some(self.usual),
            text if text.eq_ignore_ascii_case(AUTO) => Some(Wish::Auto),
            text => self.find(text).map(Wish::Size),
        }
    }

    /// A size's name, or `auto`.
    pub fn usual_name(&self) -> &str {
        if let Wish::Size(size) = self.usual { &self.list[size].name } else { AUTO }
    }

    /// That of most jobs, as far as can be known ahead.
    pub fn usual_size(&self) -> usize {
        if let Wish::Size(size) = self.usual { size } else { 0 }
    }

    /// All that [`Self::wish`] takes, for a message.
    pub fn names(&self) -> String {
        let names = self.list.iter().map(|size| size.name.as_str());
        Vec::from_iter(names.chain(self.has_choice().then_some(AUTO))).join(", ")
    }

    /// Whether all that runs on the second runs on the first.
    pub fn covers(&self, larger: usize, smaller: usize) -> bool {
        self.list[larger].machine.zip(self.list[smaller].machine).is_some_and(|(one, other)| one.covers(other))
    }

    /// Whether `auto` has somewhere to go after a job has run out of memory on this size.
    pub fn has_more_memory_than(&self, size: usize) -> bool {
        let memory = |size: &Size| size.machine.map(|machine| machine.memory_mib);
        let is_known = self.list[0].machine.is_some();
        is_known && memory(&self.list[size]).is_some_and(|own| self.list.iter().any(|other| memory(other) > Some(own)))
    }
}
