//! The helper container's main process. It runs tasks as they arrive on standard input and frames
//! their output, which spares each stage the start of a container or of a `docker exec`.

use anyhow::Context;
use bytes::Bytes;
use futures::SinkExt;
use tokio::io::{AsyncBufReadExt, BufReader, Stdout};
use tokio_util::codec::{FramedWrite, LengthDelimitedCodec};

use crate::{
    Program,
    process::{Printed, Process},
};

/// A frame's first byte. The second is the task's number, and the rest its content.
pub const OUT: u8 = 1;
pub const ERR: u8 = 2;
pub const EXIT: u8 = 3;

type Frames = FramedWrite<Stdout, LengthDelimitedCodec>;

/// A new task ends the one before it. The end of input ends the container.
pub async fn serve(program: &Program) -> anyhow::Result<()> {
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    let mut frames = FramedWrite::new(tokio::io::stdout(), LengthDelimitedCodec::new());
    let (mut next, mut number) = (lines.next_line().await?, 0_u8);
    while let Some(task) = next {
        number = number.wrapping_add(1);
        let then_idle = async {
            run(program, task, number, &mut frames).await?;
            std::future::pending().await
        };
        next = tokio::select! {
            failure = then_idle => return failure,
            line = lines.next_line() => line?,
        };
    }
    Ok(())
}

async fn run(program: &Program, task: String, number: u8, frames: &mut Frames) -> anyhow::Result<()> {
    let mut process = Process::start(program.command("task"), task + "\n").context("starting a task")?;
    let frame = |kind: u8, content: &[u8]| Bytes::from([&[kind, number], content].concat());
    loop {
        match process.next().await? {
            Printed::Out(bytes) => frames.send(frame(OUT, &bytes)).await?,
            Printed::Err(bytes) => frames.send(frame(ERR, &bytes)).await?,
            Printed::Exit(code) => return Ok(frames.send(frame(EXIT, &[code as u8])).await?),
        }
    }
}
