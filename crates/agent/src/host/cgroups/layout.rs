//! Where a slot's cgroup is, under each of Docker's two ways of naming them.

use spotrunner_job::lexical_path::rooted;

#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    Systemd,
    Files,
}

pub struct Layout {
    pub name: String,
    /// The name of the group that holds all jobs.
    pub parent: String,
    /// From the hierarchy's root.
    pub path: String,
}

impl Layout {
    /// `within` is the operator's `cgroup_parent`, or empty.
    pub fn new(driver: Driver, within: &str, slot: u32) -> Self {
        if driver == Driver::Files {
            let parent = rooted(&format!("{within}/spotrunner"));
            let name = format!("{parent}/slot{slot}");
            return Self { path: name[1..].into(), name, parent };
        }
        // A slice's name lists its ancestors: a-b.slice lies in a.slice.
        let own = format!("slot{slot}");
        let words = within.trim_end_matches(".slice").split('-').filter(|word| !word.is_empty());
        let words: Vec<_> = words.chain(["spotrunner", &own]).collect();
        let slices: Vec<_> = (1..=words.len()).map(|count| format!("{}.slice", words[..count].join("-"))).collect();
        Self { name: slices[words.len() - 1].clone(), parent: slices[words.len() - 2].clone(), path: slices.join("/") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slots_group_lies_within_the_operators() {
        let shown = |driver, within| {
            let Layout { name, parent, path } = Layout::new(driver, within, 3);
            format!("{name} {parent} {path}")
        };
        assert_eq!(shown(Driver::Files, ""), "/spotrunner/slot3 /spotrunner spotrunner/slot3");
        assert_eq!(shown(Driver::Files, "/ci/"), "/ci/spotrunner/slot3 /ci/spotrunner ci/spotrunner/slot3");
        assert_eq!(
            shown(Driver::Systemd, "-.slice"),
            "spotrunner-slot3.slice spotrunner.slice spotrunner.slice/spotrunner-slot3.slice"
        );
        assert_eq!(
            shown(Driver::Systemd, "a-b.slice"),
            "a-b-spotrunner-slot3.slice a-b-spotrunner.slice \
             a.slice/a-b.slice/a-b-spotrunner.slice/a-b-spotrunner-slot3.slice"
        );
    }
}
