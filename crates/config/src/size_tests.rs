use std::path::Path;

use spotrunner_sizing::Wish;

use super::{ConfigError, Loaded, parse_with};

/// `own` is in `[runners.spotrunner]`.
fn read(own: &str) -> Result<Loaded, ConfigError> {
    let options =
        ["google-project=builds", "google-zone=a-b-c", "google-zone=a-b-d", "google-machine-type=n2-standard-4"];
    let options = [&options[..], &["google-no-service-account", "google-preemptible"]].concat();
    let file = format!(
        "[[runners]]\nurl = 'https://gitlab.test'\ntoken = 't'\nexecutor = 'docker+machine'\n\
         machine = {{ MachineDriver = 'google', MachineOptions = {options:?} }}\n[runners.spotrunner]\n{own}"
    );
    parse_with(&file, Path::new("config.toml"), &|_| None)
}

#[test]
fn each_size_has_every_zone_with_each_of_its_types_and_the_files_prices() {
    let sizes = "size = ' Large'\nsizes = { LARGE = ['n2-standard-16', 'N2D-highcpu-32'], small = 'e2-small' }";
    let prices = "[spotrunner.prices.spot]\nn2-standard-4 = 2\nn2-standard-16 = 8\ne2-small = 3";
    let Loaded { mut settings, warnings } = read(&format!("{sizes}\n{prices}")).unwrap();
    let policy = settings.runners.remove(0).pool.unwrap().policy;
    let large =
        policy.placements.iter().filter(|it| it.size() == "large").map(|it| format!("{} {}", it.machine_type, it.zone));
    assert_eq!(
        Vec::from_iter(large),
        ["n2-standard-16 a-b-c", "n2-standard-16 a-b-d", "n2d-highcpu-32 a-b-c", "n2d-highcpu-32 a-b-d"]
    );
    assert_eq!(
        (policy.sizes.names().as_str(), policy.sizes.usual, warnings),
        ("default, large, small, auto", Wish::Size(1), vec![])
    );
    assert_eq!(Vec::from_iter(policy.sizes.all().iter().flat_map(|size| size.price)), [2.0, 8.0, 3.0]);
    assert_eq!(policy.sizes.all()[1].machine.map(|it| (it.vcpus, it.memory_mib)), Some((16, 32_768)));
}

#[test]
fn a_mistake_in_sizes_names_its_fix() {
    let many: String = (0..33).map(|number| format!("sizes.s{number} = ['e2-small']\n")).collect();
    for (own, said) in [
        ("size = 'large'", "write one of: default"),
        ("sizes.Auto = ['e2-small']", "rename it"),
        ("sizes.default = ['e2-small']", "rename it"),
        ("sizes.'a b' = ['e2-small']", "rename it"),
        ("sizes = { a = ['e2-small'], A = ['e2-small'] }", "other letter case"),
        ("sizes.a = []", "a list of machine types"),
        ("sizes.a = ['e2-small, e2-medium']", "a list of machine types"),
        ("sizes.a = ['t2a-standard-2']", "Arm"),
        (&many, "at most 32 sizes"),
        (
            "sizes.a = ['e2-small']\n[runners.docker]\ncpus = '3'",
            "cpus in [runners.docker] is above the 2 vCPUs of the size a",
        ),
        ("sizes.a = ['e2-standard-8']\n[runners.docker]\nservice_memory = '17g'", "16384 MiB of the size default"),
    ] {
        let error = read(own).err().unwrap_or_else(|| panic!("{own} is accepted")).to_string();
        assert!(error.contains(said), "{own}: {error}");
    }
    for (own, said) in [
        ("size = 'auto'", "only `default`"),
        ("sizes.a = ['n2-standart-2']", "did you mean `standard`?"),
        ("sizes.a = ['n9-roomy-2']", "check its spelling"),
    ] {
        assert!(read(own).unwrap().warnings[0].to_string().contains(said), "{own}");
    }
    let unmeasured = "size = 'auto'\nsizes.a = ['e2-small']\n[runners.docker]\nvolumes = ['/run/docker.sock:/a']";
    assert!(read(unmeasured).unwrap().warnings.iter().any(|it| it.to_string().contains("shrinks no job")));
    assert!(read("[runners.docker]\ncpus = '64'").is_ok());
}
