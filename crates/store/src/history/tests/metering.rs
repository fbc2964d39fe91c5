//! Where a builder's minutes go, and what they cost.

use super::*;

/// The minutes in the cost, after `life` has happened to a builder ordered at minute 0.
fn spent(life: impl FnOnce(&mut Vm, &Store)) -> [i64; 4] {
    let folder = folder();
    let store = start(folder.path(), &Accounting::default(), -10);
    let mut vm = Vm::ordered(&store, "a", 0);
    life(&mut vm, &store);
    vm.remove(&store, 100);
    minutes(&cost(folder.path(), 200).total)
}

#[test]
fn each_minute_goes_to_one_state_and_project_however_often_it_is_written() {
    let folder = folder();
    let store = start(folder.path(), &Accounting::default(), 0);
    let mut vm = Vm::ordered(&store, "a", 0);
    vm.0.notes.boot_phases.insert("port".into(), Duration::from_secs(20));
    vm.ready(2).save(&store, 2).claimed("g/one").save(&store, 5).save(&store, 6);
    assert_eq!(minutes(&cost(folder.path(), 10).total), [5, 2, 3, 0], "a live builder counts");
    drop(store);
    let store = start(folder.path(), &Accounting::default(), 11);
    vm.released(15).claimed("g/two").save(&store, 16).released(36).save(&store, 36);
    vm.lost(EndKind::Retired, 40).save(&store, 40).save(&store, 41).remove(&store, 41);

    let cost = cost(folder.path(), 500);
    let projects = [("g/two", [20, 0, 0, 0]), ("(no project)", [0, 2, 9, 0]), ("g/one", [10, 0, 0, 0])];
    assert_eq!((named(&cost.projects), named(&cost.pools)), (projects.into(), vec![("ci", [30, 2, 9, 0])]));
    let [entry] = &builders(folder.path())[..] else { panic!("there is one builder") };
    let states = [entry.booting, entry.busy, entry.idle, entry.lost, entry.deleting].map(|span| span.as_secs() / 60);
    assert_eq!((states, entry.uses, entry.ending), ([2, 30, 8, 0, 1], 2, Some(EndKind::Retired)));
    assert_eq!((entry.boot_time(), entry.ended_at), (Some(Duration::from_secs(120)), Some(at(41))));
    assert_eq!(entry.phases, [None, Some(Duration::from_secs(20)), None, None]);
}

#[test]
fn a_preemption_loses_the_boot_or_the_attempt_that_it_cuts_short_and_nothing_else() {
    let preempted = EndKind::Preempted;
    assert_eq!(spent(|vm, _| _ = vm.lost(preempted, 1)), [0, 0, 0, 1]);
    assert_eq!(spent(|vm, _| _ = vm.ready(2).lost(preempted, 9)), [0, 2, 7, 0]);
    let second_job = |vm: &mut Vm, store: &Store| {
        vm.ready(2).claimed("p").save(store, 2).released(5).claimed("p").save(store, 5).lost(preempted, 9);
    };
    assert_eq!(spent(second_job), [3, 2, 0, 4]);
    let while_cleaning_up = |vm: &mut Vm, store: &Store| {
        second_job(vm, store);
        vm.0.occupants[0].has_finished = true;
    };
    assert_eq!(spent(while_cleaning_up), [7, 2, 0, 0]);
}

#[test]
fn a_shared_builders_busy_time_is_divided_among_the_jobs_on_it() {
    let folder = folder();
    let store = start(folder.path(), &Accounting::default(), 0);
    let mut vm = Vm::ordered(&store, "a", 0);
    vm.ready(2).claimed("g/one").save(&store, 2).claimed("g/two").save(&store, 10).claimed("g/two").save(&store, 20);
    let live = [("g/two", [25, 0, 0, 0]), ("g/one", [23, 0, 0, 0]), ("(no project)", [0, 2, 0, 0])];
    assert_eq!(named(&cost(folder.path(), 50).projects), live);
    vm.released(50).save(&store, 50).0.occupants[0].has_finished = true;
    vm.lost(EndKind::Preempted, 60).remove(&store, 61);
    assert_eq!(named(&cost(folder.path(), 70).projects)[0], ("g/two", [30, 0, 0, 5]));
    let [entry] = &builders(folder.path())[..] else { panic!("there is one builder") };
    assert_eq!([entry.busy, entry.lost].map(|span| span.as_secs() / 60), [53, 5]);
}

#[test]
fn a_failed_boot_costs_until_it_is_deleted_and_a_refusal_costs_nothing() {
    assert_eq!(spent(|vm, store| _ = vm.lost(EndKind::BootFailed, 4).save(store, 4)), [0, 100, 0, 0]);
    for refusal in [EndKind::SoldOut, EndKind::OverQuota, EndKind::Rejected] {
        assert_eq!(spent(|vm, store| _ = vm.lost(refusal, 4).save(store, 4)), [0; 4]);
    }
}

#[test]
fn a_clock_that_is_set_back_counts_nothing_twice_and_no_vm_outlives_its_end() {
    let set_back = |vm: &mut Vm, store: &Store| {
        vm.ready(10).claimed("p").save(store, 20).released(5).save(store, 5).lost(EndKind::Vanished, 30);
    };
    assert_eq!(spent(set_back), [0, 10, 20, 0]);
    let folder = folder();
    let store = start(folder.path(), &Accounting::default(), 0);
    Vm::ordered(&store, "a", 0).ready(2).lost(EndKind::Vanished, 9000).remove(&store, 9000);
    assert_eq!(minutes(&cost(folder.path(), 9000).total), [0, 2, 24 * 60 - 2, 0]);
}

#[test]
fn without_a_manager_a_builder_counts_on_until_it_is_known_to_be_gone() {
    let folder = folder();
    let store = start(folder.path(), &Accounting::default(), 0);
    let mut vm = Vm::ordered(&store, "a", 0);
    vm.ready(2).save(&store, 2);
    store.put_periodic_fact("any", &0, at(50)).unwrap();
    drop(store);
    assert_eq!(minutes(&cost(folder.path(), 600).total), [0, 2, 598, 0]);
    let store = start(folder.path(), &Accounting::default(), 600);
    vm.lost(EndKind::Vanished, 601).save(&store, 601).remove(&store, 602);
    assert_eq!(minutes(&cost(folder.path(), 700).total), [0, 2, 599, 0]);
}

#[test]
fn days_end_at_the_zones_midnight_even_where_the_clocks_skip_it() {
    let folder = folder();
    let zone = Tz::America__Santiago;
    let noon_before = ("2027-09-04T16:00:00Z".parse::<DateTime<Utc>>().unwrap() - at(0)).num_minutes();
    let store = start(folder.path(), &Accounting { zone, ..Accounting::default() }, 0);
    for (name, minute) in [("a", noon_before), ("b", noon_before + 24 * 60)] {
        Vm::ordered(&store, name, minute).ready(minute).remove(&store, minute + 24 * 60);
    }
    let idle = |day, hours: i64| (day, [0, 0, hours * 60, 0]);
    let whole = cost(folder.path(), noon_before + 5000);
    assert_eq!(named(&whole.days), [idle("2027-09-04", 12), idle("2027-09-05", 23), idle("2027-09-06", 13)]);
    let filter = CostFilter { days: NonZeroU16::new(1), until: "2027-09-05".parse().ok(), ..CostFilter::default() };
    let one_day = History::open(folder.path()).unwrap().cost(&filter, None, at(0)).unwrap();
    assert_eq!(named(&one_day.days), [idle("2027-09-05", 23)]);
}

#[test]
fn money_follows_the_machine_type_and_hours_without_a_price_are_named() {
    let folder = folder();
    let prices = Prices { spot: [("n2-standard-2".into(), 0.5)].into(), ..Prices::default() };
    let store = start(folder.path(), &Accounting { prices, ..Accounting::default() }, 0);
    let mut spot = Vm::ordered(&store, "a", 0);
    let mut standard = Vm(BuilderRecord { name: "b".into(), ..spot.0.clone() });
    standard.0.placement.spot = false;
    for vm in [&mut spot, standard.save(&store, 0)] {
        vm.ready(60).claimed("p").save(&store, 60).remove(&store, 240);
    }
    let cost = cost(folder.path(), 300);
    assert_eq!(cost.total.money.unwrap().parts(), [1.5, 0.5, 0.0, 0.0]);
    assert_eq!((cost.money(&cost.projects[0]), cost.total.unpriced_vm_hours), ("1.50+".into(), 4.0));
    let notes = cost.notes().join("\n");
    assert!(notes.contains("first recorded hours are on 2027-01-11"), "{notes}");
    assert!(notes.contains("4.000 VM-hours have no price"), "{notes}");
    assert!(notes.contains("n2-standard-2 to [spotrunner.prices.standard]") && notes.contains("network"), "{notes}");
}
