use super::*;

fn as_today(rows: &[(i64, i64)], setup: Setup) -> (Vec<i64>, i64, u64) {
    played(&jobs(rows), &setup.under_docker_machine())
}

#[test]
fn with_an_idle_count_a_burst_is_served_that_many_at_a_time() {
    assert_eq!(as_today(&[(0, 600); 4], keeping(1, 0)).0, [0, 45, 90, 135]);
    assert_eq!(as_today(&[(0, 600); 4], keeping(2, 0)).0, [0, 0, 45, 45]);
}

#[test]
fn without_one_jobs_boot_their_machines_within_the_bounds() {
    let burst = [(0, 600); 3];
    assert_eq!(as_today(&burst, keeping(0, 0)), (vec![45; 3], 135, 3));
    assert_eq!(as_today(&burst, keeping(0, 0).with(|it| it.max_growth_rate = Some(2))).0, [45, 45, 90]);
    assert_eq!(as_today(&burst, keeping(0, 60).with(|it| it.limit = Some(2))).0, [45, 45, 645]);
    assert_eq!(
        as_today(&burst, keeping(0, 60).with(|it| (it.limit, it.max_builds) = (Some(2), Some(1)))).0,
        [45, 45, 690]
    );
}

#[test]
fn a_job_makes_its_own_machine_though_an_unclaimed_one_is_booting() {
    let rows = [(0, 10), (50, 100), (60, 100)];
    let (waits, _, vms) = as_today(&rows, keeping(0, 0));
    assert_eq!((waits, vms), (vec![45, 5, 35], 3));
    assert_eq!(played(&jobs(&rows), &keeping(0, 0)).2, 2);
}

#[test]
fn the_oldest_spare_outlives_idle_time_beside_a_newer_one() {
    // The first machine is idle from 100 s on, and the second from 1,050 s. Both are there at 1,100 s.
    let rows = [(0, 100), (50, 1000), (1100, 10), (1100, 10)];
    let setup = keeping(1, 60);
    assert_eq!(as_today(&rows, setup.clone()).0, [0, 0, 0, 0]);
    assert_eq!(played(&jobs(&rows), &setup).0, [0, 0, 0, 10]);
}

#[test]
fn no_spare_is_made_while_every_worker_has_a_job() {
    let (waits, _, vms) = as_today(&[(0, 100)], Setup { concurrent: 1, ..keeping(1, 0) });
    assert_eq!((waits, vms), (vec![0], 1));
}

#[test]
fn keys_that_gitlab_runner_ignores_have_no_effect() {
    let off_peak = Schedule::with_off_peak(idle(0, 0), section("* * * * * * *", idle(1, 0)));
    for setup in [keeping(0, 0).with_schedule(&off_peak), keeping(0, 0).with(|it| it.min_builders = 1)] {
        assert_eq!((played(&jobs(&[(0, 9)]), &setup).0, as_today(&[(0, 9)], setup).0), (vec![0], vec![45]));
    }
}
