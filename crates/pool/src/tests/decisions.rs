use super::*;

fn created(plan: &Plan) -> Vec<String> {
    let place = |step: &Step| match step {
        Step::Create { placement, .. } => Some(format!("{}{}", placement.zone, if placement.spot { "" } else { "$" })),
        _ => None,
    };
    plan.steps.iter().filter_map(place).collect()
}

#[test]
fn waiting_jobs_boot_their_builders_all_at_once() {
    let mut world =
        World { waiting: vec![job(1, false, 1); 20], vms: vec![vm(State::Idle { since: start() })], ..World::new() };
    world.policy.schedule = keeping(1, 600);
    assert_eq!(created(&world.plan()).len(), 20, "19 for the jobs, and a new spare");
    world.policy.max_growth_rate = Some(3);
    assert_eq!((created(&world.plan()).len(), world.plan().room), (3, 0));
}

#[test]
fn a_surplus_builder_goes_at_idle_time_and_not_before() {
    let mut world = World { vms: vec![vm(State::Idle { since: start() }); 2], ..World::new() };
    world.policy.schedule = keeping(1, 600);
    world.now += TimeDelta::seconds(599);
    assert_eq!(world.plan().steps, []);
    world.now += TimeDelta::seconds(1);
    assert!(matches!(world.plan().steps[..], [Step::Delete { why: Retirement::Surplus { .. }, .. }]));
}

#[test]
fn the_scale_factor_follows_the_busy_builders_between_its_bounds() {
    let idle = Idle { count: 10, count_min: 2, scale_factor: 1.5, ..Idle::default() };
    assert_eq!([0, 1, 3, 6, 7].map(|busy| idle.target(busy)), [2, 2, 4, 9, 10]);
    assert_eq!(Idle { scale_factor: 0.0, ..idle }.target(0), 10);
}

#[test]
fn a_tainted_builder_makes_way_for_a_protected_job_even_at_limit() {
    let tainted = Vm { tainted: true, uses: 1, ..vm(State::Idle { since: start() }) };
    let mut world = World { vms: vec![tainted], waiting: vec![job(1, true, 1)], ..World::new() };
    world.policy.limit = Some(1);
    assert_eq!(world.act().steps, [Step::Delete { builder: 0, why: Retirement::MakesWayForJob }]);
    world.run(5);
    assert!(world.waiting.is_empty() && !world.vms[0].tainted);
}

#[test]
fn a_job_never_returns_to_the_builder_that_let_it_down() {
    let (idle, again) = (vm(State::Idle { since: start() }), WaitingJob { avoids: Some(0), ..job(1, false, 1) });
    let warm = Vm { last_project: Some(ProjectId(1)), uses: 1, ..idle.clone() };
    let mut world = World { vms: vec![warm.clone(), idle], waiting: vec![again], ..World::new() };
    assert_eq!(world.plan().steps, [Step::Assign { job: 0, builder: 1 }]);
    world.vms = vec![vm(State::Settling)];
    assert_eq!(created(&world.plan()), ["a"]);
    (world.vms, world.policy.limit) = (vec![warm], Some(1));
    assert_eq!(world.plan().steps, [Step::Delete { builder: 0, why: Retirement::MakesWayForJob }]);
}

#[test]
fn a_job_longer_than_max_age_gets_a_builder_that_outlives_it() {
    let mut world =
        World { vms: vec![vm(State::Idle { since: start() })], waiting: vec![job(1, false, 48)], ..World::new() };
    world.run(4);
    let busy = world.vms.iter().find(|vm| vm.state == State::Busy).unwrap();
    assert!(busy.ends_at > start() + TimeDelta::hours(48));
}

#[test]
fn a_sold_out_zone_is_skipped_and_then_tried_again() {
    let mut world = World { waiting: vec![job(1, false, 1)], sold_out: vec![spot("a")], ..World::new() };
    world.run(1);
    assert_eq!(created(&world.act()), ["b"]);
    world.sold_out.clear();
    world.run(20);
    world.waiting = vec![job(1, false, 1); 3];
    assert_eq!(created(&world.act()), ["a", "b", "b"], "one order tests the zone");
    world.advance();
    world.waiting.extend([job(1, false, 1); 2]);
    assert_eq!(created(&world.act()), ["a", "a"]);
}

#[test]
fn with_no_vm_to_be_had_no_job_is_taken_until_a_probe_succeeds() {
    let mut world = World { waiting: vec![job(1, false, 1)], sold_out: vec![spot("a"), spot("b")], ..World::new() };
    world.run(2);
    world.waiting.clear();
    for _ in 0..30 {
        assert_eq!(world.act().room, 0);
        world.advance();
    }
    world.sold_out.clear();
    world.run(4);
    assert!(world.plan().room > 10);
    assert_eq!(world.vms_made, 1);
}

#[test]
fn standard_vms_stand_in_for_spot_and_go_when_it_returns() {
    let mut world = World { waiting: vec![job(1, false, 1); 3], sold_out: vec![spot("a"), spot("b")], ..World::new() };
    world.policy.on_demand_limit = 2;
    world.run(8);
    assert_eq!((world.count(|vm| !vm.placement.spot && vm.state == State::Busy), world.waiting.len()), (2, 1));
    world.end_jobs();
    world.run(3);
    world.end_jobs();
    world.sold_out.clear();
    world.run(25);
    assert_eq!(world.count(|vm| !vm.placement.spot), 0, "well before IdleTime");
}

#[test]
fn a_storm_of_preemptions_turns_to_standard_vms_first() {
    let mut world = World { waiting: vec![job(1, false, 1); 2], ..World::new() };
    world.policy.on_demand_limit = 1;
    (0..3).for_each(|_| world.supply.preempted(start()));
    assert_eq!(created(&world.plan()), ["a$", "a"]);
    world.now += TimeDelta::minutes(10);
    assert_eq!(created(&world.plan()), ["a", "a"]);
}

#[test]
fn a_quota_caps_the_jobs_taken_after_it() {
    let mut world = World { waiting: vec![job(1, false, 1); 3], quota: 2, ..World::new() };
    world.policy.placements.pop();
    world.run(4);
    world.end_jobs();
    world.run(2);
    assert_eq!((world.waiting.len(), world.plan().room), (0, 1));
}

#[test]
fn failing_boots_are_tried_one_at_a_time_ever_more_rarely() {
    let mut world = World::new();
    world.policy.schedule = keeping(5, 600);
    let mut orders = Vec::new();
    for _ in 0..360 {
        let plan = world.act();
        assert!(orders.is_empty() || plan.room == 0);
        orders.push(created(&plan).len());
        world.now += TimeDelta::seconds(10);
        for vm in world.vms.drain(..) {
            world.supply.boot_failed("default", vm.created_at, "no route".into(), world.now);
        }
    }
    orders.retain(|count| *count > 0);
    assert_eq!(orders, [5, 1, 1, 1, 1, 1, 1, 1, 1], "in an hour");
}

#[test]
fn an_unanswered_order_stops_the_taking_of_jobs_and_causes_no_second_one() {
    let world =
        World { vms: vec![vm(State::Ordered { stalled: true })], waiting: vec![job(1, false, 1)], ..World::new() };
    assert_eq!((world.plan().steps, world.plan().room), (vec![], 0));
}
