//! `spotrunner demo`: the real manager, as a child process, against the fakes.

mod manager;
mod pipeline;
mod rehearsal;
mod serving;
mod stage;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context;
use rehearsal::Rehearsal;
use stage::Stage;
use tokio::signal::unix::{SignalKind, signal};

const INTRODUCTION: &str = "\
Real: the manager, the agent, git, and every request that they make.
Fake: GitLab, Compute Engine and Cloud Storage, on loopback. A VM is a folder with a local
agent in it, and jobs run in a shell there, not in Docker. Nothing leaves this machine.
";

#[derive(clap::Args)]
pub struct Arguments {
    /// Keep running jobs until Ctrl-C, so that you can try the status page and the commands
    #[arg(long)]
    serve: bool,
    /// Rehearse this file's pools. Its URLs, tokens, keys and scripts are never used
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(until_interrupted(arguments))).unwrap_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
    )
}

async fn until_interrupted(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
    let mut signals = kinds.into_iter().map(signal).collect::<Result<Vec<_>, _>>()?;
    let interrupted = futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv())));
    let rehearsal = arguments.config.as_deref().map_or_else(|| Ok(Rehearsal::built_in()), Rehearsal::of)?;
    stage::print(INTRODUCTION);
    rehearsal.notes.iter().for_each(|note| stage::print(note));
    let mut stage = Stage::set(&rehearsal).context("cannot set up the demo")?;
    tokio::select! {
        biased;
        // Ctrl-C is how --serve is meant to end.
        _ = interrupted => Ok(if arguments.serve { ExitCode::SUCCESS } else { ExitCode::from(130) }),
        result = perform(&mut stage, &rehearsal, arguments.serve) => result.map(|()| ExitCode::SUCCESS),
    }
}

async fn perform(stage: &mut Stage, rehearsal: &Rehearsal, serve: bool) -> anyhow::Result<()> {
    pipeline::commit_project(&stage.gitlab)?;
    if serve { serving::run(stage, rehearsal).await } else { pipeline::run(stage, rehearsal).await }
}
