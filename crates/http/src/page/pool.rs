//! One pool, with its jobs and builders.

use maud::{Markup, html};
use spotrunner_manager::Snapshot;
use spotrunner_status::{DrainState, Job, JobState, Pool, word};

use super::table::{age, badge, prose, table, text};

pub fn render(snapshot: &Snapshot, pool: &Pool) -> Markup {
    let (now, zone) = (snapshot.status.now, snapshot.status.zone());
    let mut jobs: Vec<_> = snapshot.jobs.iter().filter(|job| job.pool == pool.id).collect();
    jobs.sort_by_key(|job| job.state != JobState::Waiting);
    let jobs = jobs.into_iter().map(|job| {
        let source = html! { bdi { (job.project) } " " bdi.quiet { (job.reference) } };
        let builder = text(job.builder.as_deref().unwrap_or_default());
        [name(job), source, badge(&word(job.state)), prose(&job.doing_in_brief()), builder, age(job.taken_at, now)]
    });
    let builders: Vec<_> = snapshot.builders.iter().filter(|builder| builder.pool == pool.id).collect();
    let builders = builders.into_iter().map(|builder| {
        let state = html! {
            (badge(builder.state.label()))
            @if let Some(reason) = builder.note(now) { " " (prose(&reason)) } @else if builder.draining { " " (badge("draining")) }
        };
        let job = text(builder.running().iter().map(|id| format!("#{id}")).collect::<Vec<_>>().join(" "));
        [text(&builder.name), state, text(builder.placement()), job, text(builder.uses), age(builder.created_at, now)]
    });
    html! {
        section {
            h2 {
                "Pool " (pool.id)
                @if pool.drain.state != DrainState::Serving || pool.stalled { " " (badge(&pool.state())) }
            }
            dl {
                @if let Some((target, origin)) = pool.target.as_ref().zip(pool.origin(zone)) {
                    div { dt { "Target" } dd { (target.in_words(target.idle_count)) ", by " (origin) } }
                    div { dt { "Builders" } dd { (pool.builders.total()) @if let Some(limit) = pool.limit { " of " (limit) } } }
                    @if pool.standard_builders > 0 { div { dt { "Standard, for want of Spot" } dd { (pool.standard_builders) } } }
                    @if let Some(slots @ 2..) = pool.jobs_per_builder { div { dt { "Jobs per builder" } dd { (slots) } } }
                } @else {
                    div { dt { "Executor" } dd { (pool.executor) ", on the manager's host" } }
                }
                @if let Some(change) = pool.next_change_in_words(zone) { div { dt { "Next change" } dd { (change) } } }
                @if let Some(image) = &pool.baked_image { div { dt { "Baked image" } dd { (image) } } }
                @if let Some(why) = &pool.no_baked_image_because { div { dt { "No baked image" } dd { (why) } } }
                div { dt { "Median wait" } dd { (pool.recent_waits.in_words()) } }
                @if let Some(hold) = pool.hold_besides_intake() { div { dt { "Cannot grow" } dd { (prose(snapshot.status.unless_told(hold))) } } }
                @if let Some(why) = &pool.not_taking_jobs_because { div { dt { "Takes no jobs" } dd { (prose(snapshot.status.unless_told(why))) } } }
            }
            (table("Jobs", ["Job", "Project", "State", "Detail", "Builder", "Age"], jobs))
            (table("Builders", ["Builder", "State", "Machine", "Job", "Uses", "Age"], builders))
        }
    }
}

fn name(job: &Job) -> Markup {
    html! {
        @match &job.url {
            Some(url) => a id={ "job-" (job.pool) "-" (job.id) } href=(url) { "#" (job.id) },
            None => { "#" (job.id) }
        }
        " " bdi { (job.name) }
        " " a id={ "story-" (job.pool) "-" (job.id) } href={ "./?job=" (job.id) } { "timeline" }
    }
}
