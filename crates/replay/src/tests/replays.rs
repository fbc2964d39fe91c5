use super::*;
use crate::engine::replay_ticking;

#[test]
fn a_job_waits_for_a_boot_unless_a_builder_is_still_idle() {
    let jobs = jobs(&[(0, 100), (200, 100)]);
    assert_eq!(played(&jobs, &keeping(0, 0)), (vec![45, 45], 90, 2));
    assert_eq!(played(&jobs, &keeping(0, 54)), (vec![45, 45], 2 * (45 + 54), 2));
    assert_eq!(played(&jobs, &keeping(0, 56)), (vec![45, 0], 45 + 55 + 56, 1));
}

#[test]
fn spares_are_ready_for_the_first_job_and_a_burst_boots_all_at_once() {
    let (waits, _, vms) = played(&jobs(&[(0, 600); 4]), &keeping(1, 0));
    assert_eq!((waits, vms), (vec![0, 45, 45, 45], 5));
}

#[test]
fn the_figures_add_up() {
    let rows: Vec<_> = (0..20).map(|index| (index * 1000, 900)).collect();
    let figures = replay(&jobs(&rows), &keeping(0, 100), CALM).unwrap().figures();
    let Figures { wait_mean_seconds, wait_p95_seconds, wait_max_seconds, .. } = figures;
    assert_eq!((wait_mean_seconds, wait_p95_seconds, wait_max_seconds), (2.25, 0.0, 45.0));
    assert_eq!((figures.jobs, figures.peak_vms, figures.busy_vm_hours, figures.booting_vm_hours), (20, 1, 5.0, 0.0125));
    assert!((figures.total_vm_hours - 20_000.0 / 3600.0).abs() < 1e-5, "{figures:?}");
}

#[test]
fn each_bound_holds_jobs_back_as_in_the_manager() {
    let jobs = jobs(&[(0, 100); 3]);
    let waits = |setup: Setup| played(&jobs, &setup).0;
    assert_eq!(waits(Setup { concurrent: 1, ..keeping(0, 0) }), [45, 145, 245]);
    assert_eq!(waits(keeping(0, 0).with(|it| it.limit = Some(2))), [45, 45, 145]);
    assert_eq!(waits(keeping(0, 0).with(|it| it.max_growth_rate = Some(1))), [45, 90, 135]);
    assert_eq!(waits(keeping(0, 0).with(|it| (it.limit, it.max_builds) = (Some(1), Some(1)))), [45, 190, 335]);
    assert_eq!(waits(keeping(0, 0).with(|it| it.min_builders = 2)), [0, 0, 45]);
    let mut strict = keeping(3, 0);
    strict.pools[0].gap = 3 * SECOND;
    assert_eq!(waits(strict), [0, 3, 6]);
}

#[test]
fn a_job_keeps_to_the_pool_that_it_names_and_the_others_go_to_any() {
    let setup = keeping(0, 0).with(|it| it.limit = Some(1)).with_second_pool();
    let mut jobs = jobs(&[(0, 100); 3]);
    assert_eq!(played(&jobs, &setup).0, [45, 45, 145]);
    [jobs[0].pool, jobs[1].pool, jobs[2].pool] = ["second", "Second", "unknown"].map(|name| Some(name.into()));
    assert_eq!(played(&jobs, &setup).0, [45, 145, 45]);
    assert_eq!(played(&jobs, &Setup { concurrent: 1, ..setup }).0, [190, 290, 45]);
}

#[test]
fn a_protected_job_does_not_follow_a_privileged_one() {
    let mut jobs = jobs(&[(0, 100), (200, 100)]);
    jobs[1].protected = true;
    assert_eq!(played(&jobs, &keeping(0, 600)).0, [45, 45]);
    assert_eq!(played(&jobs, &keeping(0, 600).with(|it| it.privileged = false)).0, [45, 0]);
}

#[test]
fn a_schedule_keeps_spares_in_its_own_hours_only() {
    let schedule = Schedule::new(idle(0, 0), vec![section("* * 10-11 * * mon *", idle(1, 0))]);
    let at = |hour: i64| (hour * 3600 + 60, 10);
    let (waits, spare, _) = played(&jobs(&[at(7), at(8), at(10), at(32)]), &keeping(0, 0).with_schedule(&schedule));
    // The spare that is ordered in place of the second job's is paid for until it has booted.
    assert_eq!((waits, spare), (vec![45, 0, 45, 45], 3 * 45 + 7200 + 35));
}

#[test]
fn a_spare_is_replaced_before_max_age_and_a_long_job_still_runs() {
    let (waits, _, vms) = played(&jobs(&[(0, 1), (3 * 86_400, 1), (3 * 86_400 + 100, 2 * 86_400)]), &keeping(1, 0));
    assert_eq!(waits, [0, 0, 45]);
    assert!((8..=10).contains(&vms), "{vms}");
}

#[test]
fn a_preempted_job_runs_again_and_only_spot_is_preempted() {
    let rows: Vec<_> = (0..400).map(|index| (index * 600, 3600)).collect();
    let (jobs, stormy) = (jobs(&rows), Conditions { preemption_rate: 0.2, ..CALM });
    let outcome = replay(&jobs, &keeping(0, 0), stormy).unwrap();
    assert_eq!(Ok(&outcome), replay(&jobs, &keeping(0, 0), stormy).as_ref());
    let figures = outcome.figures();
    let rate = figures.preempted_attempts as f64 / (figures.busy_vm_hours + figures.lost_vm_hours);
    assert!((0.15..0.25).contains(&rate) && figures.wait_max_seconds > 45.0, "{figures:?}");
    assert_eq!(figures.busy_vm_hours, (400 - figures.jobs_given_up) as f64);
    let with = |change: fn(&mut Policy)| replay(&jobs, &keeping(0, 0).with(change), stormy).unwrap().preempted_attempts;
    assert_eq!(with(|it| it.placements[0].spot = false), 0);
    assert_ne!(with(|it| it.on_demand_limit = 10), figures.preempted_attempts);
}

#[test]
fn jobs_share_a_builder_and_its_time_counts_once() {
    let (jobs, setup) = (jobs(&[(0, 3555), (10, 900), (100, 900), (200, 900)]), keeping(0, 0).with(|it| it.slots = 3));
    assert_eq!(played(&jobs, &setup), (vec![45, 35, 0, 45], 90, 2));
    assert_eq!(replay(&jobs, &setup, CALM).unwrap().figures().busy_vm_hours, (3555.0 + 900.0) / 3600.0);
    assert_eq!(played(&jobs, &setup.clone().with(|it| it.limit = Some(2))).0[2], 845, "`limit` still counts jobs");
    assert_eq!(played(&jobs, &setup.under_docker_machine()).2, 4);
}

#[test]
fn a_preemption_cuts_short_every_job_on_the_builder_and_loses_its_time_once() {
    let rows: Vec<_> = (0..800).map(|index| (index / 4 * 30_000, 3600)).collect();
    let (setup, stormy) = (keeping(0, 0).with(|it| it.slots = 4), Conditions { preemption_rate: 0.2, ..CALM });
    let figures = replay(&jobs(&rows), &setup, stormy).unwrap().figures();
    assert!(figures.preempted_attempts > 0 && figures.preempted_attempts.is_multiple_of(4), "{figures:?}");
    assert!((figures.busy_vm_hours - (800 - figures.jobs_given_up) as f64 / 4.0).abs() < 0.001, "{figures:?}");
}

#[test]
fn a_replay_that_would_not_end_is_refused() {
    let month = jobs(&[(0, 30 * 86_400); 30]);
    let setup = Setup { concurrent: 1, ..keeping(0, 0) }.under_docker_machine();
    assert_eq!(replay(&month, &setup, CALM).unwrap_err(), ReplayError::Overrun);
    assert_eq!(replay(&month, &keeping(u32::MAX, 0), CALM).unwrap_err(), ReplayError::TooManySpares("first".into()));
    let doomed = replay(&month[..1], &keeping(0, 0), Conditions { preemption_rate: 1.0, ..CALM }).unwrap();
    assert_eq!((doomed.preempted_attempts, doomed.jobs_given_up), (3, 1));
}

#[test]
fn jumping_between_events_gives_what_planning_every_second_gives() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut any_idle = || {
            let scale_factor = [0.0, 0.0, 0.7][random.usize(..3)];
            Idle { scale_factor, ..idle(random.u32(..4), [0, 20, 200][random.usize(..3)]) }
        };
        let schedule = Schedule::new(any_idle(), vec![section("* 3-6,12 * * * * *", any_idle())]);
        let [limit, builds, growth] = [6, 4, 3].map(|most| random.bool().then(|| random.u32(1..most)));
        let mut setup = Setup { concurrent: random.u32(1..10), ..keeping(0, 0).with_schedule(&schedule) }
            .with(|it| (it.limit, it.max_builds, it.max_growth_rate) = (limit, builds, growth));
        setup = if seed % 3 == 0 { setup.with_second_pool() } else { setup };
        setup = if seed % 2 == 0 { setup.under_docker_machine() } else { setup };
        let mut rows: Vec<_> = (0..12).map(|_| (random.i64(0..40) * 20, random.i64(1..120))).collect();
        rows.sort_unstable();
        let mut jobs = jobs(&rows);
        jobs.iter_mut().for_each(|job| job.protected = random.u8(..4) == 0);
        let outcome = replay(&jobs, &setup, CALM).unwrap();
        let ticked = replay_ticking(&jobs, &setup, CALM, Some(SECOND)).unwrap();
        assert_eq!((&outcome.waits, outcome.figures()), (&ticked.waits, ticked.figures()), "seed {seed}");
        assert!(limit.is_none_or(|limit| outcome.peak_vms <= limit * setup.pools.len() as u32), "seed {seed}");
    }
}
