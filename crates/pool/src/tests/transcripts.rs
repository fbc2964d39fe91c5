//! Whole scenarios, with each step and its reason in a snapshot, so that a change of policy shows as a diff.

use std::fmt::Write;

use super::*;

struct Transcript {
    world: World,
    text: String,
    /// The last line on taking jobs.
    room: String,
}

impl Transcript {
    fn of(world: World) -> Self {
        Self { world, text: String::new(), room: String::new() }
    }

    fn then(mut self, what: &str, change: impl FnOnce(&mut World), seconds: u32) -> Self {
        writeln!(self.text, "# {what}").unwrap();
        change(&mut self.world);
        for _ in 0..seconds / 10 {
            let (at, plan) = ((self.world.now - start()).num_seconds(), self.world.act());
            let lines = plan.steps.iter().map(|step| match step {
                Step::Assign { builder, .. } => format!("a job gets builder {}", self.world.vms[*builder].id),
                Step::Create { placement, why, .. } => format!("create {placement}: {why}"),
                Step::Delete { builder, why } => format!("delete builder {}: {why}", self.world.vms[*builder].id),
            });
            let hold = plan.hold.map(|hold| format!(": {hold}")).unwrap_or_default();
            let room = format!("{}{hold}", if plan.room > 0 { "takes jobs" } else { "takes no job" });
            let news = (std::mem::replace(&mut self.room, room.clone()) != room).then_some(room);
            lines.chain(news).for_each(|line| writeln!(self.text, "{at:5} s  {line}").unwrap());
            self.world.advance();
        }
        self
    }
}

fn queue(count: usize) -> impl FnOnce(&mut World) {
    move |world| world.waiting.extend(vec![job(1, false, 1); count])
}

#[test]
fn a_burst_and_the_quiet_after_it() {
    let mut world = World::new();
    (world.policy.schedule, world.policy.limit) = (keeping(1, 120), Some(3));
    let transcript = Transcript::of(world)
        .then("IdleCount = 1, IdleTime = 120, limit = 3", |_| {}, 40)
        .then("four jobs come", queue(4), 60)
        .then("three end", World::end_jobs, 30)
        .then("the last ends", World::end_jobs, 200);
    insta::assert_snapshot!(transcript.text);
}

#[test]
fn a_stock_out_and_its_end() {
    let mut world = World { sold_out: vec![spot("a"), spot("b")], ..World::new() };
    world.policy.on_demand_limit = 1;
    let transcript = Transcript::of(world)
        .then("two jobs come while Spot is sold out, with on_demand_limit = 1", queue(2), 80)
        .then("one ends", World::end_jobs, 30)
        .then("the other ends", World::end_jobs, 20)
        .then("Spot is back", |world| world.sold_out.clear(), 240);
    insta::assert_snapshot!(transcript.text);
}

#[test]
fn a_new_image() {
    let mut world = World::new();
    world.policy.min_builders = 3;
    let outdate = |world: &mut World| world.vms.iter_mut().for_each(|vm| vm.outdated = Some(Outdated::Image));
    let transcript = Transcript::of(world)
        .then("min_builders = 3", |_| {}, 40)
        .then("a job comes", queue(1), 10)
        .then("the family has a new image", outdate, 120)
        .then("the job ends", World::end_jobs, 80);
    insta::assert_snapshot!(transcript.text);
}
