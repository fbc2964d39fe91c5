use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{select, subsequence},
    test_runner::RngSeed,
};

use super::*;

fn policies() -> impl Strategy<Value = Policy> {
    let idle = (0..5_u32, 0..3_u32, select(vec![0.0, 0.5, 1.5]), select(vec![0, 30, 120]));
    let bounds = (option::of(1..8_u32), option::of(1..3_u32), option::of(1..4_u32), 0..3_u32);
    let reuse = select(vec![Reuse::Any, Reuse::Protect, Reuse::SameProject]);
    (idle, bounds, reuse, select(vec![0, 0, 1, 3, 7_u32]), select(vec![1, 1, 2, 4])).prop_map(
        |(
            (count, count_min, scale_factor, seconds),
            (limit, max_builds, max_growth_rate, on_demand_limit),
            reuse,
            floor,
            slots,
        )| {
            Policy {
                schedule: Schedule::constant(Idle {
                    count,
                    count_min,
                    scale_factor,
                    scale_limit: None,
                    time: Duration::from_secs(seconds),
                }),
                limit,
                min_builders: floor.min(limit.unwrap_or(floor)),
                max_builds,
                max_growth_rate,
                on_demand_limit,
                reuse,
                slots,
                ..World::new().policy
            }
        },
    )
}

fn vms() -> impl Strategy<Value = Vm> {
    let removals = [Removal::Asked, Removal::Stuck, Removal::Accepted].map(State::Deleting);
    let idle = [0, 60, 600].map(|seconds| State::Idle { since: start() - TimeDelta::seconds(seconds) });
    let others = [State::Ordered { stalled: false }, State::Booting, State::Settling, State::Busy, State::Unreachable];
    let state = select([&removals[..], &idle, &idle, &others].concat());
    let outdated = select(vec![None, None, None, Some(Outdated::Shape), Some(Outdated::Image)]);
    (state, select(vec!["a", "b"]), 0..3_u32, 0..2_u64, any::<bool>(), select(vec![10, 100, 240, 1440]), outdated)
        .prop_map(|(state, zone, uses, project, tainted, minutes, outdated)| {
            let uses = if state.is_new() { 0 } else { uses };
            let (last_project, tainted) = ((uses > 0).then_some(ProjectId(project)), uses > 0 && tainted);
            Vm {
                placement: spot(zone),
                uses,
                last_project,
                tainted,
                outdated,
                ends_at: start() + TimeDelta::minutes(minutes),
                ..vm(state)
            }
        })
}

fn worlds() -> impl Strategy<Value = World> {
    let jobs = (0..2_u64, any::<bool>(), select(vec![2, 8, 48]))
        .prop_map(|(project, protected, hours)| job(project, protected, hours));
    let sold_out = subsequence(vec![spot("a"), spot("b")], 0..=2);
    let sizes = proptest::option::of(vec(0..3_usize, 8));
    (policies(), vec(vms(), 0..8), vec(jobs, 0..8), sold_out, select(vec![1, 3, 1000, 1000]), sizes).prop_map(
        |(mut policy, mut vms, mut waiting, sold_out, quota, sizes)| {
            vms.iter_mut().skip(1).for_each(|vm| vm.slots = Slots::empty(policy.slots));
            if let Some(sizes) = sizes {
                sizes::add_sizes(&mut policy);
                vms.iter_mut()
                    .zip(&sizes)
                    .for_each(|(vm, size)| vm.placement = sizes::of_size(*size, &vm.placement.zone));
                waiting.iter_mut().zip(sizes.iter().rev()).for_each(|(job, size)| job.fit.size = *size);
            }
            World { policy, vms, waiting, sold_out, quota, ..World::new() }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_plan_breaks_a_limit(mut world in worlds()) {
        world.concurrent = world.count(|vm| vm.state == State::Busy) + world.waiting.len() as u32;
        let mut has_replaced = false;
        for round in 0..12 {
            let before = world.clone();
            let plan = world.act();
            let policy = &world.policy;
            let within = |bound: Option<u32>, which: &dyn Fn(&Vm) -> bool| {
                world.count(which) <= bound.unwrap_or(u32::MAX).max(before.count(which))
            };
            prop_assert!(within(policy.limit, &Vm::is_counted));
            has_replaced |= world.vms.iter().any(|vm| vm.replaces.is_some());
            let surge = if has_replaced { Policy::MOST_REPLACED_AT_ONCE } else { 0 };
            prop_assert!(within(Some(policy.most_vms(world.concurrent) + surge), &|vm| vm.state.is_in_service()));
            prop_assert!(within(Some(Policy::MOST_REPLACED_AT_ONCE), &|vm| vm.replaces.is_some() && vm.state.is_new()));
            prop_assert!(within(policy.max_growth_rate, &|vm| vm.state.is_new()));
            prop_assert!(within(Some(policy.on_demand_limit), &|vm| vm.is_counted() && !vm.placement.spot));
            let (mut vms, mut deleted): (Vec<_>, Vec<_>) = (before.vms.iter().map(Vm::view).collect(), Vec::new());
            for step in &plan.steps {
                let (Step::Assign { builder, .. } | Step::Delete { builder, .. }) = step else { continue };
                let vm = &mut vms[*builder];
                prop_assert!(!deleted.contains(builder) && !matches!(vm.state, State::Deleting(_)));
                if let Step::Delete { why: Retirement::Replaced(_), .. } = step {
                    let id = before.vms[*builder].id;
                    let is_ready = |new: &Vm| new.replaces == Some(id) && new.state.is_in_service() && !new.state.is_new();
                    prop_assert!(before.vms.iter().any(is_ready));
                }
                let Step::Assign { job, .. } = step else {
                    prop_assert_eq!(vm.running(), 0);
                    deleted.push(*builder);
                    continue;
                };
                let job = before.waiting[*job];
                prop_assert!(vm.has_free_slot() && vm.uses < policy.max_builds.unwrap_or(u32::MAX));
                prop_assert!(vm.ends_at > job.deadline);
                prop_assert!(policy.reuse != Reuse::SameProject || vm.last_project.is_none_or(|last| last == job.project));
                vm.admit(&job, policy);
                prop_assert!(vm.running() <= vm.slots.total);
                prop_assert!(policy.reuse == Reuse::Any || !(vm.tainted && vm.slots.has_protected));
            }
            world.advance();
            if round % 4 == 3 {
                world.end_jobs();
            }
        }
    }

    #[test]
    fn the_pool_settles_and_leaves_no_job_beside_an_idle_builder(mut world in worlds()) {
        world.concurrent = world.count(|vm| vm.state == State::Busy) + world.waiting.len() as u32;
        world.run(90);
        let made = world.vms_made;
        for _ in 0..60 {
            let deletes = world.act().steps.iter().any(|step| matches!(step, Step::Delete { .. }));
            prop_assert!(!deletes, "still deleting: {world:#?}");
            world.advance();
        }
        prop_assert_eq!(world.vms_made, made, "still creating");
        let idle = world.count(|vm| vm.view().idle_since().is_some());
        if world.sold_out.is_empty() && world.quota == 1000 {
            let is_full = world.policy.limit.is_some_and(|limit| world.count(Vm::is_counted) >= limit);
            let busy = world.count(|vm| vm.state == State::Busy);
            let target = world.policy.schedule.at(world.now).target(busy).max(world.policy.min_builders.saturating_sub(busy));
            let is_left_outdated = |vm: &Vm| vm.view().idle_since().is_some() && vm.outdated.is_some();
            let is_stuck = world.count(|vm| vm.state == State::Deleting(Removal::Stuck)) > 0;
            prop_assert!(world.count(is_left_outdated) == 0 || (is_full && is_stuck), "{world:#?}");
            prop_assert!(world.waiting.is_empty() || (is_full && idle == 0), "{world:#?}");
            prop_assert!(idle == target || (is_full && idle < target), "{idle} idle: {world:#?}");
        }
    }

    #[test]
    fn every_job_that_there_is_room_for_gets_a_builder(mut world in worlds()) {
        (world.sold_out, world.quota) = (Vec::new(), 1000);
        world.policy.limit = world.policy.limit.max(Some(8));
        let room = world.act().room.min(20);
        world.waiting.extend((0..room).map(|_| job(0, false, 2)));
        world.run(90);
        // Jobs never end here, so neither does the wait for a shared builder to empty.
        let crowded_out = if world.policy.slots > 1 { world.plan().crowded_out.len() } else { 0 };
        prop_assert!(room == 0 || world.waiting.len() == crowded_out, "{world:#?}");
    }
}
