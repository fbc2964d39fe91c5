//! Which size of builder a job gets, and what each attempt teaches about the next.

use spotrunner_cloud::region_of;
use spotrunner_config::Runner;
use spotrunner_job::{Failure, Outcome, SIZE_VARIABLE, Sizing, Tone};
use spotrunner_sizing::{AUTO, Reason, Run, RunEnd, Usage, Wish, choose};
use spotrunner_status::word;
use spotrunner_store::{EndKind, GivenSize, JobRecord, Store};
use tracing::warn;

use super::{
    attempt::{Ending, Host},
    journal::Over,
    supervisor::Supervisor,
};

impl Supervisor<'_> {
    /// Before each wait for a builder. False if that has failed the job.
    pub(super) async fn choose_size(&mut self) -> Result<bool, Over> {
        let (record, asked) = (&self.journal.record, self.job.ticket.size.trim());
        let runner = self.last_runner.as_ref().or(self.journal.runner);
        let Some(runner) = runner.filter(|_| record.host.is_none() && record.size.is_none()) else {
            return Ok(true);
        };
        let Some(policy) = runner.pool.as_ref().map(|pool| &pool.policy) else {
            let text = format!("{SIZE_VARIABLE} has no effect, since this runner makes no VMs");
            if !asked.is_empty() && !record.cursor.note.contains(&text) {
                self.journal.announce(Tone::Warning, &text, |_| {}).await?;
            }
            return Ok(true);
        };
        let sizes = &policy.sizes;
        let Some(wish) = sizes.wish(asked) else {
            let message = format!("{SIZE_VARIABLE} names no size of this runner. Set it to one of: {}", sizes.names());
            return self.fail(Failure::Configuration, &message).await.map(|()| false);
        };
        if !sizes.has_choice() {
            return Ok(true);
        }
        let entry = record.entry.clone();
        let read = move |store: &Store| entry.as_ref().map_or(Ok(Vec::new()), |entry| store.runs_of(entry));
        let runs = self.journal.services.writer.in_database(read).await;
        let runs = runs.inspect_err(|error| warn!(%error, "Cannot read the job's past runs")).unwrap_or_default();
        let choice = choose(sizes, policy.slots, &runs, self.job.ticket.protected);
        let (size, why) = match wish {
            Wish::Auto => (choice.size, format!("chosen by `{AUTO}` since {}", choice.reason)),
            Wish::Size(size) if asked.is_empty() => (size, "the runner's own choice".into()),
            Wish::Size(size) => (size, format!("as {SIZE_VARIABLE} asks")),
        };
        let (size, is_auto) = (&sizes.all()[size], wish == Wish::Auto);
        let given = GivenSize {
            name: size.name.clone(),
            is_auto,
            is_raised: is_auto && matches!(choice.reason, Reason::Raised { .. }),
            is_flexible: is_auto && choice.fits_default,
            expected: choice.expected,
        };
        let asked_size = (!is_auto && !asked.is_empty()).then(|| size.name.clone());
        let text = format!("Size: {} ({}), {why}", size.name, size.machine_types.join(" or "));
        let change = |record: &mut JobRecord| {
            record.size = Some(given);
            record.entry.iter_mut().for_each(|entry| entry.asked_size.clone_from(&asked_size));
        };
        self.journal.announce(Tone::Plain, &text, change).await.map(|()| true)
    }

    /// Continues the line that names the builder.
    pub(super) fn why_another_size(&self, given: &str, host: &Host) -> Option<String> {
        let wanted = self.journal.record.size.as_ref().map(|size| &size.name).filter(|wanted| *wanted != given)?;
        let why = match host.runner.as_ref()?.pool.as_ref()?.policy.sizes.find(wanted) {
            Some(_) => "could not be had, or would have cost more",
            None => "has left the runner's config",
        };
        Some(format!(". It is of the size {given}, since {wanted} {why}"))
    }

    /// What the agent is told.
    pub(super) fn sizing(&self, runner: &Runner) -> Sizing {
        let record = &self.journal.record;
        let machine = record.entry.as_ref().and_then(|entry| entry.machine.as_ref());
        let Some((pool, machine)) = runner.pool.as_ref().zip(machine) else { return Sizing::default() };
        let (sizes, is_auto) = (&pool.policy.sizes, record.size.as_ref().is_some_and(|size| size.is_auto));
        let price = pool.prices.hourly_in(region_of(&machine.zone), &machine.machine_type, machine.spot);
        let [smaller, larger] = sizes.find(&machine.size).map(|size| sizes.names_around(size)).unwrap_or_default();
        Sizing {
            smaller,
            larger,
            is_auto,
            may_grow: is_auto && sizes.find(&machine.size).is_some_and(|size| sizes.has_more_memory_than(size)),
            may_rerun: self.obstacle_to_a_rerun().is_none(),
            hourly_price: price.map(|price| (price, pool.prices.currency.clone())),
        }
    }

    /// Stored with the change that ends the attempt.
    pub(super) fn note_run(&mut self, ending: &Ending, host: &Host) {
        self.last_runner.clone_from(&host.runner);
        let (usage, record) = (self.usage.take(), &mut self.journal.record);
        if let Some(limit) = usage.as_ref().and_then(|usage| usage.out_of_memory) {
            let labels = [self.job.receipt.runner.as_str(), &word(limit)];
            self.journal.services.metrics.out_of_memory.with_label_values(&labels).inc();
        }
        let Some(entry) = &mut record.entry else { return };
        entry.note_usage(usage.as_deref());
        let end = match ending {
            _ if usage.as_deref().is_some_and(Usage::has_outgrown_machine) => RunEnd::OutOfMemory,
            _ if !record.script_granted => return,
            Ending::Finished(Outcome::Success) => RunEnd::Passed,
            Ending::Finished(Outcome::Failed { reason: Failure::Canceled, .. }) => return,
            // A neighbour may be the cause.
            Ending::Lost(end) if end.kind == EndKind::Silent && host.slot.is_none() => RunEnd::Stalled,
            Ending::Lost(_) => return,
            _ => RunEnd::Failed,
        };
        self.journal.ended_run = entry.machine.as_ref().map(|machine| {
            Box::new(Run {
                end,
                protected: entry.protected,
                machine_type: machine.machine_type.clone(),
                slots: machine.slots,
                was_raised: record.size.as_ref().is_some_and(|size| size.is_raised),
                measures: usage.and_then(|usage| usage.measures),
            })
        });
        // A rerun is sized anew.
        record.size.take_if(|size| size.is_auto && end == RunEnd::Stalled);
    }
}
