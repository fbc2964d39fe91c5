use super::*;

const MINUTE: u64 = 60_000;

fn sizes() -> Sizes {
    priced(|_| None)
}

fn priced(price: fn(&str) -> Option<f64>) -> Sizes {
    let named = [
        ("tiny", "n2-highcpu-2"),
        ("small", "n2-standard-2"),
        ("medium", "n2-standard-4"),
        ("large", "n2-standard-16"),
        ("huge", "n2-standard-32"),
    ];
    Sizes::new(vec!["n2-standard-8".into()], named.map(|(name, it)| (name.into(), vec![it.into()])), price)
}

fn run(cores: f64, memory_mib: u32) -> Run {
    let measures = Some(Measures::steady(MINUTE, (cores * 1000.0) as u32, memory_mib));
    Run { end: RunEnd::Passed, machine_type: "n2-standard-8".into(), slots: 1, measures, ..Run::default() }
}

fn on(machine_type: &str, end: RunEnd, run: Run) -> Run {
    Run { machine_type: machine_type.into(), end, ..run }
}

fn times(count: usize, run: Run) -> Vec<Run> {
    vec![run; count]
}

/// The newest first.
fn chosen(runs: &[Vec<Run>]) -> String {
    chosen_for(false, runs)
}

fn chosen_for(protected: bool, runs: &[Vec<Run>]) -> String {
    sizes().all()[choose(&sizes(), 1, &runs.concat(), protected).size].name.clone()
}

#[test]
fn a_machine_type_is_read_from_its_name() {
    let read = |name| Machine::of(name).map(|it| (it.vcpus, it.cores, it.memory_mib));
    assert_eq!(read("n2d-standard-16"), Some((16, 16.0, 65_536)));
    assert_eq!(read("n1-standard-1"), Some((1, 1.0, 3840)));
    assert_eq!(read("c3-highmem-8-lssd"), Some((8, 8.0, 65_536)));
    assert_eq!(read("e2-small"), Some((2, 0.5, 2048)));
    assert_eq!(read("custom-6-20480"), Some((6, 6.0, 20_480)));
    assert_eq!(read("n2-custom-2-32768-ext"), Some((2, 2.0, 32_768)));
    assert_eq!(read("e2-custom-medium-6144"), Some((2, 1.0, 6144)));
    for unknown in ["template", "z9-standard-4", "n2-standard-0", "n2-standard-x", "t2d-highmem-2", ""] {
        assert_eq!(read(unknown), None, "{unknown}");
    }
}

#[test]
fn sizes_are_smaller_or_larger_than_another() {
    assert_eq!(sizes().names_around(3), [vec!["tiny", "small"], vec!["default", "large", "huge"]]);
    assert_eq!(of_types(&["n2-standard-4", "n2-highcpu-8"]).names_around(0), [[""; 0]; 2]);
}

#[test]
fn only_the_number_of_a_parallel_job_is_dropped() {
    let names = ["rspec 12/40", "rspec", "build: [arm, 1/2]", "a/b", "1/4", "test a/4"];
    assert_eq!(names.map(job_name), ["rspec", "rspec", "build: [arm, 1/2]", "a/b", "1/4", "test a/4"]);
}

#[test]
fn a_burst_slows_a_job_that_its_mean_would_not() {
    let mut course = Course::steady(9 * MINUTE, 0.2);
    course.add(MINUTE, 8 * MINUTE);
    assert_eq!([8.0, 4.0, 2.0].map(|cores| course.seconds_on(cores)), [600.0, 660.0, 780.0]);
    let bursty = Run { measures: Some(Measures { course, ..Measures::steady(1, 980, 100) }), ..run(0.0, 0) };
    assert_eq!(chosen(&[times(5, bursty)]), "medium");
    assert_eq!(chosen(&[times(5, run(0.98, 100))]), "tiny");
}

#[test]
fn it_takes_five_passed_and_measured_runs() {
    let (light, unmeasured) = (run(0.5, 200), Run { measures: None, ..run(0.0, 0) });
    let failed = Run { end: RunEnd::Failed, ..light.clone() };
    assert_eq!(chosen(&[times(4, light.clone())]), "default");
    assert_eq!(chosen(&[times(5, light.clone())]), "tiny");
    assert_eq!(chosen(&[times(9, failed.clone()), times(4, light.clone())]), "default");
    assert_eq!(chosen(&[times(1, unmeasured), times(9, light.clone())]), "default");
    assert_eq!(chosen(&[times(5, light), times(200, failed), times(1, run(0.5, 9000))]), "medium");
}

#[test]
fn memory_has_a_margin_and_the_slowdown_a_bound() {
    for (cores, memory_mib, size) in [
        (1.0, 984, "tiny"),
        (1.0, 985, "small"),
        (2.2, 100, "tiny"),
        (2.21, 100, "medium"),
        (4.5, 100, "default"),
        (1.0, 31_000, "default"),
    ] {
        assert_eq!(chosen(&[times(4, run(0.1, 10)), times(1, run(cores, memory_mib))]), size, "{cores} {memory_mib}");
    }
    assert_eq!(choose(&sizes(), 4, &times(5, run(0.9, 100)), false).size, 3);
    assert_eq!(chosen(&[times(50, run(0.1, 10)), times(1, run(7.0, 10))]), "tiny");
}

#[test]
fn the_configs_prices_decide_only_if_every_size_has_one() {
    let with = |price| choose(&priced(price), 1, &times(5, run(0.5, 200)), false).size;
    assert_eq!(with(|name| Some(if name == "n2-standard-4" { 0.1 } else { 0.2 })), 3);
    assert_eq!(with(|name| (name == "n2-standard-4").then_some(0.1)), 1);
}

#[test]
fn after_running_out_of_memory_it_gets_default_and_never_that_size_again() {
    let (light, killed) = (times(5, run(0.5, 200)), on("n2-highcpu-2", RunEnd::OutOfMemory, run(0.5, 300)));
    let failed = Run { end: RunEnd::Failed, ..run(0.1, 5) };
    for setback in [killed.clone(), Run { end: RunEnd::Stalled, measures: None, ..killed }] {
        assert_eq!(chosen(&[times(2, failed.clone()), times(1, setback.clone()), light.clone()]), "default");
        assert_eq!(chosen(&[light.clone(), times(1, setback), light.clone()]), "small");
    }
    assert_eq!(chosen(&[times(1, Run { end: RunEnd::Stalled, ..run(0.5, 200) }), light]), "tiny");
}

#[test]
fn it_goes_above_default_only_after_running_out_there_and_for_as_long_as_it_must() {
    let killed = |machine_type| times(1, on(machine_type, RunEnd::OutOfMemory, run(1.0, 5)));
    let above =
        |was_raised, memory| times(60, Run { was_raised, ..on("n2-standard-16", RunEnd::Passed, run(1.0, memory)) });
    assert_eq!(chosen(&[killed("n2-standard-8")]), "large");
    assert_eq!(chosen(&[killed("n2-standard-16"), killed("n2-standard-8")]), "huge");
    assert_eq!(chosen(&[killed("n2-standard-32")]), "huge");
    assert_eq!(chosen(&[above(true, 40_000), killed("n2-standard-8")]), "large");
    assert_eq!(chosen(&[above(true, 9000), killed("n2-standard-8")]), "medium");
    assert_eq!(chosen(&[above(false, 40_000)]), "default");
    let shared = times(1, Run { slots: 4, ..killed("n2-standard-8").remove(0) });
    assert_eq!([chosen(std::slice::from_ref(&shared)), chosen(&[above(true, 9000), shared])], ["large", "medium"]);
}

#[test]
fn a_job_that_fills_its_cores_is_tried_on_more_and_one_that_only_fails_is_moved() {
    let (cramped, roomy) = (times(50, on("n2-highcpu-2", RunEnd::Passed, run(2.0, 100))), times(1, run(2.0, 100)));
    assert_eq!(chosen(std::slice::from_ref(&cramped)), "medium");
    assert_eq!(chosen(&[roomy, cramped]), "tiny");
    let failed = |count| times(count, on("n2-highcpu-2", RunEnd::Failed, run(0.5, 200)));
    assert_eq!([1, 2].map(|count| chosen(&[failed(count), times(5, run(0.5, 200))])), ["tiny", "small"]);
}

#[test]
fn a_job_that_begins_to_fail_on_its_size_is_moved_and_tried_there_once_more() {
    let (there, roomy) = (|end, count| times(count, on("n2-highcpu-2", end, run(0.5, 200))), times(5, run(0.5, 200)));
    let [passed, twice, once] = [there(RunEnd::Passed, 9), there(RunEnd::Failed, 2), there(RunEnd::Failed, 1)];
    assert_eq!(chosen(&[twice.clone(), passed.clone()]), "small");
    let only_tiny = of_types(&["n2-standard-8", "n2-highcpu-2"]);
    assert_eq!(choose(&only_tiny, 1, &[twice.clone(), passed.clone()].concat(), false).reason, Reason::KeepsFailing);
    assert_eq!(chosen(&[roomy.clone(), twice.clone(), twice.clone(), passed.clone()]), "tiny");
    assert_eq!(chosen(&[roomy.clone(), once, roomy, twice, passed]), "small");
}

#[test]
fn a_parallel_job_that_passes_on_the_smaller_size_does_not_end_a_setback() {
    let there = |end| times(1, on("n2-highcpu-2", end, run(0.5, 200)));
    assert_eq!(chosen(&[there(RunEnd::Passed), there(RunEnd::OutOfMemory), times(5, run(0.5, 200))]), "default");
}

/// The first is `default`.
fn of_types(types: &[&str]) -> Sizes {
    Sizes::new(vec![types[0].into()], types[1..].iter().map(|it| (it.to_string(), vec![it.to_string()])), |_| None)
}

#[test]
fn sizes_with_fewer_cores_and_more_memory_keep_a_protected_job_safe() {
    let sizes = of_types(&["n2-highcpu-16", "n2-highmem-4", "n2-highmem-8", "n2-highmem-16"]);
    let own = |name, end, cores, memory| Run { protected: true, ..on(name, end, run(cores, memory)) };
    let raised = [own("n2-highcpu-16", RunEnd::OutOfMemory, 7.0, 9), own("n2-highcpu-16", RunEnd::Passed, 7.0, 9)];
    let busy = on("n2-highcpu-16", RunEnd::Passed, run(16.0, 9));
    assert_eq!(choose(&sizes, 1, &[&[busy][..], &raised].concat(), true).size, 2);

    let grown = times(5, own("n2-highmem-4", RunEnd::Passed, 1.0, 20_000));
    let killed = times(1, on("n2-highcpu-16", RunEnd::OutOfMemory, run(1.0, 9)));
    let choice = choose(&sizes, 1, &[killed, grown].concat(), true);
    assert_eq!((choice.size, choice.fits_default), (1, false));
    assert!(choose(&sizes, 1, &times(5, run(1.0, 9000)), false).fits_default);
}

#[test]
fn no_size_stands_in_for_one_with_other_gpus_or_local_disks() {
    for fitted in ["g2-standard-8", "c3-standard-8-lssd"] {
        let sizes = of_types(&[fitted, "n2-standard-2", "n2-standard-32"]);
        assert_eq!(choose(&sizes, 1, &times(5, run(0.5, 200)), false).size, 0);
        assert!(sizes.covers(2, 1) && !sizes.covers(2, 0) && !sizes.has_more_memory_than(0));
    }
}

#[test]
fn no_runs_of_unprotected_refs_shrink_or_raise_what_a_protected_one_gets() {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes = sizes();
    for _ in 0..2000 {
        let mut draw = |protected| {
            let end = [RunEnd::Failed, RunEnd::OutOfMemory, RunEnd::Stalled].get(random.usize(..40)).copied();
            let used = run(random.f64().powi(9) * 8.0, (random.f64().powi(20) * 20_000.0) as u32);
            let machine_type = &sizes.all()[random.usize(..4)].machine_types[0];
            Run { protected, ..on(machine_type, end.unwrap_or(RunEnd::Passed), used) }
        };
        let own: Vec<_> = (0..7).map(|_| draw(true)).collect();
        let mixed: Vec<_> = own.iter().flat_map(|run| [draw(false), run.clone()]).collect();
        let [alone, beside] = [own, mixed].map(|runs| sizes.all()[choose(&sizes, 1, &runs, true).size].price);
        assert!(alone <= beside && (alone == beside || beside <= sizes.all()[0].price), "{alone:?} {beside:?}");
    }
    let heavy = times(5, Run { protected: true, ..run(7.0, 100) });
    assert_eq!(chosen_for(true, &[times(99, run(0.1, 10)), heavy]), "default");
    assert_eq!(chosen_for(true, &[times(99, run(0.1, 10))]), "default");
}

#[test]
fn the_types_that_save_most_are_proposed() {
    let runs = [run(0.5, 200), run(3.0, 9000), run(7.0, 100), run(0.5, 5000)].map(|run| times(5, run));
    let jobs: Vec<_> = [30.0, 30.0, 30.0, 0.1].into_iter().zip(runs.iter().map(Vec::as_slice)).collect();
    let with = |default: &str, least| propose(&[default.into()], 1, least, &jobs);
    assert_eq!(with("n2-standard-8", Machine::default()), ["n2-highcpu-2", "n2-standard-4", "n2-highcpu-8"]);
    let least = Machine { cores: 4.0, memory_mib: 10_000, vcpus: 4 };
    assert_eq!(with("n2-standard-8", least), ["n2-standard-4"]);
    assert_eq!(with("template", Machine::default()), [""; 0]);
}
