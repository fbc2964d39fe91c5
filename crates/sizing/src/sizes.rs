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

impl Size {
    /// Whether it has GPUs, and local SSDs. A job's need of them is not measured.
    fn fittings(&self) -> [bool; 2] {
        let has = |is_fitted: fn(&String) -> bool| self.machine_types.iter().any(is_fitted);
        [has(|name| name.starts_with("g2-")), has(|name| name.contains("lssd"))]
    }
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

    /// Of the sizes that have less than this one, and of those that have more.
    pub fn names_around(&self, size: usize) -> [Vec<String>; 2] {
        let known = self.list.iter().filter_map(|other| Some((other, other.machine?, self.list[size].machine?)));
        let differing = known.filter(|(other, its, own)| its != own && other.fittings() == self.list[size].fittings());
        let ordered = differing.filter(|(_, its, own)| own.covers(*its) || its.covers(*own));
        let (smaller, larger): (Vec<_>, Vec<_>) = ordered.partition(|(_, its, own)| own.covers(*its));
        [smaller, larger].map(|sizes| sizes.into_iter().map(|(other, ..)| other.name.clone()).collect())
    }

    /// Whether all that runs on the second runs on the first.
    pub fn covers(&self, larger: usize, smaller: usize) -> bool {
        let (larger, smaller) = (&self.list[larger], &self.list[smaller]);
        larger.fittings() == smaller.fittings() && larger.machine.zip(smaller.machine).is_some_and(|(a, b)| a.covers(b))
    }

    /// Those that `auto` may choose, each with its place.
    pub(crate) fn choices(&self) -> impl Iterator<Item = (usize, Machine)> {
        let alike = self.list.iter().enumerate().filter(|(_, size)| size.fittings() == self.list[0].fittings());
        alike.filter_map(|(index, size)| Some((index, size.machine?)))
    }

    /// Whether `auto` has somewhere to go after a job has run out of memory on this size.
    pub fn has_more_memory_than(&self, size: usize) -> bool {
        let own = self.list[0].machine.and(self.list[size].machine);
        own.is_some_and(|own| self.choices().any(|(_, other)| other.memory_mib > own.memory_mib))
    }
}
