//! An agent in memory. It speaks the real protocol, and checks the promises made about scripts.

use std::{sync::Arc, time::Duration};

use futures::{SinkExt, StreamExt};
use spotrunner_job::{Assignment, Failure, Outcome, RunnerIdentity};
use spotrunner_protocol::{Frame, FromAgent, Grant, HEARTBEAT, HostStep, RunId, ToAgent, VERSION, Wire};
use tokio::{
    io::{AsyncWriteExt, DuplexStream},
    sync::Notify,
    task::AbortHandle,
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::{codec::Framed, sync::CancellationToken};

use super::{
    hosts::{Host, Hostility},
    setup::runner_of,
    world::{Reach, Spell, State, World},
};

pub struct Run {
    pub id: RunId,
    asking: Option<Grant>,
    granted: Arc<Notify>,
    cancel: CancellationToken,
    pub has_begun: bool,
    pub is_in_script: bool,
    concurrent_id: u32,
    pub outcome: Option<Outcome>,
    is_setback: bool,
    is_outgrown: bool,
    usage: Option<Box<spotrunner_sizing::Usage>>,
    /// What names its checkout and volumes.
    folder: (String, u64, u32),
    task: AbortHandle,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// What one connection has been told so far.
#[derive(Default)]
struct Told {
    attached: Option<(RunId, u64)>,
    ask: Option<Grant>,
    finished: bool,
    going_down: bool,
    notice: bool,
    sick: bool,
}

pub async fn converse(reach: Reach, name: String, stream: DuplexStream) -> Option<()> {
    let world = &reach.world;
    let mut frames = Framed::new(stream, Wire::for_agent());
    let (changed, shares) = world.lock().hosts.get(&name).map(|host| (host.changed.clone(), !host.has_early_agent))?;
    let (mut told, mut beat) = (Told::default(), Instant::now());
    let mut outbox = vec![Frame::Message(FromAgent::Hello { protocol: VERSION, shares, roots: None })];
    let mut inbox = None;
    loop {
        // Packets wait out a short partition, and a long one ends the connection without a word.
        let cut_at = Instant::now();
        while !world.lock().can_reach(&name) {
            sleep(Duration::from_secs(2)).await;
            (cut_at.elapsed().as_secs() < 30).then_some(())?;
        }
        let change = changed.notified();
        let hostility = {
            let mut state = world.lock();
            state.hosts.get_mut(&name).filter(|host| host.has_agent)?.last_visit = Instant::now();
            if let Some(message) = inbox.take() {
                outbox.extend(state.obey(world, &name, message, &mut told).map(Frame::Message));
            }
            outbox.extend(state.news(&name, &mut told));
            state.hosts[&name].hostility
        };
        for frame in outbox.drain(..) {
            frames.send(frame).await.ok()?;
            beat = Instant::now();
        }
        if let Some(hostility) = hostility {
            return attack(hostility, &mut frames, told.attached).await;
        }
        tokio::select! {
            biased;
            frame = frames.next() => {
                let Frame::Message(message) = frame?.ok()? else { return None };
                // Nothing that a manager wrote after its crash has left its machine.
                (world.lock().life == reach.life).then_some(())?;
                inbox = Some(message);
            }
            () = change => {}
            () = sleep_until(beat + HEARTBEAT) => outbox.push(Frame::Message(FromAgent::Heartbeat)),
        }
    }
}

async fn attack(
    how: Hostility,
    frames: &mut Framed<DuplexStream, Wire<ToAgent>>,
    attached: Option<(RunId, u64)>,
) -> Option<()> {
    let (run, mut offset) = attached.unwrap_or((RunId { job: 0, attempt: 0 }, 0));
    loop {
        let frame = match how {
            Hostility::HugeFrame => return frames.get_mut().write_all(&[0x7f; 4000]).await.ok(),
            Hostility::Garbage => return frames.get_mut().write_all(b"\0\0\0\x04\0{{{").await.ok(),
            Hostility::OtherJob => Frame::Message(FromAgent::Finished {
                run: RunId { job: run.job + 1000, ..run },
                outcome: Outcome::Success,
                setback: None,
                is_outgrown: false,
                is_held: false,
                usage: None,
            }),
            Hostility::Flood => Frame::Message(FromAgent::Heartbeat),
            Hostility::EndlessLog => {
                offset += 1000;
                Frame::Log { offset: offset - 1000, bytes: vec![b'!'; 1000].into() }
            }
        };
        frames.send(frame).await.ok()?;
    }
}

impl State {
    fn obey(&mut self, world: &World, name: &str, message: ToAgent, told: &mut Told) -> Option<FromAgent> {
        let host = self.hosts.get_mut(name)?;
        match message {
            ToAgent::Prepare { .. } if host.boot_fault == Some(3) => {
                return Some(FromAgent::NotReady { step: HostStep::PullHelper, cause: "no route".into() });
            }
            ToAgent::Prepare { preparation } => {
                host.slots = if host.has_early_agent { 1 } else { preparation.setup.slots };
                return Some(FromAgent::Ready);
            }
            ToAgent::Release { run } if host.slots > 1 => {
                let run = run.expect("a release on a shared builder names its run");
                host.runs.remove(&run);
                host.unreleased.retain(|other| *other != run);
                host.released.push(run);
                return Some(FromAgent::Released { run, unfit: host.is_untidy.then(|| "a container stays".into()) });
            }
            // A repeat that a partition has held up must not end the next job.
            ToAgent::Release { run: Some(run) }
                if host.released.contains(&run) && host.runs.keys().any(|held| *held != run) =>
            {
                return Some(FromAgent::Ready);
            }
            ToAgent::Release { run } => {
                host.released.extend(run);
                (host.runs, host.unreleased) = Default::default();
                let untidy = || FromAgent::NotReady { step: HostStep::CleanUp, cause: "a container stays".into() };
                return Some(if host.is_untidy { untidy() } else { FromAgent::Ready });
            }
            ToAgent::Start { run, .. } if host.runs.contains_key(&run) || host.released.contains(&run) => {}
            ToAgent::Start { run, assignment, .. } if host.runs.is_empty() || host.slots > 1 => {
                self.start(world, name, run, &assignment);
            }
            ToAgent::Attach { run, .. } if !host.runs.contains_key(&run) => {
                return Some(FromAgent::NoSuchRun { run });
            }
            ToAgent::Attach { run, offset } => told.attached = Some((run, offset)),
            ToAgent::Grant { run, grant } => {
                let held = host.runs.get_mut(&run).filter(|held| held.asking == Some(grant))?;
                held.asking = None;
                held.granted.notify_one();
                let canceled_at = self.jobs[&run.job].canceled_at.filter(|_| grant == Grant::Script);
                let is_unheeded = canceled_at.zip(self.life_began).is_some_and(|(canceled, began)| canceled < began);
                self.require(!is_unheeded, || format!("{run:?} was canceled before this start, and got its grant"));
            }
            ToAgent::Cancel { run, .. } => host.runs.get(&run)?.cancel.cancel(),
            _ => {}
        }
        None
    }

    fn start(&mut self, world: &World, name: &str, id: RunId, assignment: &Assignment) {
        let (granted, cancel, identity) = (Arc::new(Notify::new()), CancellationToken::new(), &assignment.identity);
        let player = Player {
            world: world.clone(),
            name: name.into(),
            id,
            granted: granted.clone(),
            may_move: assignment.may_move,
            sizing: assignment.sizing.clone(),
        };
        let task = tokio::spawn(player.play(cancel.clone(), assignment.time_left)).abort_handle();
        let folder = (identity.short_token.clone(), self.jobs[&id.job].project, identity.folder_slot());
        self.check_place(name, id, &folder);
        self.check_neighbours(name, id, identity);
        self.note_outgrown(id.job);
        self.check_size(name, id);
        let (host, job) = (self.hosts.get_mut(name).unwrap(), self.jobs.get_mut(&id.job).unwrap());
        let run = Run {
            id,
            asking: None,
            granted,
            cancel,
            has_begun: false,
            is_in_script: false,
            concurrent_id: identity.concurrent_id,
            outcome: None,
            is_setback: false,
            is_outgrown: false,
            usage: None,
            folder,
            task,
        };
        host.runs.insert(id, run);
        host.unreleased.push(id);
        job.is_harmed |= host.is_harmed;
        // A local agent that has crashed unseen cannot be told from one whose start was cut short.
        let is_new =
            job.spools.insert(id.attempt, Vec::new()).is_none() || job.crashed_locally.take() == Some(id.attempt);
        let is_trusted = !(job.protected && host.is_tainted);
        (host.uses, host.is_tainted) = (host.uses + 1, host.is_tainted || !job.protected);
        let (uses, max_builds) = (host.uses, if host.is_local { 0 } else { self.setup.max_builds });
        self.note(format!("{id:?} starts on {name}"));
        self.require(is_new, || format!("{id:?} was dispatched twice"));
        self.require(is_trusted, || format!("the protected {id:?} got the tainted {name}"));
        self.require(max_builds == 0 || uses <= max_builds, || format!("{name} exceeds MaxBuilds"));
    }

    fn check_place(&mut self, name: &str, id: RunId, folder: &(String, u64, u32)) {
        let (job, is_local) = (&self.jobs[&id.job], self.hosts[name].is_local);
        let maker = self.cloud.machines.get(name).and_then(|machine| machine.runner);
        let is_its_own = runner_of(&folder.0) == job.runner
            && is_local == job.is_local
            && maker.is_none_or(|runner| runner == job.runner);
        let is_in_use = |host: &Host| host.runs.values().any(|run| run.outcome.is_none() && run.folder == *folder);
        let clashes = is_local && self.hosts.values().any(|host| host.is_local && is_in_use(host));
        // The manager knows of a failure only if it has heard of it.
        let knows_of = |attempt| String::from_utf8_lossy(&job.log).contains(&format!("@{}.{attempt} end", id.job));
        let returns = job.failed_starts.iter().any(|(host, attempt)| host == name && knows_of(attempt));
        let is_blamed = self.hosts[name].blamed_at.zip(job.taken_at).is_some_and(|(blamed, taken)| blamed < taken);
        self.require(!is_blamed, || format!("{id:?} got {name}, which was known to be faulty"));
        self.require(is_its_own, || format!("{id:?} got {name}, or the settings, of another runner"));
        self.require(!clashes, || format!("{id:?} got the folder of another job"));
        self.require(!returns, || format!("{id:?} went back to {name}, which had failed it"));
    }

    fn check_neighbours(&mut self, name: &str, id: RunId, identity: &RunnerIdentity) {
        let host = &self.hosts[name];
        let any = |is_so: &dyn Fn(&Run) -> bool| host.runs.values().any(is_so);
        let is_running = |run: &Run| run.has_begun && run.outcome.is_none() && self.jobs[&run.id.job].is_wanted();
        let faults = [
            (host.runs.len() as u32 >= host.slots, "a full builder"),
            (identity.builder_slot.is_some() != (host.slots > 1), "the wrong idea of its builder"),
            (any(&|run| run.folder.2 == identity.folder_slot()), "a neighbour's slot"),
            (
                !self.is_damaged && any(&|it| is_running(it) && it.concurrent_id == identity.concurrent_id),
                "a neighbour's id",
            ),
            (!self.jobs[&id.job].protected && any(&|run| self.jobs[&run.id.job].protected), "a protected neighbour"),
        ];
        if !host.runs.is_empty() {
            self.count("jobs that began beside another");
        }
        faults.into_iter().for_each(|(is_so, what)| self.require(!is_so, || format!("{id:?} got {what} on {name}")));
    }

    fn news(&mut self, name: &str, told: &mut Told) -> Vec<Frame<FromAgent>> {
        let (host, at) = (&self.hosts[name], self.now());
        let is_news = |told: &mut bool| !std::mem::replace(told, true);
        let mut news = Vec::new();
        if let Some(preempted) = host.going_down.filter(|_| is_news(&mut told.going_down)) {
            news.push(Frame::Message(FromAgent::GoingDown { at, preempted }));
        }
        if host.has_notice && is_news(&mut told.notice) {
            news.push(Frame::Message(FromAgent::Preempting));
        }
        if host.is_sick && is_news(&mut told.sick) {
            news.push(Frame::Message(FromAgent::Sick { cause: "Docker does not answer".into() }));
        }
        let Some((run, offset)) = &mut told.attached else { return news };
        let Some(held) = host.runs.get(run) else { return news };
        let spool = &self.jobs[&run.job].spools[&run.attempt];
        // Cut without regard to lines, so that a crash or a loss can fall inside one.
        for piece in spool[(*offset as usize).min(spool.len())..].chunks(11) {
            news.push(Frame::Log { offset: *offset, bytes: piece.to_vec().into() });
            *offset += piece.len() as u64;
        }
        if let Some(grant) = held.asking.filter(|grant| told.ask.replace(*grant) != Some(*grant)) {
            news.push(Frame::Message(FromAgent::Ask { run: *run, grant }));
        }
        let is_reportable = |outcome: &Outcome| *outcome == Outcome::Success || host.going_down.is_none();
        if let Some(outcome) =
            held.outcome.clone().filter(|outcome| is_reportable(outcome) && is_news(&mut told.finished))
        {
            news.push(Frame::Message(FromAgent::Finished {
                run: *run,
                outcome,
                setback: held.is_setback.then(|| "cannot clone".into()),
                is_held: false,
                is_outgrown: held.is_outgrown,
                usage: held.usage.clone(),
            }));
        }
        news
    }
}

/// Plays one attempt. Its task is aborted when its host drops the run.
struct Player {
    world: World,
    name: String,
    id: RunId,
    granted: Arc<Notify>,
    may_move: bool,
    sizing: spotrunner_job::Sizing,
}

impl Player {
    async fn play(self, cancel: CancellationToken, time_left: Duration) {
        let outcome = match timeout(time_left, cancel.run_until_cancelled(self.stages())).await {
            Ok(Some(outcome)) => outcome,
            Ok(None) => Outcome::failed(Failure::Canceled),
            Err(_) => Outcome::failed(Failure::Timeout),
        };
        self.print("end").await;
        let is_outgrown = self.sizing.may_grow && matches!(outcome, Outcome::Failed { exit_code: Some(137), .. });
        self.change(|run| run.is_outgrown = is_outgrown);
        // An attempt that was given up may end after the next one.
        let attempt = Some(self.id.attempt);
        self.world.lock().jobs.entry(self.id.job).and_modify(|job| job.finished_by = job.finished_by.max(attempt));
        self.change(|run| (run.outcome, run.asking, run.is_in_script) = (Some(outcome), None, false));
    }

    async fn stages(&self) -> Outcome {
        let job = self.world.lock().jobs[&self.id.job].clone();
        self.print("fetching").await;
        if job.cannot_start || self.world.lock().hosts[&self.name].cannot_start_jobs {
            self.world
                .lock()
                .jobs
                .get_mut(&self.id.job)
                .unwrap()
                .failed_starts
                .push((self.name.clone(), self.id.attempt));
            self.change(|run| run.is_setback = self.may_move);
            return Outcome::Failed { reason: Failure::Script, exit_code: Some(128) };
        }
        self.ask(Grant::Script).await;
        self.begin_script();
        for line in 0..job.lines {
            self.print(&format!("line {line}")).await;
        }
        let (usage, kill) = self.world.lock().measure(&self.name, self.id);
        let is_outgrown = kill.is_some() && self.sizing.may_grow;
        self.change(|run| (run.is_in_script, run.usage) = (false, Some(usage.into())));
        if job.uploads && !(is_outgrown && self.sizing.may_rerun) {
            self.ask(Grant::Uploads).await;
            self.world.lock().jobs.get_mut(&self.id.job).unwrap().has_uploaded = true;
            self.print("uploading").await;
        }
        let failure = job.fails.then_some(Outcome::Failed { reason: Failure::Script, exit_code: Some(1) });
        kill.or(failure).unwrap_or(Outcome::Success)
    }

    fn begin_script(&self) {
        let (mut state, id) = (self.world.lock(), self.id);
        let scripts = || {
            let runs = state.hosts.values().flat_map(|host| host.runs.values().map(move |run| (host, run)));
            runs.filter(|(_, run)| run.is_in_script).map(|(host, run)| (host, run.id.job))
        };
        let overlaps = scripts().any(|(_, job)| job == id.job);
        let others = scripts()
            .filter(|(host, job)| !host.is_harmed && !host.is_forgotten && state.jobs[job].is_wanted())
            .count() as u32;
        let job = state.jobs.get_mut(&id.job).unwrap();
        job.scripts_started += 1;
        let is_allowed = job.scripts_started <= if job.reruns { 3 } else { 1 } && !job.has_uploaded;
        let moved_from = String::from_utf8_lossy(&job.log)
            .split_once(" could not get the job ready")
            .map(|(before, _)| before.rsplit(' ').next().unwrap_or_default().to_owned());
        // The blame may go unstored on a full disk, or with a record.
        if !state.is_damaged && !state.spells.contains_key(&Spell::DiskFull) {
            moved_from
                .and_then(|name| state.hosts.get_mut(&name))
                .into_iter()
                .for_each(|host| _ = host.blamed_at.get_or_insert_with(Instant::now));
        }
        let is_within = others < state.setup.concurrent;
        state.note(format!("{id:?} begins its script"));
        state.require(is_allowed, || format!("{id:?} started its script once too often"));
        state.require(!overlaps, || format!("{id:?} started while an earlier attempt was still running"));
        state.require(is_within, || format!("{id:?} exceeds concurrent"));
        drop(state);
        self.change(|run| (run.has_begun, run.is_in_script) = (true, true));
    }

    async fn print(&self, text: &str) {
        let pause = self.world.lock().millis(200..5000);
        sleep(pause).await;
        let line = format!("@{}.{} {text}\n", self.id.job, self.id.attempt);
        self.world
            .lock()
            .jobs
            .get_mut(&self.id.job)
            .unwrap()
            .spools
            .entry(self.id.attempt)
            .or_default()
            .extend(line.bytes());
        self.change(|_| {});
    }

    async fn ask(&self, grant: Grant) {
        self.change(|run| run.asking = Some(grant));
        self.granted.notified().await;
    }

    fn change(&self, change: impl FnOnce(&mut Run)) {
        let mut state = self.world.lock();
        let host = state.hosts.get_mut(&self.name).unwrap();
        change(host.runs.get_mut(&self.id).unwrap());
        host.changed.notify_waiters();
    }
}
