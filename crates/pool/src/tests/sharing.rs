//! Builders with several slots.

use super::*;

fn sharing(slots: u32) -> World {
    let mut world = World::new();
    world.policy.slots = slots;
    world
}

fn running(jobs: u32) -> Vm {
    let state = if jobs == 0 { State::Idle { since: start() } } else { State::Busy };
    let slots = Slots { running: jobs, ..Slots::empty(4) };
    Vm { slots, uses: jobs, last_project: (jobs > 0).then_some(ProjectId(1)), ..vm(state) }
}

fn unprotected(count: usize) -> Vec<WaitingJob> {
    vec![job(1, false, 12); count]
}

impl World {
    fn loads(&self) -> Vec<u32> {
        self.vms.iter().filter(|vm| vm.state.is_in_service()).map(|vm| vm.view().running()).collect()
    }
}

#[test]
fn only_as_many_builders_boot_as_the_waiting_jobs_fill() {
    let mut world = World { waiting: unprotected(9), ..sharing(4) };
    world.act();
    world.waiting.extend(unprotected(3));
    world.run(4);
    assert_eq!((world.loads(), world.vms_made), (vec![4, 4, 4], 3));
}

#[test]
fn the_fullest_builder_is_filled_first() {
    let mut world = World { vms: [1, 0, 3, 2].map(running).into(), waiting: unprotected(2), ..sharing(4) };
    world.act();
    assert_eq!(world.loads(), [1, 0, 4, 3]);
}

#[test]
fn a_builder_takes_jobs_while_it_cleans_up_after_its_last() {
    let mut world = World { vms: vec![running(1)], waiting: unprotected(4), ..sharing(4) };
    world.end_jobs();
    world.act();
    assert_eq!((world.loads(), world.waiting.len()), (vec![3], 1), "the fourth waits for the slot, not for a boot");
}

#[test]
fn max_builds_counts_jobs() {
    let mut world = World { waiting: unprotected(7), ..sharing(4) };
    world.policy.max_builds = Some(3);
    world.run(4);
    world.vms.sort_by_key(|vm| vm.uses);
    assert_eq!(world.loads(), [1, 3, 3]);
}

#[test]
fn idle_count_is_of_builders_without_a_job_unless_it_is_of_slots() {
    for (counts_slots, count, expected) in
        [(false, 1, vec![1, 0]), (true, 3, vec![1]), (true, 4, vec![1, 0]), (true, 8, vec![1, 0, 0])]
    {
        for idle in [0, 4] {
            let mut world = World { vms: vec![running(1)], ..sharing(4) };
            world.vms.extend(vec![running(0); idle]);
            (world.policy.schedule, world.policy.idle_counts_slots) = (keeping(count, 0), counts_slots);
            world.run(5);
            assert_eq!(world.loads(), expected, "{count} idle, from {idle}");
            assert_eq!(world.plan().idle_target as usize, expected.len() - 1);
        }
    }
}

#[test]
fn reuse_keeps_neighbours_apart_whichever_comes_first() {
    let builders_for = |reuse, privileged, jobs: [WaitingJob; 2], pause| {
        let mut world = sharing(4);
        (world.policy.reuse, world.policy.privileged) = (reuse, privileged);
        for job in jobs {
            world.waiting.push(job);
            world.run(pause);
        }
        world.run(4);
        assert!(world.waiting.is_empty());
        world.vms_made
    };
    let (trusted, untrusted, foreign) = (job(1, true, 1), job(1, false, 1), job(2, true, 1));
    for pause in [0, 1, 4] {
        assert_eq!(builders_for(Reuse::Protect, true, [trusted, untrusted], pause), 2);
        assert_eq!(builders_for(Reuse::Protect, true, [untrusted, trusted], pause), 2);
        assert_eq!(builders_for(Reuse::Protect, false, [trusted, untrusted], pause), 1);
        assert_eq!(builders_for(Reuse::Protect, true, [trusted, foreign], pause), 1);
        assert_eq!(builders_for(Reuse::SameProject, true, [trusted, foreign], pause), 2);
        assert_eq!(builders_for(Reuse::Any, true, [trusted, untrusted], pause), 1);
    }
}

#[test]
fn a_builder_with_fewer_slots_than_the_policy_gets_no_more_and_a_lower_policy_holds_at_once() {
    let single = Vm { slots: Slots::empty(1), ..vm(State::Busy) };
    for (slots, vm) in [(4, single), (2, running(2))] {
        let world = World { vms: vec![vm], waiting: unprotected(1), ..sharing(slots) };
        assert!(matches!(world.plan().steps[..], [Step::Create { .. }]));
    }
}

#[test]
fn room_is_counted_in_slots() {
    let mut world = World { vms: [3, 0].map(running).into(), ..sharing(4) };
    world.policy.limit = Some(3);
    assert_eq!(world.plan().room, 1 + 4 + 4);
}

/// One job ends each round on every busy builder, and as many are taken as there is room for.
fn keep_full(world: &mut World, rounds: u32) {
    for _ in 0..rounds {
        let room = world.act().room.min(8);
        world.waiting.extend(unprotected(room as usize));
        world.act();
        world.advance();
        let busy: Vec<_> = (0..world.vms.len()).filter(|index| world.vms[*index].state == State::Busy).collect();
        busy.into_iter().for_each(|index| world.end_job_on(index));
        world.advance();
    }
}

#[test]
fn a_job_that_no_free_slot_may_serve_is_not_overtaken_for_ever() {
    let vms = [3, 3].map(|jobs| Vm { tainted: true, ..running(jobs) }).into();
    let mut world = World { vms, waiting: vec![job(1, true, 12)], ..sharing(4) };
    world.policy.limit = Some(2);
    let plan = world.plan();
    assert_eq!((plan.crowded_out, plan.room), (vec![0], 1), "the other builder carries on");
    keep_full(&mut world, 12);
    assert!(world.waiting.iter().all(|job| !job.protected), "{world:#?}");
}

#[test]
fn jobs_that_arrive_during_a_clean_up_or_of_the_right_project_overtake_nobody_for_ever() {
    for (reuse, patient) in [(Reuse::Protect, job(1, true, 12)), (Reuse::SameProject, job(2, false, 12))] {
        for loads in [&[4, 1][..], &[2, 2], &[1]] {
            let vms = loads.iter().map(|jobs| Vm { tainted: true, ..running(*jobs) }).collect();
            let mut world = World { vms, waiting: vec![patient], ..sharing(4) };
            (world.policy.limit, world.policy.reuse) = (Some(loads.len() as u32), reuse);
            for _ in 0..12 {
                let busy = Vec::from_iter((0..world.vms.len()).filter(|index| world.vms[*index].state == State::Busy));
                busy.into_iter().for_each(|index| world.end_job_on(index));
                // A job or two may have been taken before there was no room.
                let room = world.act().room.clamp(1, 8);
                world.waiting.extend(unprotected(room as usize));
                world.act();
                world.advance();
            }
            let is_patient = |job: &WaitingJob| job.protected || job.project == ProjectId(2);
            assert!(!world.waiting.iter().any(is_patient), "{reuse:?} {loads:?} {world:#?}");
        }
    }
}

#[test]
fn jobs_that_no_free_slot_may_serve_close_only_a_fifth_of_the_pool() {
    let vms = [1, 2, 2, 2, 2].map(|jobs| Vm { tainted: true, ..running(jobs) }).into();
    let mut world = World { vms, waiting: vec![job(1, true, 12); 4], ..sharing(4) };
    world.policy.limit = Some(5);
    assert_eq!(world.act().room, 8);
    world.waiting.extend(unprotected(8));
    world.act();
    assert_eq!(world.loads(), [1, 4, 4, 4, 4]);
}

#[test]
fn a_stock_out_is_no_wait_for_neighbours_and_closes_no_slot() {
    let mut world = World { vms: vec![Vm { tainted: true, ..running(1) }], ..sharing(4) };
    (world.sold_out, world.waiting) = (vec![spot("a"), spot("b")], vec![job(1, true, 12)]);
    world.run(3);
    world.waiting.extend(unprotected(1));
    let plan = world.act();
    assert!(plan.crowded_out.is_empty() && plan.hold.is_some_and(|hold| hold.is_fault()));
    assert_eq!(world.waiting.len(), 1);
}

#[test]
fn builders_that_are_never_empty_are_replaced_all_the_same() {
    for limit in [None, Some(3)] {
        let vms = [4, 4, 4].map(|jobs| Vm { outdated: Some(Outdated::Image), ..running(jobs) }).into();
        let mut world = World { vms, ..sharing(4) };
        (world.policy.limit, world.policy.schedule) = (limit, keeping(0, 0));
        keep_full(&mut world, 40);
        assert_eq!(world.count(|vm| vm.outdated.is_some()), 0, "{world:#?}");
    }
}

#[test]
fn an_outdated_builder_keeps_taking_jobs_while_there_is_no_new_vm() {
    let mut world = World { vms: vec![Vm { outdated: Some(Outdated::Shape), ..running(1) }], ..sharing(4) };
    (world.sold_out, world.waiting) = (vec![spot("a"), spot("b")], unprotected(1));
    world.run(5);
    assert!(world.waiting.is_empty());
}
