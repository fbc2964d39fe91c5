//! The files that `simulate` reads.

use spotrunner_replay::{DAY, date_of, read};

pub fn check(input: &[u8]) {
    let trace = match read(input, None) {
        Ok(trace) => trace,
        Err(error) => {
            let error = error.to_string();
            return assert!(!error.is_empty() && error.len() < 3000 && !error.contains('\n'), "{error}");
        }
    };
    let jobs = trace.jobs();
    assert!(!jobs.is_empty() && jobs.len() <= input.len() && jobs.is_sorted());
    assert!(jobs.iter().all(|job| [job.duration, job.timeout].iter().all(|span| (0..=31 * DAY).contains(span))));
    assert!(jobs.iter().all(|job| (0..200_000 * DAY).contains(&job.queued_at)), "a job is out of all time: {jobs:?}");

    let mut sheet = String::from("queued_at,duration_seconds\n");
    for job in jobs.iter().filter(|job| job.queued_at < 100_000 * DAY) {
        sheet += &format!("{},{}\n", date_of(job.queued_at).to_rfc3339(), job.duration as f64 / 1000.0);
    }
    let again = read(sheet.as_bytes(), None).map(|trace| trace.jobs().to_vec()).unwrap_or_default();
    assert_eq!(again.len(), sheet.lines().count() - 1, "{sheet}");
    assert!(
        again
            .iter()
            .zip(jobs)
            .all(|(left, right)| (left.queued_at, left.duration) == (right.queued_at, right.duration))
    );

    if let Ok(selected) = trace.select(|_| true) {
        let jobs = selected.jobs();
        assert!(jobs[jobs.len() - 1].queued_at - jobs[0].queued_at <= 731 * DAY);
    }
}
