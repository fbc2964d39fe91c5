//! `size` and `[runners.spotrunner.sizes]`: the other machines that a pool's jobs may have.

use spotrunner_cloud::{Selection, Shape, architecture};
use spotrunner_job::DockerSettings;
use spotrunner_pool::Variant;
use spotrunner_sizing::{AUTO, DEFAULT, Machine, Size, Wish};

use super::{
    machine_types,
    selections::MOST_SELECTIONS,
    shape::{is_label_value, is_resource_name},
};
use crate::{
    Pool,
    reader::{findings::Place, table::Table},
};

const MOST_SIZES: usize = 32;

/// Each size goes wherever `default` may, every zone with its first machine type and then with the next.
pub(crate) fn add_to(mut shape: Shape, own: &Table<'_>) -> Shape {
    let written = own.map("sizes", |value| {
        let is_valid = |text: &String| is_resource_name(text) && text.contains('-');
        let types = value.one_or_more().into_iter().map(|item| Some(item.text()?.trim().to_lowercase()));
        let types = Some(types.collect::<Option<Vec<_>>>()?).filter(|it| !it.is_empty() && it.iter().all(is_valid));
        let fix = r#"write a list of machine types, such as ["e2-standard-2"]; any other key goes above this table"#;
        let types = value.place.accept(types.ok_or(fix))?;
        types.iter().for_each(|name| machine_types::doubt_for_vms(&value.place, name));
        Some((types, value.place.clone()))
    });
    let mut places = Vec::new();
    for Selection { location, variant, .. } in &shape.selections {
        let place = (location.clone(), variant.subnetwork.clone());
        places.extend((!places.contains(&place)).then_some(place));
    }
    let types: usize = written.values().map(|(types, _)| types.len()).sum();
    if written.len() > MOST_SIZES || shape.selections.len() + types * places.len() > MOST_SELECTIONS {
        let limits = format!("{MOST_SIZES} sizes, and {MOST_SELECTIONS} zones times machine types");
        own.at("sizes").error(format!("a pool may have at most {limits}; list fewer"));
        return shape;
    }
    // A template's type is not known yet, so its sizes are held to each other.
    let own_type = shape.selections.first().and_then(|first| first.machine_type.as_deref());
    let kind = own_type.or(written.values().next().map(|(types, _)| types[0].as_str())).map(architecture);
    for (name, (types, place)) in written {
        let size = Some(name.to_lowercase());
        if name.is_empty() || !is_label_value(&name.to_lowercase()) {
            place.error("a size's name has at most 63 letters, digits, `_` and `-`; rename it");
        } else if [DEFAULT, AUTO].iter().any(|reserved| name.eq_ignore_ascii_case(reserved)) {
            place.error("`default` is the pool's own machine type, and `auto` chooses a size; rename it");
        } else if shape.selections.iter().any(|other| other.variant.size == size) {
            place.error("this size is listed already, in other letter case; keep one of them");
        } else if types.iter().any(|name| kind.is_some_and(|kind| kind != architecture(name))) {
            place.error("no image boots on both Arm and x86-64; list types of the same kind as the pool's own");
        } else {
            for (machine_type, (location, subnetwork)) in
                types.iter().flat_map(|it| places.iter().map(move |at| (it, at)))
            {
                let variant = Variant { size: size.clone(), subnetwork: subnetwork.clone(), ..Variant::default() };
                shape.selections.push(Selection {
                    location: location.clone(),
                    machine_type: Some(machine_type.clone()),
                    variant,
                });
            }
        }
    }
    shape
}

/// Once the pool has its placements. `machines` is where its own machine type is set.
pub(crate) fn read_usual(pool: &mut Pool, own: &Table<'_>, machines: &Place<'_>, docker: Option<&DockerSettings>) {
    pool.list_sizes();
    let sizes = &mut pool.policy.sizes;
    let read = |text: &str| {
        sizes.wish(text).ok_or_else(|| format!("is no size of this pool; write one of: {}", sizes.names()))
    };
    sizes.usual = own.parsed("size", read).unwrap_or(sizes.usual);
    if sizes.usual == Wish::Auto && !sizes.has_choice() {
        own.at("size").warn("auto has only `default` to choose from; `spotrunner sizes` prints the sizes to add");
    }
    if sizes.usual == Wish::Auto && docker.iter().flat_map(|it| &it.volumes).any(|it| it.contains("docker.sock")) {
        own.at("size").warn("auto shrinks no job, since work through Docker's socket cannot be measured; use Docker-in-Docker, or have jobs set SPOTRUNNER_SIZE");
    }
    for size in sizes.all().iter().filter(|_| sizes.has_choice()) {
        let is_known = |name: &&String| Machine::of(name).is_some() || *name == Shape::TEMPLATES_TYPE;
        if let Some(name) =
            size.machine_types.iter().find(|name| !is_known(name) && machine_types::fault_of(name).is_none())
        {
            let lost = if size.name == DEFAULT { "any other size".into() } else { format!("the size {}", size.name) };
            own.at("sizes").warn(format!(
                "the vCPUs and memory of {name} are not known, so auto never chooses {lost}; check its spelling"
            ));
        }
    }
    for (size, (key, has)) in sizes.all().iter().flat_map(|size| excesses(size, docker).map(move |it| (size, it))) {
        let start = format!("{key} in [runners.docker] is above the {has} of");
        if sizes.has_choice() {
            own.at("sizes").error(format!("{start} the size {}; lower or remove it, or list larger types", size.name));
        } else {
            let effect =
                if key.ends_with("cpus") { "Docker refuses the job's container" } else { "it protects nothing" };
            let types = size.machine_types.join(" or ");
            machines.warn(format!("{start} {types}, so {effect}; lower or remove it, or choose a larger type"));
        }
    }
}

/// The keys that promise more than the size has, each with what it has.
fn excesses(size: &Size, docker: Option<&DockerSettings>) -> impl Iterator<Item = (String, String)> + use<> {
    let mut found = Vec::new();
    if let Some((machine, docker)) = size.machine.zip(docker) {
        for (prefix, resources) in [("", &docker.resources), ("service_", &docker.service_resources)] {
            if resources.nano_cpus > Some(i64::from(machine.vcpus) * 1_000_000_000) {
                found.push((format!("{prefix}cpus"), format!("{} vCPUs", machine.vcpus)));
            }
            if resources.memory_bytes > Some(i64::from(machine.memory_mib) << 20) {
                found.push((format!("{prefix}memory"), format!("{} MiB", machine.memory_mib)));
            }
        }
    }
    found.into_iter()
}
