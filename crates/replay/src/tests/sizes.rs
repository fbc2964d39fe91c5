use spotrunner_sizing::{Sizes, Wish};

use super::*;

fn sized(usual: Wish) -> Setup {
    keeping(0, 0).with(|policy| {
        let named = [("large", "n2-standard-16"), ("small", "n2-standard-2")];
        policy.placements[0].machine_type = "n2-standard-8".into();
        for (name, machine_type) in named {
            let variant = Variant { size: Some(name.into()), ..Variant::default() };
            policy.placements.push(Placement {
                machine_type: machine_type.into(),
                variant,
                ..policy.placements[0].clone()
            });
        }
        policy.sizes =
            Sizes::new(vec!["n2-standard-8".into()], named.map(|(name, it)| (name.into(), vec![it.into()])), |_| None);
        policy.sizes.usual = usual;
    })
}

/// One an hour, each of 100 s, with these cores and MiB.
fn measured(uses: &[(u32, u32)]) -> Vec<TracedJob> {
    let job = |(index, (cores, memory_mib)): (usize, &(u32, u32))| TracedJob {
        name: Some(format!("test {index}/99").into()),
        millicores: Some(cores * 1000),
        memory_mib: Some(*memory_mib),
        ..TracedJob::new(MONDAY + index as Millis * HOUR, 100 * SECOND)
    };
    uses.iter().enumerate().map(job).collect()
}

/// The busy seconds of the large, the small and the default type, and the attempts that ran out of memory.
fn busy(uses: &[(u32, u32)], setup: &Setup) -> ([Millis; 3], u64) {
    let outcome = replay(&measured(uses), setup, Conditions { boot: 0, ..CALM }).unwrap();
    let time = |name: &str| outcome.vm_time.get(&(name.into(), true)).map_or(0, |time| time / SECOND);
    (["n2-standard-16", "n2-standard-2", "n2-standard-8"].map(time), outcome.out_of_memory_attempts)
}

#[test]
fn a_job_takes_longer_on_fewer_cores_than_it_used_and_is_killed_on_less_memory() {
    assert_eq!(busy(&[(6, 100), (1, 7425), (1, 7424)], &sized(Wish::Size(2))), ([0, 500, 0], 1));
    assert_eq!(busy(&[(6, 100)], &sized(Wish::Size(2)).under_docker_machine()).0[..2], [0, 0]);
}

#[test]
fn auto_learns_as_the_replay_goes_and_tries_a_killed_job_again_on_more() {
    let light = [(1, 100); 7];
    assert_eq!(busy(&light, &sized(Wish::Auto)), ([0, 200, 500], 0));
    assert_eq!(busy(&[&light[..], &[(1, 40_000)]].concat(), &sized(Wish::Auto)), ([100, 300, 600], 2));
}

#[test]
fn each_vm_is_priced_by_its_type_and_the_types_add_up_to_the_total() {
    let setup = sized(Wish::Auto).with(|policy| policy.schedule = Schedule::constant(idle(1, 120)));
    let outcome = replay(&measured(&[(1, 100); 9]), &setup, CALM).unwrap();
    assert!((outcome.cost(|_, _| Some(1.0)).unwrap() - outcome.figures().total_vm_hours).abs() < 1e-5);
    assert_eq!(outcome.cost(|name, _| (name == "n2-standard-8").then_some(1.0)), None);
    let small = outcome.cost(|name, _| Some(if name == "n2-standard-2" { 3600.0 } else { 0.0 })).unwrap();
    assert_eq!(small.round() as Millis, 4 * (CALM.boot / SECOND + 100 + 120));
}

#[test]
fn a_sheets_measures_are_read_as_a_spreadsheet_saves_them() {
    let sheet =
        |row: &str| read(format!("Queued_At;duration_seconds;Name;CPU cores;memory_MiB\r\n{row}\r\n").as_bytes(), None);
    let trace = sheet("0;9;lint;1,5;200,2\r\n5;9;;;").unwrap();
    let found = trace.jobs().iter().map(|job| (job.name.as_deref(), job.millicores, job.memory_mib));
    assert_eq!(Vec::from_iter(found), [(Some("lint"), Some(1500), Some(201)), (None, None, None)]);
    assert_eq!(sheet("0;9;a;n/a;NULL").unwrap().jobs()[0].memory_mib, None);
    for (row, cause) in [
        ("0;9;a;1;2.048\n1;9;a;;", "thousands separator"),
        ("0;9;a;-1;1", "negative"),
        ("0;9;a;1;2 GB", "without a unit"),
        ("0;9;a;1;8589934592", "write MiB"),
    ] {
        assert!(sheet(row).unwrap_err().0.contains(cause), "{row}");
    }
}
