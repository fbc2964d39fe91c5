//! The floor, and the replacement of outdated builders.

use super::*;

fn idle() -> Vm {
    vm(State::Idle { since: start() })
}

fn outdated(count: usize, why: Outdated) -> World {
    let mut world = World { vms: vec![Vm { outdated: Some(why), ..idle() }; count], ..World::new() };
    world.policy.min_builders = count as u32;
    world
}

fn nightly(hours: &str) -> Option<Maintenance> {
    Some(Maintenance { periods: vec![format!("* * {hours} * * * *").parse().unwrap()], zone: chrono_tz::UTC })
}

impl World {
    fn ready(&self) -> u32 {
        self.count(|vm| matches!(vm.state, State::Idle { .. } | State::Busy | State::Settling))
    }

    /// The fewest ready builders and the most VMs that these rounds see.
    fn extremes(&mut self, rounds: u32) -> (u32, u32) {
        (0..rounds).fold((u32::MAX, 0), |(fewest, most), _| {
            self.act();
            let seen = (fewest.min(self.ready()), most.max(self.count(Vm::is_counted)));
            self.advance();
            seen
        })
    }
}

#[test]
fn the_floor_counts_busy_builders_and_yields_only_to_emptying() {
    let mut world = World { vms: vec![vm(State::Busy)], mode: Mode::Finishing, ..World::new() };
    (world.policy.min_builders, world.policy.schedule) = (3, keeping(0, 0));
    assert_eq!(world.plan().steps, []);
    world.mode = Mode::Serving;
    world.run(20);
    assert_eq!((world.ready(), world.vms_made), (3, 2));
    world.mode = Mode::Emptying;
    world.run(2);
    assert_eq!(world.vms.len(), 1);
}

#[test]
fn a_fifth_of_the_pool_is_replaced_at_a_time_and_the_new_builder_comes_first() {
    let mut world = outdated(10, Outdated::Shape);
    let (fewest, most) = world.extremes(40);
    assert!(fewest == 10 && most <= 14, "{fewest} to {most}");
    assert_eq!((world.vms.len(), world.vms_made, world.count(|vm| vm.outdated.is_some())), (10, 10, 0));
}

#[test]
fn at_limit_one_idle_builder_goes_first() {
    let mut world = outdated(3, Outdated::Image);
    world.policy.limit = Some(3);
    assert_eq!(
        world.plan().steps,
        [Step::Delete { builder: 0, why: Retirement::MakesWayForReplacement(Outdated::Image) }]
    );
    assert_eq!(world.extremes(30), (2, 3));
    assert_eq!((world.ready(), world.vms_made, world.count(|vm| vm.outdated.is_some())), (3, 3, 0));
}

#[test]
fn a_pool_that_always_has_jobs_waiting_is_replaced_too() {
    for limit in [None, Some(2)] {
        let mut world = World { concurrent: 2, ..outdated(2, Outdated::Shape) };
        world.policy.limit = limit;
        for _ in 0..30 {
            world.waiting = vec![job(1, false, 1); 2 - world.count(|vm| vm.state == State::Busy) as usize];
            world.act();
            world.end_jobs();
            world.advance();
        }
        assert_eq!(world.count(|vm| vm.outdated.is_some()), 0, "under {limit:?}");
    }
}

#[test]
fn a_new_shape_that_cannot_be_had_costs_one_builder_at_most() {
    for (limit, left) in [(None, 4), (Some(4), 3)] {
        let mut world = World { sold_out: vec![spot("a"), spot("b")], ..outdated(4, Outdated::Shape) };
        world.policy.limit = limit;
        assert_eq!(world.extremes(200).0, left);
    }
}

#[test]
fn a_builder_in_a_zone_that_left_the_config_is_replaced_and_the_others_stay() {
    let mut world = World { vms: vec![idle(), Vm { placement: spot("gone"), ..idle() }], ..World::new() };
    world.policy.min_builders = 2;
    assert_eq!(world.extremes(10).0, 2);
    assert_eq!((world.vms_made, world.count(|vm| vm.placement == spot("a"))), (1, 2));
}

#[test]
fn a_new_image_waits_for_the_maintenance_period_and_a_new_shape_does_not() {
    for (why, at_once) in [(Outdated::Image, 0), (Outdated::Shape, 1)] {
        let mut world = outdated(1, why);
        world.policy.maintenance = nightly("14-16");
        world.run(10);
        assert_eq!(world.vms_made, at_once);
        world.now += TimeDelta::hours(2);
        world.run(10);
        assert_eq!(world.vms_made, 1);
    }
}

/// The hours of the day at which builders are ordered, in ten days of a pool of one.
fn hours_of_renewal(maintenance: Option<Maintenance>, max_age_hours: u64) -> Vec<u32> {
    let mut world = World::new();
    (world.policy.min_builders, world.policy.maintenance) = (1, maintenance);
    world.policy.max_age = Duration::from_secs(max_age_hours * 3600);
    world.run(3);
    let mut hours = Vec::new();
    while world.now < start() + TimeDelta::days(10) {
        let orders = world.act().steps.iter().filter(|step| matches!(step, Step::Create { .. })).count();
        hours.extend(vec![chrono::Timelike::hour(&world.now); orders]);
        assert!(world.ready() >= 1, "no builder at {}", world.now);
        world.advance();
        world.now += TimeDelta::seconds(290);
    }
    hours
}

#[test]
fn an_ageing_builder_is_renewed_without_a_gap_and_in_the_last_period_before_its_end() {
    assert_eq!(hours_of_renewal(None, 24).len(), 10);
    assert_eq!(hours_of_renewal(nightly("2-4"), 60), [4; 5]);
    let with_short_life = hours_of_renewal(nightly("2-4"), 12);
    assert_eq!(with_short_life.len(), 24, "only as often as max_age demands");
}

#[test]
fn a_spare_that_nothing_needs_is_not_renewed() {
    let mut world = World { vms: vec![idle()], now: start() + TimeDelta::hours(22), ..World::new() };
    world.policy.schedule = keeping(0, 1_000_000);
    assert_eq!(world.plan().steps, []);
}
