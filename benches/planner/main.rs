//! One plan for a pool of 2,000 builders, which must take under 10 ms in any state.

mod cases;

use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};

fn plans(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("planner");
    group.sample_size(20).warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(2));
    for case in cases::cases() {
        group.bench_function(case.name, |bencher| bencher.iter(|| case.plan()));
    }
}

criterion_group!(benches, plans);
criterion_main!(benches);
