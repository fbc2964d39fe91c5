use chrono_tz::Asia::Tokyo;

use super::*;

/// Bursts of three jobs, from Monday on, one in each of those hours of Tokyo's week that `is_busy` names.
fn history(days: i64, is_busy: impl Fn(i64, i64) -> bool) -> Trace {
    let mut random = fastrand::Rng::with_seed(1);
    let hours = (0..days * 24).filter(|hour| is_busy(hour / 24 % 7, hour % 24));
    let starts: Vec<_> = hours.map(|hour| (hour - 9) * 3600 + random.i64(120..3000)).collect();
    let rows: Vec<_> = starts.into_iter().flat_map(|at| [(at, 200), (at, 300), (at, 400)]).collect();
    Trace::new(jobs(&rows), true, Vec::new()).unwrap()
}

fn advice(trace: &Trace, setup: &Setup, measure: Measure, seconds: i64) -> Advice {
    let target = Target { measure, wait: seconds * SECOND };
    tune(&Question { trace, setup, conditions: CALM, target, zone: Tokyo, progress: &|_| {} }).unwrap()
}

#[track_caller]
fn found(advice: Advice) -> Box<Finding> {
    match advice {
        Advice::Found(finding) => finding,
        other => panic!("{other:?}"),
    }
}

#[test]
fn office_hours_get_a_schedule_in_their_own_time_zone() {
    let mut trace = history(15, |day, hour| day < 5 && (8..18).contains(&hour));
    let finding = found(advice(&trace, &keeping(0, 0), Measure::P95, 10));
    let schedule = finding.chosen.candidate.schedule(Tokyo);
    let counts = [7, 8, 17, 18, 5 * 24 + 12].map(|hour| schedule.at(date_of(MONDAY + (hour - 9) * HOUR)).count);
    assert_eq!((finding.verdict, counts), (Verdict::Met, [0, 3, 3, 0, 0]), "{:?}", finding.chosen.candidate);
    assert!(finding.later.spare_vm_hours < 0.5 * finding.hindsight.unwrap().figures.spare_vm_hours);
    let later = trace.clone().select(|job| job.queued_at >= finding.split_at).unwrap();
    assert_eq!(replay(later.jobs(), &keeping(0, 0).with_schedule(&schedule), CALM).unwrap().figures(), finding.later);

    trace.is_dated = false;
    assert_eq!(found(advice(&trace, &keeping(0, 0), Measure::P95, 10)).chosen.candidate.periods, []);
}

#[test]
fn a_steady_load_gets_the_cheapest_pair_of_a_whole_grid() {
    let (trace, setup) = (history(5, |_, _| true), keeping(0, 0));
    let finding = found(advice(&trace, &setup, Measure::Mean, 20));
    assert_eq!((finding.verdict, finding.chosen.candidate.periods.len()), (Verdict::Met, 0));
    let (chosen, earlier) = (&finding.chosen.figures, &trace.jobs()[..finding.chosen.figures.jobs]);
    assert!(chosen.wait_mean_seconds <= 20.0 && earlier.len().abs_diff(240) <= 3);
    for (count, seconds) in (0..4).flat_map(|count| (0..8).map(move |step| (count, step * 600))) {
        let other = replay(earlier, &keeping(count, seconds), CALM).unwrap().figures();
        assert!(other.wait_mean_seconds > 18.0 || other.spare_vm_hours >= chosen.spare_vm_hours, "{count}, {seconds}");
    }
    let points: Vec<_> =
        finding.curve.iter().map(|it| (it.figures.spare_vm_hours, it.figures.wait_mean_seconds)).collect();
    assert!(points.len() > 3 && points.is_sorted_by(|one, next| one.0 <= next.0 && one.1 > next.1), "{points:?}");
}

#[test]
fn the_later_part_has_no_say_and_a_miss_there_is_reported() {
    let steady = history(5, |_, _| true);
    let finding = found(advice(&steady, &keeping(0, 0), Measure::Mean, 20));
    let more = steady.jobs().iter().filter(|job| job.queued_at >= finding.split_at);
    let grown = Trace::new(steady.jobs().iter().chain(more).cloned().collect(), true, Vec::new()).unwrap();
    let missed = found(advice(&grown, &keeping(0, 0), Measure::Mean, 20));
    assert_eq!((missed.verdict, &missed.chosen.candidate), (Verdict::Missed, &finding.chosen.candidate));
}

#[test]
fn it_says_when_the_target_is_out_of_reach_or_the_history_short() {
    let verdict = |trace: &Trace, setup| advice(trace, &setup, Measure::Mean, 20).verdict();
    assert_eq!(verdict(&history(5, |_, _| true), Setup { concurrent: 2, ..keeping(0, 0) }), Verdict::Unreachable);
    assert_eq!(found(advice(&history(2, |_, _| true), &keeping(0, 0), Measure::Mean, 20)).verdict, Verdict::TooShort);
    for rows in [vec![(0, 1)], vec![(0, 1); 500], [vec![(0, 1); 500], vec![(9 * 86_400, 1)]].concat()] {
        assert_eq!(verdict(&Trace::new(jobs(&rows), true, Vec::new()).unwrap(), keeping(0, 0)), Verdict::TooShort);
    }
}
